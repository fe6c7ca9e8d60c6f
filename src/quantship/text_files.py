"""Reads text as editors save it: with or without a byte order mark, with any line ending."""

import codecs
import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from quantship.errors import InputError

TEXT_SUFFIXES = (".json", ".jinja", ".txt")
_MOST_BYTES = 256 << 20  # the largest tokenizers have 35 MB
_MOST_LINE_CHARACTERS = 64 << 20
_MOST_DEPTH = 100
_SAVE_IT = "Save it as UTF-8."


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            encoding = _encoding(file.read(2))
        with path.open(encoding=encoding) as text:
            yield text
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text.", _SAVE_IT) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error


def read_text(path: Path, most_bytes: int | None = None) -> str:
    with open_text(path) as file:
        require_size(str(path), path.stat().st_size, most_bytes)
        return file.read()


def decode(data: bytes, where: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), _encoding(data)).read()
    except UnicodeDecodeError as error:
        raise InputError(f"{where} is not UTF-8 text.", _SAVE_IT) from error


def has_a_mark(name: str, start: bytes) -> bool:
    """A byte order mark, which transformers and the converter take for text, or fail on."""
    marks = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return name.endswith(TEXT_SUFFIXES) and start.startswith(marks)


def without_a_mark(data: bytes, name: str) -> bytes:
    return decode(data, name).encode() if has_a_mark(name, data) else data


def require_size(where: str, size_bytes: int, most_bytes: int | None = None) -> None:
    if size_bytes > (most_bytes := most_bytes or _MOST_BYTES):
        cause = f"{where} has {size_bytes:,} bytes, and the limit for such a file is {most_bytes >> 20} MiB."
        raise InputError(cause, "Check that it is the file that you mean.")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_MOST_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > _MOST_LINE_CHARACTERS:
                cause = f"{path}, line {number} is longer than {_MOST_LINE_CHARACTERS:,} characters."
                raise InputError(cause, "Give one JSON object on each line.")
            # Files that were joined have a byte order mark in the middle.
            if line := line.lstrip("\ufeff").strip():
                yield number, line


def parse_json_object(text: str, where: str, *, has_unique_keys: bool = False) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"{where} has the key {key[:100]!r} twice.", "Keep one of the two.")
        return result

    try:
        value = json.loads(text, object_pairs_hook=unique if has_unique_keys else None)
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, " if "\n" in text.strip() else ""
        raise InputError(
            f"{where} is not valid JSON: {error.msg} ({position}column {error.colno}).", "Correct it."
        ) from error
    except RecursionError as error:
        raise _too_deep(where) from error
    except ValueError as error:
        raise InputError(
            f"{where} cannot be read as JSON: it has a number of thousands of digits.", "Correct it."
        ) from error
    if not isinstance(value, dict):
        raise InputError(f"{where} is not a JSON object.", 'Write it as {"key": value, ...}.')
    level: list[Any] = [value]
    for _ in range(_MOST_DEPTH):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return value
    raise _too_deep(where)


def _too_deep(where: str) -> InputError:
    return InputError(f"{where} cannot be read as JSON: it has over {_MOST_DEPTH} levels.", "Flatten it.")


def _encoding(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
