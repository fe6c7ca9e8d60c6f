"""The shapes of a source's tensors, from the safetensors headers alone."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi
from huggingface_hub.errors import SafetensorsParsingError

from quantship.errors import InputError
from quantship.source.hub import HubRepo, hub_errors_as_ours
from quantship.source.source import Source

Shapes = dict[str, tuple[int, ...]]
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_REQUESTS_AT_ONCE = 8  # a large model has a hundred files
# GPT-2 checkpoints carry their attention masks as tensors. They are no weights, and the converter fails on them.
GPT2_MASK_SUFFIXES = (".attn.bias", ".attn.masked_bias")


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int


def mask_suffixes(source: Source) -> tuple[str, ...]:
    return GPT2_MASK_SUFFIXES if source.config.get("model_type") == "gpt2" else ()


def read_shapes(source: Source) -> Shapes | None:
    """None for PyTorch pickles, which have no header."""
    entries = read_entries(source)
    return None if entries is None else {name: entry.shape for name, entry in entries.items()}


def read_entries(source: Source, *, needs_data: bool = True) -> dict[str, Entry] | None:
    """Without `needs_data`, a local file may end with its header."""
    if not all(name.endswith(".safetensors") for name in source.weights):
        return None

    def read(name: str) -> dict[str, Entry]:
        try:
            if isinstance(source.location, Path):
                return _local_entries(source.location / name, needs_data)
            return _hub_entries(source.location, name)
        except (SafetensorsParsingError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"{name} is not a whole safetensors file: {error}.", "Download or copy it again."
            ) from error

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        files = list(pool.map(read, source.weights))
    return {name: entry for file in files for name, entry in file.items() if not name.endswith(mask_suffixes(source))}


def _hub_entries(repo: HubRepo, name: str) -> dict[str, Entry]:
    with hub_errors_as_ours(repo.id, repo.type):
        header = HfApi().parse_safetensors_file_metadata(repo.id, name, revision=repo.commit)
    return {tensor: _entry(info.dtype, info.shape, info.data_offsets) for tensor, info in header.tensors.items()}


def _local_entries(path: Path, needs_data: bool) -> dict[str, Entry]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= _MAX_HEADER_BYTES:
            raise ValueError("it has no header")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    end = 8 + length + max((info["data_offsets"][1] for info in header.values()), default=0)
    if needs_data and end > path.stat().st_size:
        raise ValueError("it is cut short")
    return {tensor: _entry(info["dtype"], info["shape"], info["data_offsets"]) for tensor, info in header.items()}


def _entry(dtype: str, shape: Sequence[int], offsets: Sequence[int]) -> Entry:
    if any(type(number) is not int or number < 0 for number in (*shape, offsets[1] - offsets[0])):
        raise ValueError("a tensor's shape or place is damaged")
    return Entry(dtype, tuple(shape), offsets[1] - offsets[0])


def source_bits(source: Source) -> int:
    dtype = source.text_config.get("dtype") or source.text_config.get("torch_dtype") or "float32"
    return 16 if "16" in str(dtype) else 32
