"""Reads text as editors save it: with or without a byte order mark, with any line ending."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from quantship.errors import InputError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig") as text:
            yield text
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def parse_json_object(text: str, where: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, " if "\n" in text.strip() else ""
        raise InputError(
            f"{where} is not valid JSON: {error.msg} ({position}column {error.colno}).", "Correct it."
        ) from error
    if not isinstance(value, dict):
        raise InputError(f"{where} is not a JSON object.", 'Write it as {"key": value, ...}.')
    return value
