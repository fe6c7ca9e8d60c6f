"""The shapes of a source's tensors, from the safetensors headers alone."""

import json
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import SafetensorsParsingError

from quantship.errors import InputError
from quantship.source.hub import HubRepo, hub_errors_as_ours
from quantship.source.source import Source

Shapes = dict[str, tuple[int, ...]]
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# GPT-2 checkpoints carry their attention masks as tensors. They are no weights, and the converter fails on them.
GPT2_MASK_SUFFIXES = (".attn.bias", ".attn.masked_bias")


def mask_suffixes(source: Source) -> tuple[str, ...]:
    return GPT2_MASK_SUFFIXES if source.config.get("model_type") == "gpt2" else ()


def read_shapes(source: Source) -> Shapes | None:
    """None for PyTorch pickles, which have no header."""
    if not all(name.endswith(".safetensors") for name in source.weights):
        return None
    shapes: Shapes = {}
    for name in source.weights:
        try:
            location = source.location
            shapes |= _local_shapes(location / name) if isinstance(location, Path) else _hub_shapes(location, name)
        except (SafetensorsParsingError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{name} is not a whole safetensors file: {error}.", "Download or copy it again."
            ) from error
    return {name: shape for name, shape in shapes.items() if not name.endswith(mask_suffixes(source))}


def _hub_shapes(repo: HubRepo, name: str) -> Shapes:
    with hub_errors_as_ours(repo.id, repo.type):
        header = HfApi().parse_safetensors_file_metadata(repo.id, name, revision=repo.commit)
    return {tensor: tuple(info.shape) for tensor, info in header.tensors.items()}


def _local_shapes(path: Path) -> Shapes:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= _MAX_HEADER_BYTES:
            raise ValueError("it has no header")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    if 8 + length + max((info["data_offsets"][1] for info in header.values()), default=0) > path.stat().st_size:
        raise ValueError("it is cut short")
    return {tensor: tuple(info["shape"]) for tensor, info in header.items()}
