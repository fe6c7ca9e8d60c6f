"""Estimates a GGUF's layers from its source's config and shapes, where no dry run has given them."""

import math
import re
from collections import Counter
from dataclasses import replace

from quantship.api.estimates import FileSize
from quantship.formats.gguf.memory import read_layout
from quantship.formats.tensor_names import is_embedding, is_output, is_tower
from quantship.memory.layout import Layer, Layout, layout_from_config
from quantship.recipe.variants import BASELINE
from quantship.source.gguf import read_headers
from quantship.source.saved_config import MTP_KEYS
from quantship.source.source import Source
from quantship.source.tensors import Shapes, select_language_model

_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks|blk)\.(\d+)\.")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.")
_LEAST_OUTPUT_BITS = 6.5625  # Q6_K


def estimate_layout(source: Source, shapes: Shapes, size: FileSize) -> Layout | None:
    """Share the file's size out over its tensors. Return None if the config does not describe the layers."""
    layout = (
        read_layout(read_headers(source.open, source.weight_sizes)) if source.is_gguf else layout_from_config(source)
    )
    if not layout:
        return None
    config, shapes = source.text_config, select_language_model(shapes)
    # The weights of each layer's tensors. A GGUF stacks the experts into one.
    blocks: list[Counter[str]] = [Counter() for _ in layout.layers]
    inputs = outputs = mtp = 0
    for name, shape in shapes.items():
        match, weights = _LAYER.search(name), math.prod(shape)
        if is_tower(name, config) or (match and int(match[1]) >= len(blocks)):
            mtp += weights
        elif match:
            blocks[int(match[1])][_EXPERT.sub("", name)] += weights
        elif is_output(name):
            outputs += weights
        elif is_embedding(name) or name.startswith("token_embd"):
            inputs += weights
    if not any(blocks):
        return None
    # A repacked export keeps its embedding and its output layer in 16 bits.
    input_bits = 16 if BASELINE in size.type_shares else size.bits_per_weight
    output_bytes = round((outputs or inputs) * max(input_bits, _LEAST_OUTPUT_BITS) / 8)
    input_bytes = round(inputs * input_bits / 8) if outputs else output_bytes
    rest = size.size_bytes - input_bytes - (output_bytes if outputs else 0)
    per_weight = rest / (mtp + sum(block.total() for block in blocks))
    layers = [
        replace(
            layer,
            weights_bytes=round(per_weight * block.total()),
            matrix_bytes=tuple(round(per_weight * weights) for _, weights in block.most_common(2)),
        )
        for layer, block in zip(layout.layers, blocks, strict=True)
    ]
    if mtp and (count := next((config[key] for key in MTP_KEYS if isinstance(config.get(key), int)), 0)):
        attention = next((layer.attention for layer in layers if layer.attention), None)
        layers += [Layer(round(per_weight * mtp / count), attention, is_mtp=True)] * min(count, len(layers))
    return replace(
        layout,
        layers=tuple(layers),
        parameters=sum(map(math.prod, shapes.values())),
        input_bytes=input_bytes,
        output_bytes=output_bytes if outputs else 0,
        tied_bytes=0 if outputs else output_bytes,
    )
