"""An unquantized GGUF as a source. Its header stands in for a checkpoint's config and card."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

from quantship.errors import BadArtifactError, InputError
from quantship.variant.gguf.artifact import EMBEDDING, Gguf, type_shares
from quantship.variant.gguf.found import UNQUANTIZED, open_headers
from quantship.variant.gguf.header import read_header

Opener = Callable[[str], AbstractContextManager[BinaryIO]]
CARD = "card"
_HEADER_BYTES = (1 << 22, 1 << 25, 1 << 27)
_AGAIN = "Download or copy it again."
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


def copy_headers(open_file: Opener, sizes: Mapping[str, int], folder: Path) -> Gguf:
    """Leaves the header of each part in the folder, under the part's name. `sizes` has the parts in order."""
    try:
        for name, size in sizes.items():
            with open_file(name) as file:
                _copy_header(file, size, folder / name)
        _, gguf = open_headers(folder / (first := next(iter(sizes))), needs_data=False)
    except BadArtifactError as error:
        raise InputError(error.message, _AGAIN) from error
    if kinds := [kind for kind in type_shares(gguf.tensors.values()) if kind not in UNQUANTIZED]:
        cause = f"{first} is quantized already: it has {', '.join(kinds)} tensors."
        raise InputError(cause, "Give the BF16 GGUF or the checkpoint. `quantship check` takes any GGUF.")
    return gguf


def read_headers(open_file: Opener, sizes: Mapping[str, int]) -> Gguf:
    """Its arrays cannot be read."""
    with tempfile.TemporaryDirectory() as scratch:
        return copy_headers(open_file, sizes, Path(scratch))


def read_config(open_file: Opener, sizes: Mapping[str, int]) -> dict[str, Any]:
    """Under transformers' keys. The layers are told only where all have the same, ordinary attention."""
    with tempfile.TemporaryDirectory() as scratch:
        gguf = copy_headers(open_file, sizes, Path(scratch))
        counts, attention = (
            {ours: value for ours, key in keys.items() if (value := gguf.value(f"{gguf.architecture}.{key}"))}
            for keys in (_COUNTS, _ATTENTION)
        )
        card = {ours: gguf.text(key) or None for ours, key in _CARD.items()}
        languages = gguf.array("general.languages", str)
    if "tokenizer.ggml.tokens" not in gguf.keys:
        raise InputError(f"{next(iter(sizes))} has no tokenizer.", "Give the checkpoint that it was made from.")
    is_plain = not any(word in key for key in gguf.keys for word in _OTHER_CACHES)
    counts |= attention if is_plain and all(type(value) is int for value in attention.values()) else {}
    counts |= {"vocab_size": gguf.tensors[EMBEDDING].shape[-1]} if EMBEDDING in gguf.tensors else {}
    counts = {key: value for key, value in counts.items() if type(value) is int}
    return {"model_type": gguf.architecture, "dtype": "bfloat16", **counts, CARD: {**card, "language": languages}}


def _copy_header(file: BinaryIO, size: int, path: Path) -> None:
    """Its length is known only once it has been read. What is wrong with a header is left to be found in the copy."""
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
