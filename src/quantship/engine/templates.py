"""Finds the text of the chat templates that a server will use."""

import json
import os
from contextlib import suppress
from pathlib import Path

from quantship.variant.gguf.header import read_header


def template_in_gguf(path: Path) -> str | None:
    metadata = read_header(path).metadata
    return _joined([text for key, text in metadata.items() if key.startswith("tokenizer.chat_template")])


def template_in_folder(folder: Path) -> str | None:
    """In the order in which transformers looks."""
    files = [*folder.glob("chat_template.jinja"), *sorted(folder.glob("additional_chat_templates/*.jinja"))]
    if files:
        return _joined([file.read_text("utf-8", "replace") for file in files])
    for name in ("tokenizer_config.json", "chat_template.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            found = json.loads((folder / name).read_bytes())["chat_template"]
            if text := _joined([entry["template"] for entry in found] if isinstance(found, list) else [found]):
                return text
    return None


def template_of_flag(value: str | None) -> str | None:
    """A flag holds a file's path, the text itself, or the name of a built-in template."""
    return Path(value).read_text("utf-8", "replace") if value and os.path.isfile(value) else value  # noqa: PTH113


def _joined(texts: list[object]) -> str | None:
    return "\n".join(text for text in texts if isinstance(text, str)) or None
