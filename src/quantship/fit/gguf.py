"""A GGUF's layout, from its header."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from quantship.fit.hyperparameters import Hyperparameters
from quantship.fit.layout import FeedForward, Layer, Layout
from quantship.variant.gguf.artifact import EMBEDDING, OUTPUT, Artifact, Gguf, layer_and_role, read_gguf
from quantship.variant.gguf.header import Tensor

_MAX_LAYERS = 1024  # more than llama.cpp loads
_INPUTS = ("token_embd.", "position_embd.", "token_types.", "per_layer_token_embd.")
_layouts: dict[str, Layout] = {}


def layout_of(artifact: Artifact) -> Layout:
    """Raises BadArtifactError for a file that is no whole GGUF, and makes the best of any metadata."""
    if artifact.digest not in _layouts:
        _layouts[artifact.digest] = read_layout(read_gguf(artifact))
    return _layouts[artifact.digest]


def read_layout(gguf: Gguf) -> Layout:
    numbers = Hyperparameters(gguf)
    blocks: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
    for tensor in gguf.tensors.values():
        if (index := layer_and_role(tensor.name)[0]) is not None and index < _MAX_LAYERS:
            blocks[index][layer_and_role(tensor.name)[1]] = tensor
    declared = numbers.number("block_count")
    count = max(declared if declared <= _MAX_LAYERS else 0, max(blocks, default=-1) + 1)
    mtp = numbers.number("nextn_predict_layers")
    layers = [_layer(numbers, index, blocks[index], is_mtp=0 < count - mtp <= index) for index in range(count)]
    # A looped model goes through its weights again, with a cache for each pass.
    passes = min(numbers.number("num_loops"), _MAX_LAYERS // max(count, 1))
    layers += [replace(layer, weights_bytes=0) for layer in layers] * (passes - 1)
    total = sum(tensor.size_bytes for tensor in gguf.tensors.values())
    inputs = sum(tensor.size_bytes for name, tensor in gguf.tensors.items() if name.startswith(_INPUTS))
    embedding = gguf.tensors.get(EMBEDDING)
    return Layout(
        architecture=gguf.architecture,
        parameters=sum(tensor.weights for tensor in gguf.tensors.values()),
        context_tokens=numbers.number("context_length") or None,
        width=embedding.shape[0] if embedding else numbers.number("embedding_length"),
        vocabulary=embedding.shape[-1] if embedding else 0,
        layers=tuple(layers),
        input_bytes=inputs,
        output_bytes=total - inputs - sum(layer.weights_bytes for layer in layers),
        tied_bytes=embedding.size_bytes if embedding and OUTPUT not in gguf.tensors else 0,
    )


def _layer(numbers: Hyperparameters, index: int, tensors: Mapping[str, Tensor], is_mtp: bool) -> Layer:
    sizes = sorted((tensor.size_bytes for tensor in tensors.values()), reverse=True)
    return Layer(
        weights_bytes=sum(sizes),
        attention=numbers.attention(index, tensors),
        recurrence=numbers.recurrence(index, tensors),
        feed_forwards=tuple(_feed_forwards(tensors, numbers.number("expert_used_count", index) or 1)),
        matrix_bytes=tuple(sizes[:2]),
        is_mtp=is_mtp,
    )


def _feed_forwards(tensors: Mapping[str, Tensor], experts_used: int) -> Iterator[FeedForward]:
    for suffix in ("_exps", "_shexp", ""):
        if down := tensors.get(f"ffn_down{suffix}.weight"):
            up = tensors.get(f"ffn_up{suffix}.weight")
            # Some files hold the gate and the way up as one tensor.
            is_gated = f"ffn_gate{suffix}.weight" in tensors or not up or up.weights > down.weights
            yield FeedForward(down.shape[0], is_gated, experts_used if suffix == "_exps" else 0)
    if down := tensors.get("channel_mix_value.weight"):
        yield FeedForward(down.shape[0], is_gated=False)
