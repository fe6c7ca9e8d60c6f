"""Chooses vLLM's tool-call and reasoning parsers for a model, by the rules in configs/vllm-parsers.yaml."""

import functools
import re
from collections.abc import Collection, Mapping
from contextlib import suppress

import yaml

from quantship.core.files import CONFIGS
from quantship.core.models import Frozen
from quantship.core.text_files import read_text
from quantship.recipe.serve import EngineServing
from quantship.serving.client import Client, RequestRefusedError

AUTO_CHOICE = "--enable-auto-tool-choice"
FLAG_OF = {"tools": "--tool-call-parser", "reasoning": "--reasoning-parser"}
PARSER_FLAGS = (AUTO_CHOICE, *FLAG_OF.values())
_MENTIONS = {"tools": r"--tool-(call-)?parser|--no-enable-auto-tool", "reasoning": r"reasoning-parser"}
_THINKING_TAG = re.compile(r"think>|<\|channel")
_TAG_TOKENS = 8

Registered = Mapping[str, Collection[str]]
"""The names that an installation of vLLM has, under `tools` and `reasoning`."""


class Rule(Frozen):
    parser: str
    has: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    model_type: str = ""

    def matches(self, template: str, model_type: str) -> bool:
        return (
            bool(re.match(self.model_type, model_type))
            and all(re.search(pattern, template, re.DOTALL) for pattern in self.has)
            and not any(re.search(pattern, template, re.DOTALL) for pattern in self.lacks)
        )


@functools.cache
def load_rules() -> dict[str, list[Rule]]:
    table = yaml.safe_load(read_text(CONFIGS / "vllm-parsers.yaml"))
    return {kind: [Rule.model_validate(rule) for rule in rules] for kind, rules in table.items()}


def find_parsers(template: str, model_type: str, registered: Registered | None = None) -> dict[str, str]:
    """Return the model's parsers, by kind. Without `registered`, every name is taken to exist."""
    found = {}
    for kind, rules in load_rules().items():
        name = next((rule.parser for rule in rules if rule.matches(template, model_type)), None)
        if name and (registered is None or name in registered.get(kind, ())):
            found[kind] = name
    return found


def list_parser_flags(parsers: Mapping[str, str], serving: EngineServing) -> dict[str, object]:
    """Return the flags, with None for one that takes no value.

    A recipe that names a kind of parser anywhere has decided on it for all of its profiles.
    """
    parts = [serving, *serving.features.values(), *serving.speculative.values(), *serving.overrides]
    written = " ".join(word for part in parts for word in part.args).replace("_", "-")
    flags: dict[str, object] = {}
    for kind, name in parsers.items():
        if not re.search(_MENTIONS[kind], written):
            flags |= {AUTO_CHOICE: None, FLAG_OF[kind]: name} if kind == "tools" else {FLAG_OF[kind]: name}
    return flags


def takes_answer_for_reasoning(client: Client) -> bool:
    """Whether the server returns reasoning that no thinking tag has opened.

    Most parsers take all text before the closing tag as reasoning. A base model, or a fine-tune on plain answers, can
    have a thinking model's template and never write the tags, and only its output shows that.
    """
    messages = [{"role": "user", "content": "What is 17 times 23?"}]
    request = {"messages": messages, "temperature": 0, "max_tokens": _TAG_TOKENS, "return_token_ids": True}
    with suppress(RequestRefusedError, ValueError, LookupError, TypeError):  # the gate reports a faulty server
        answer = client.post("/v1/chat/completions", request)
        choice = answer["choices"][0]
        if choice["message"].get("reasoning") or choice["message"].get("reasoning_content"):
            tokens = [*answer["prompt_token_ids"][-_TAG_TOKENS:], *choice["token_ids"]]
            return not _THINKING_TAG.search(client.post("/detokenize", {"tokens": tokens})["prompt"])
    return False
