"""The audit's rules for the files beside the weights of anyone's export, as far as they need no transformers."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from quantship.errors import InputError
from quantship.gate.audit_config import written_differences
from quantship.gate.audit_rules import Fault
from quantship.source.checkpoint import Checkpoint
from quantship.source.selection import matching
from quantship.text_files import parse_json_object, read_text
from quantship.variant.modelopt.contents import CONFIG, read_export_contents, read_json
from quantship.variant.modelopt.export import Export

_GENERATION = "generation_config.json"
_TOKENIZER = "tokenizer.json"
_VOCABULARIES = (_TOKENIZER, "*.model", "*.tiktoken", "tekken.json", "vocab.*", "*vocab*.txt")
_OBJECTS = (
    _GENERATION,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "*processor_config.json",
)
_COPY_THEM = "Copy the source's into the folder."


def file_faults(export: Export, checkpoint: Checkpoint | None) -> Iterator[Fault]:
    """Raises BadArtifactError for a file that cannot be read."""
    files = {name: read_json(export, name) for name in (CONFIG, *matching(export.files, _OBJECTS))}
    contents = read_export_contents(export)
    if not matching(export.files, _VOCABULARIES):
        yield Fault("tokenizer", "Files that are missing", _TOKENIZER, _COPY_THEM)
    yield from _saved_lengths(export, checkpoint)
    if not checkpoint:
        return
    yield from written_differences(files[CONFIG], checkpoint.source.config)
    yield from _stop_tokens(files, checkpoint)
    if checkpoint.has_chat_template and not contents.has_chat_template:
        yield Fault("chat_template", "What the source has, and it lacks", "the chat template", _COPY_THEM)
    if checkpoint.source.has_vision and _processors(checkpoint.sha256) and not _processors(export.files):
        yield Fault(
            "support_files", "Files of the source that are missing", _processors(checkpoint.sha256)[0], _COPY_THEM
        )


def _processors(names: Collection[str]) -> list[str]:
    return matching(names, ["*processor_config.json"])


def _source_json(checkpoint: Checkpoint | None, name: str) -> dict[str, Any]:
    with suppress(InputError):
        if checkpoint and name in checkpoint.sha256:
            return parse_json_object(read_text(checkpoint.path(name)), name)
    return {}


def _saved_lengths(export: Export, checkpoint: Checkpoint | None) -> Iterator[Fault]:
    """A tokenizer that is saved after calibration keeps the lengths that it was last called with."""
    if _TOKENIZER not in export.files:
        return
    saved = {key: value for key, value in read_json(export, _TOKENIZER).items() if key in ("truncation", "padding")}
    for key, value in saved.items():
        if not isinstance(value, dict):
            continue
        strategy = value.get("strategy")
        length = value.get("max_length") or (strategy.get("Fixed") if isinstance(strategy, dict) else None)
        # Padding to the longest of a batch leaves one prompt as it is.
        is_harmful = length and value != _source_json(checkpoint, _TOKENIZER).get(key)
        yield Fault(
            "tokenizer",
            f"Settings saved into {_TOKENIZER}, which its readers apply to every prompt",
            f"{key} to {length} tokens" if length else key,
            "Set them to null.",
            "error" if is_harmful else "warning",
        )


def _stops_in(config: Mapping[str, Any]) -> set[int]:
    text_config = config.get("text_config")
    value = config.get("eos_token_id", text_config.get("eos_token_id") if isinstance(text_config, dict) else None)
    return {item for item in (value if isinstance(value, list) else [value]) if isinstance(item, int)}


def _stop_tokens(files: Mapping[str, Mapping[str, Any]], checkpoint: Checkpoint) -> Iterator[Fault]:
    """Engines take them from config.json only where there is no generation_config.json."""
    declared = _stops_in(_source_json(checkpoint, _GENERATION))
    found = _stops_in(files.get(_GENERATION, files[CONFIG]))
    for token in sorted(declared - found):
        next_step = f"Copy the source's {_GENERATION}."
        yield Fault("special_tokens", "Stop tokens of the source that it does not declare", str(token), next_step)
