"""Opens and validates any GGUF, on disk or on the Hub. For a GGUF source, its header replaces config.json."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

from quantship.core.errors import BadArtifactError, InputError
from quantship.source.gguf_header import EMBEDDING, MAGIC, VERSIONS, Gguf, read_header, read_parts, type_shares
from quantship.source.task import CONFIG_KEY, read_gguf_retrieval

UNQUANTIZED = {"F32", "F16", "BF16"}
_PART = re.compile(r"(?P<stem>.+)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf")
_QUANT_SUFFIX = re.compile(r"[-._]((UD-|tuned-[\w.-]+bpw-)?[IT]?Q\d\w*|B?F(P)?(8|16|32)|(NV|MX)FP4\w*)$", re.IGNORECASE)
_START_BYTES = 4096
_NON_MODEL_TYPES = {
    "mmproj": "a multimodal projector (mmproj)",
    "imatrix": "an importance matrix",
    "adapter": "a LoRA adapter",
}
_NON_MODEL_ARCHITECTURES = {"clip": _NON_MODEL_TYPES["mmproj"], "controlvector": "a control vector"}
Opener = Callable[[str], AbstractContextManager[BinaryIO]]
CARD = "card"
_HEADER_BYTES = (1 << 22, 1 << 25, 1 << 27)
_DOWNLOAD_AGAIN = "Download or copy it again."
_COUNTS = {
    "max_position_embeddings": "context_length",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}
_ATTENTION = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}
_OTHER_CACHES = (".ssm.", ".wkv.", ".shortconv.", ".kv_lora_rank")
_CARD = {"license": "general.license", "license_name": "general.license.name", "license_link": "general.license.link"}


def open_headers(path: Path, *, needs_data: bool = True) -> tuple[list[Path], Gguf]:
    """Return the paths and the combined headers of a GGUF's split files, without reading any weights."""
    # Do not resolve symlinks: in the Hub's cache, only the links have the real file names.
    path = path.expanduser().absolute()
    _require_gguf(path)
    paths = _find_parts(path, needs_data)
    gguf = read_parts(paths, needs_data=needs_data)
    if kind := _NON_MODEL_TYPES.get(gguf.text("general.type")) or _NON_MODEL_ARCHITECTURES.get(gguf.architecture):
        raise InputError(f"{path.name} is {kind}, not a model.", "Give the GGUF of the language model instead.")
    if not gguf.tensors:
        raise BadArtifactError("file", f"{path.name} holds no tensors.")
    return paths, gguf


def model_of(path: Path) -> str:
    """Derive the model's name from a GGUF's file name, without the quantization type."""
    return _QUANT_SUFFIX.sub("", stem_of(path))[:100] or "model"


def stem_of(path: Path) -> str:
    """Return the file's name without the part number and the extension."""
    return match["stem"] if (match := _PART.fullmatch(path.name)) else path.name.removesuffix(".gguf")


def part_names(name: str) -> list[str]:
    """Return the names of all parts of a split GGUF, given the name of any one."""
    match = _PART.fullmatch(name)
    if not match or not 0 < int(match["number"]) <= int(match["count"]):
        return [name]
    return [f"{match['stem']}-{number:05}-of-{match['count']}.gguf" for number in range(1, int(match["count"]) + 1)]


def _require_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Give the path of a GGUF file.") from error
    has_version = int.from_bytes(start[4:8], "little") in VERSIONS and start[12:16] == start[20:24] == bytes(4)
    has_first_key = b"\x14\0\0\0\0\0\0\0general.architecture" in start[:64]
    if not (start.startswith(MAGIC) or has_version or has_first_key):
        reason, next_step = _identify_other_file(start)
        raise InputError(f"{path.name} is not a GGUF file{reason}.", next_step)


def _identify_other_file(start: bytes) -> tuple[str, str]:
    if not start:
        return ": it is empty", _DOWNLOAD_AGAIN
    if start.startswith(b"version https://git-lfs"):
        return ": it is a Git LFS pointer", "Fetch the file itself, with `git lfs pull` or `hf download`."
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return ": it is an HTML page", "Download the file itself, from an address with /resolve/ and not /blob/."
    if start[4:9] == b"\0\0\0\0{":
        return ": it looks like safetensors", "Give the checkpoint's folder, or convert it with `quantship release`."
    return f": it begins with {start[:4]!r}", "Give the path of a GGUF file."


def _find_parts(path: Path, needs_data: bool) -> list[Path]:
    count = read_header(path, needs_data=needs_data).metadata.get("split.count")
    if not isinstance(count, int) or count <= 1:
        return [path]
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        names = f"NAME-00001-of-{count:05}.gguf and so on"
        raise BadArtifactError("file", f"{path.name} is one of {count} parts, which must be named {names}.")
    if missing := [part.name for part in paths if not part.is_file()]:
        rest = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise BadArtifactError("file", f"Missing GGUF part: {missing[0]}{rest}. Put all {count} in one folder.")
    return paths


def copy_headers(open_file: Opener, sizes: Mapping[str, int], folder: Path) -> Gguf:
    """Copy the header of each part of an unquantized GGUF into `folder`. `sizes` lists the parts in order."""
    try:
        for name, size in sizes.items():
            with open_file(name) as file:
                _copy_header(file, size, folder / name)
        _, gguf = open_headers(folder / (first := next(iter(sizes))), needs_data=False)
    except BadArtifactError as error:
        raise InputError(error.message, _DOWNLOAD_AGAIN) from error
    if kinds := [kind for kind in type_shares(gguf.tensors.values()) if kind not in UNQUANTIZED]:
        cause = f"{first} is quantized already: it has {', '.join(kinds)} tensors."
        raise InputError(cause, "Give the BF16 GGUF or the checkpoint. To test a quant, use `quantship check`.")
    return gguf


def read_headers(open_file: Opener, sizes: Mapping[str, int]) -> Gguf:
    """Read a GGUF's headers from temporary copies. These are then deleted, so metadata arrays cannot be read."""
    with tempfile.TemporaryDirectory() as scratch:
        return copy_headers(open_file, sizes, Path(scratch))


def read_config(open_file: Opener, sizes: Mapping[str, int]) -> dict[str, Any]:
    """Translate a GGUF's metadata to the keys of config.json.

    Layer sizes are included only if every layer has the same standard attention.
    """
    with tempfile.TemporaryDirectory() as scratch:
        gguf = copy_headers(open_file, sizes, Path(scratch))
        counts, attention = _read_values(gguf, _COUNTS), _read_values(gguf, _ATTENTION)
        card = {config_key: gguf.text(key) or None for config_key, key in _CARD.items()}
        languages = gguf.array("general.languages", str)
    if "tokenizer.ggml.tokens" not in gguf.keys:
        raise InputError(f"{next(iter(sizes))} has no tokenizer.", "Give the checkpoint that it was made from.")
    is_plain = not any(word in key for key in gguf.keys for word in _OTHER_CACHES)
    if is_plain and all(type(value) is int for value in attention.values()):
        counts |= attention
    if EMBEDDING in gguf.tensors:
        counts["vocab_size"] = gguf.tensors[EMBEDDING].shape[-1]
    counts = {key: value for key, value in counts.items() if type(value) is int}
    if retrieval := read_gguf_retrieval(gguf):
        counts[CONFIG_KEY] = retrieval.model_dump()
    return {"model_type": gguf.architecture, "dtype": "bfloat16", **counts, CARD: {**card, "language": languages}}


def _read_values(gguf: Gguf, keys: Mapping[str, str]) -> dict[str, Any]:
    return {name: value for name, key in keys.items() if (value := gguf.value(f"{gguf.architecture}.{key}"))}


def _copy_header(file: BinaryIO, size: int, path: Path) -> None:
    """Copy ever more of the start of a GGUF until its header parses. The caller reports a damaged header."""
    for length in _HEADER_BYTES:
        file.seek(0)
        path.write_bytes(file.read(length))
        try:
            tensors = read_header(path, needs_data=False).tensors
        except BadArtifactError as error:
            if length < size and "cut short" in error.message:
                continue
            return
        if tensors:
            if (end := tensors[-1].offset + tensors[-1].size_bytes) > size:
                raise BadArtifactError("file", f"{path.name} is cut short, at {size:,} of {end:,} bytes.")
            os.truncate(path, tensors[0].offset)
        return
