"""The routes of OpenAI's API, and an engine's additions to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
APPLY_TEMPLATE, TOKENIZE = "/apply-template", "/tokenize"


@dataclass(frozen=True)
class Dialect:
    """An engine's additions to OpenAI's API. The defaults suit any OpenAI-compatible server."""

    is_exact: bool = False
    """Whether the engine is known to have the routes below. If so, an error from one is a real fault."""
    extra_fields: Mapping[str, Any] = field(default_factory=dict)
    """Added to each of the gate's requests, such as the fields that make the server return token ids."""
    no_cache_fields: Callable[[], Mapping[str, Any]] = dict
    """Returns the fields that keep one request from using the prompt cache."""
    template_routes: tuple[str, ...] = (APPLY_TEMPLATE, TOKENIZE)
    """The routes that may show a rendered chat prompt. The first that answers is used."""
    built_in_template_markers: tuple[str, ...] = ()
    """Special tokens of the model families whose prompts the engine renders in code, ignoring the chat template."""
    has_slots_route: bool = False
    """Whether /slots shows the progress of each request."""
    likelihoods: Literal["prompt_logprobs", "forced_tokens"] | None = None
    """How the server can be made to score a given continuation."""
    draft_counters: tuple[str, str] | None = None
    """The counters in /metrics for drafted and for accepted speculative tokens."""


GENERIC = Dialect()
