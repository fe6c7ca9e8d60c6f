"""Files with a real header and a hole for the weights. Tools that only read headers take them for the model."""

import json
import os
from pathlib import Path

import gguf
import numpy as np

from quantship.fit.checkpoint import Entries
from quantship.source.source import Source
from quantship.source.tensors import safetensors_header
from quantship.variant.gguf.header import Header

_GGUF_PADDING = 1 << 16  # more than any alignment


def write_checkpoint(folder: Path, source: Source, entries: Entries) -> list[str]:
    """Returns the files' names. None of the source's own files is among them, so none of its code can run."""
    write_weights(folder / "model.safetensors", entries)
    (folder / "config.json").write_text(json.dumps(source.config), encoding="utf-8")
    if str(source.config.get("model_type")).startswith("gemma3"):
        # Its converter counts the tokens, to cut the embedding down to them.
        rows = max((entry.shape[0] for name, entry in entries.items() if "embed_tokens" in name), default=0)
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * rows}, "added_tokens": []}))
    return sorted(path.name for path in folder.iterdir())


def write_weights(path: Path, entries: Entries) -> None:
    path.parent.mkdir(exist_ok=True)
    _write_with_hole(path, safetensors_header(entries), sum(entry.size_bytes for entry in entries.values()))


def header_bytes(path: Path, header: Header) -> bytes:
    """With its padding, which a file that is only a header may lack."""
    length = header.tensors[0].offset if header.tensors else path.stat().st_size
    with path.open("rb") as file:
        return file.read(length).ljust(length, b"\0")


def write_gguf(path: Path, original: Path, header: Header) -> None:
    start = header_bytes(original, header)
    end = max((tensor.offset + tensor.size_bytes for tensor in header.tensors), default=len(start))
    _write_with_hole(path, start, end - len(start) + _GGUF_PADDING)


def write_imatrix(path: Path) -> None:
    """llama-quantize chooses some types by whether it has a matrix at all."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for suffix in ("in_sum2", "counts"):
        writer.add_tensor(f"none.weight.{suffix}", np.ones(1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_with_hole(path: Path, start: bytes, hole_bytes: int) -> None:
    path.write_bytes(start)
    os.truncate(path, len(start) + hole_bytes)
