"""Loads a GGUF in transformers, using the file's metadata, and compares its logits with the source's reference.npz."""

import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, modeling_gguf_pytorch_utils, modeling_utils
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, read_gguf_metadata

from quantship.source.scripts import layered_model, source_model

# llama.cpp refuses to load a file in which one of these is wrong.
SHAPE_KEYS = ("attention.key_length", "attention.value_length", "vocab_size")


def list_ignored(path: Path) -> list[str]:
    """List the keys and tensors that llama.cpp uses and transformers ignores."""
    metadata, tensors = read_gguf_metadata(str(path))
    architecture = metadata["general.architecture"]
    keys = [key.partition(".")[2] for key in metadata if key.startswith(f"{architecture}.")]
    by_letters = {name.replace("_", ""): mapping for name, mapping in GGUF_CONFIG_MAPPING.items()}
    mapping = by_letters.get(architecture.replace("-", "").replace("_", ""), {})
    if architecture in GGUF_CONFIG_ARCHS:
        keys = [key for key in keys if key.startswith("rope.scaling")]
    ignored = [key for key in keys if mapping.get(key) is None and key not in SHAPE_KEYS]
    return [*ignored, *(name for name in tensors if name.startswith("rope_"))]


def skip_the_tokenizer(vocab_size: int) -> None:
    """gguf makes numpy arrays for each token and merge, which takes minutes for a large vocabulary."""
    import gguf

    read_field = gguf.GGUFReader._get_field_parts

    def read_or_skip(reader: Any, start: int, kind: int) -> Any:
        if kind == gguf.GGUFValueType.ARRAY:
            item, count = struct.unpack_from("<IQ", reader.data, start)
            end = start + 12
            if item == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    end += 8 + struct.unpack_from("<Q", reader.data, end)[0]
            elif count == vocab_size:
                end += count * np.dtype(reader.gguf_scalar_to_np[item]).itemsize
            if end > start + 12:
                return end - start, [], [], [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(item)]
        return read_field(reader, start, kind)

    gguf.GGUFReader._get_field_parts = read_or_skip  # type: ignore[method-assign, assignment]


def work(_: Path, request: dict[str, Any]) -> dict[str, Any]:
    # transformers asks for both by their package names. llama.cpp's tree has the reader, and accelerate goes unused.
    sys.path.insert(0, request["reader"])
    modeling_gguf_pytorch_utils.is_gguf_available = modeling_utils.is_accelerate_available = lambda: True
    path, reference = Path(request["file"]), dict(np.load(request["reference"]))
    vocab_size = int(reference["vocab_size"])
    skip_the_tokenizer(vocab_size)
    model, report = AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, vocab_size=vocab_size, dtype=torch.float32, output_loading_info=True
    )
    source_model.require_all_weights(report)
    layered = layered_model.from_whole(model.eval(), request)
    return {"kld": layered.measure_kld(reference), "unread": list_ignored(path)}


if __name__ == "__main__":
    source_model.run(work)
