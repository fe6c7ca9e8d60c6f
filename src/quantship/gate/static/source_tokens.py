"""What a checkpoint's own files say of its tokens, its sampling and its chat template."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from quantship.source.checkpoint import Checkpoint
from quantship.text_files import parse_json_object, read_text
from quantship.variant.gguf.artifact import DEFAULT_TEMPLATE


@dataclass(frozen=True)
class SourceTokens:
    checkpoint: Checkpoint
    tokenizer_config: dict[str, Any]
    generation_config: dict[str, Any]

    @cached_property
    def tokenizer(self) -> dict[str, Any]:
        """Empty where the checkpoint has no tokenizer.json."""
        return _read_json(self.checkpoint, "tokenizer.json")

    def ids(self, role: str, id_of_text: Mapping[str, int]) -> set[int]:
        """All that any of the files gives for `bos` or `eos`."""
        found = [id_of_text.get(self.text_of(role))]
        for config in (self.checkpoint.source.config, self.checkpoint.source.text_config, self.generation_config):
            value = config.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        return {token for token in found if type(token) is int and token >= 0}

    def text_of(self, role: str) -> str:
        token = self.tokenizer_config.get(f"{role}_token")
        return str((token.get("content") if isinstance(token, dict) else token) or "")

    def adds(self, role: str) -> bool | None:
        """Whether `bos` or `eos` is added to every text. None where the files are silent or disagree."""
        processor = self.tokenizer.get("post_processor") or {}
        answers = {self.tokenizer_config.get(f"add_{role}_token")} - {None}
        for step in processor.get("processors", [processor]):
            if step.get("type") == "TemplateProcessing" and step.get("single"):
                answers.add("SpecialToken" in step["single"][0 if role == "bos" else -1])
        if not answers and processor.get("type") == "ByteLevel":
            return False
        return bool(answers.pop()) if len(answers) == 1 else None

    @property
    def templates(self) -> dict[str, str]:
        files = {name: PurePosixPath(name) for name in self.checkpoint.sha256 if name.endswith(".jinja")}
        if "chat_template.jinja" in files:
            names = {path.stem: name for name, path in files.items() if path.parent.name == "additional_chat_templates"}
            names[DEFAULT_TEMPLATE] = "chat_template.jinja"
            return {title: read_text(self.checkpoint.path(name)) for title, name in names.items()}
        found = (_read_json(self.checkpoint, "chat_template.json") or self.tokenizer_config).get("chat_template")
        if isinstance(found, list):
            return {entry["name"]: entry["template"] for entry in found if entry.keys() >= {"name", "template"}}
        return {DEFAULT_TEMPLATE: found} if isinstance(found, str) else {}


def read_source_tokens(checkpoint: Checkpoint) -> SourceTokens:
    configs = (_read_json(checkpoint, name) for name in ("tokenizer_config.json", "generation_config.json"))
    return SourceTokens(checkpoint, *configs)


def _read_json(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    return parse_json_object(read_text(checkpoint.path(name)), name) if name in checkpoint.sha256 else {}
