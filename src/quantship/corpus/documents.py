"""Reads documents: from the built-in corpus, or from a text, JSON, JSONL or Parquet file."""

import itertools
import json
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import yaml

from quantship.errors import InputError
from quantship.locations import CONFIGS
from quantship.text_files import open_text, parse_json_object, read_lines, read_text

Part = Literal["calibration", "evaluation"]
Document = dict[str, Any]
"""`{"text": ...}`, or `{"messages": [...], "tools": [...]}` in OpenAI's chat form."""

_USUAL_COLUMNS = ("messages", "conversations", "conversation", "text", "content")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_MESSAGE_KEYS = ("role", "name", "reasoning_content", "tool_calls", "tool_call_id")
_MAX_JSON_BYTES = 32 << 20
_TEXT_BLOCK_CHARACTERS = 1 << 16


def built_in_documents(part: Part) -> list[Document]:
    """The subjects take turns, so that any number of leading documents is a fair sample."""
    subjects = [yaml.safe_load(read_text(path)) for path in sorted((CONFIGS / "corpus" / part).glob("*.yaml"))]
    return [document for turn in itertools.zip_longest(*subjects) for document in turn if document]


def take_characters(documents: Iterable[Document], characters: int) -> list[Document]:
    """Reads no further than needed, so that a file's size costs no memory."""
    taken = []
    for document in documents:
        taken.append(document)
        characters -= len(json.dumps(document, ensure_ascii=False))
        if characters <= 0:
            break
    return taken


def read_documents(path: Path, column: str | None) -> Iterator[Document]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        rows = _parquet_rows(path)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        rows = _json_rows(path)
    else:
        yield from _text_blocks(path)
        return
    for where, row in rows:
        if document := _to_document(row, column, where):
            yield document


def _text_blocks(path: Path) -> Iterator[Document]:
    with open_text(path) as file:
        while block := file.read(_TEXT_BLOCK_CHARACTERS) + file.readline(_TEXT_BLOCK_CHARACTERS):
            if "\0" in block:
                raise InputError(f"{path} is not text.", "Give UTF-8 text, or a .jsonl or .parquet file.")
            if block.strip():
                yield {"text": block.strip("\n")}


def _json_rows(path: Path) -> Generator[tuple[str, Any]]:
    with open_text(path) as file:
        is_array = file.read(4096).lstrip().startswith("[")
    if is_array:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise InputError(f"{path} is one JSON list of over 32 MiB.", "Save it as JSONL, one document a line.")
        rows = parse_json_object(f'{{"rows":{read_text(path)}}}', str(path), has_unique_keys=True)["rows"]
        yield from ((f"{path}, item {number}", row) for number, row in enumerate(rows, 1))
        return
    for number, line in read_lines(path):
        where = f"{path}, line {number}"
        yield where, parse_json_object(line, where, has_unique_keys=True)


def _parquet_rows(path: Path) -> Generator[tuple[str, Any]]:
    import pyarrow.parquet  # 80 MB that most releases never need

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=64) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}", "Check the file.") from error


def _to_document(row: Any, column: str | None, where: str) -> Document | None:
    """None for a row that is empty."""
    if not isinstance(row, dict):
        row = {column or "text": row}
    present = [name for name in ([column] if column else _USUAL_COLUMNS) if name in row]
    if not present:
        raise InputError(
            f"{where} has no field {column or 'text or messages'}; it has {', '.join(row) or 'none'}.",
            "Name the field that holds the text as `column` in the recipe.",
        )
    value = next((row[name] for name in present if row[name]), None)
    if value is None:
        return None
    if isinstance(value, str):
        return {"text": value} if value.strip() else None
    if not isinstance(value, list):
        raise InputError(f"{where}: {present[0]} is neither text nor a list of messages.", "Correct it.")
    document: Document = {"messages": [_to_message(message, where) for message in value]}
    if tools := _tools_of(row.get("tools"), where):
        document["tools"] = tools
    return document


def _tools_of(value: Any, where: str) -> list[Any]:
    """Data sets keep them as JSON text, since a column has one schema."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = parse_json_object(f'{{"tools": {value}}}', f"{where}: tools")["tools"]
    return value if isinstance(value, list) else [value] if isinstance(value, dict) and value else []


def _to_message(message: Any, where: str) -> dict[str, Any]:
    if isinstance(message, dict) and "from" in message:
        message = {"role": _SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message.get("value")}
    if isinstance(message, dict) and isinstance(message.get("role"), str):
        content = message.get("content") or ""
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(part.get("text") or "" for part in content)
        if isinstance(content, str) and (message.get("tool_calls") or "content" in message):
            return {key: message[key] for key in _MESSAGE_KEYS if message.get(key)} | {"content": content}
    raise InputError(
        f"{where} has a message without a role or a content.", 'Write it as {"role": ..., "content": ...}.'
    )
