"""Describes a model's layers for memory estimates, from config.json, and the workload that they serve."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from quantship.source.gguf_header import TENSOR_TYPES
from quantship.source.source import Source

CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
CELL_PADDING = 256
"""llama.cpp rounds each slot's cache up to a multiple of this many tokens."""
_USUAL_CONTEXT_TOKENS = 8192
Config = Mapping[str, Any]
_MAX_LAYERS = 1024
_HYBRID_LETTERS = {"*": "attention", "M": "mamba", "E": "moe", "-": "mlp"}
# For older configs without layer types: every Nth layer has full attention, and the others a sliding window.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}
_UNGATED = ("gpt2", "gpt_neox", "gptj", "nemotron", "nemotron_h", "opt", "phi", "starcoder2")
_VALUE_BYTES = 2
_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions"),
    *("max_sequence_length", "max_seq_length", "seq_len"),
)


def usual_context(trained_tokens: int | None) -> int:
    """Choose the context length to assume when the user gives none."""
    return min(_USUAL_CONTEXT_TOKENS, trained_tokens or _USUAL_CONTEXT_TOKENS)


@dataclass(frozen=True)
class Workload:
    context_tokens: int
    """The context length of each slot."""
    slots: int = 1
    batch_tokens: int = 512
    """The physical batch size, llama.cpp's --ubatch-size."""
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    flash_attention: bool = True
    all_logits: bool = False
    """Whether logits are kept for every token of a batch. llama-server keeps one row per slot; other tools, all."""
    mtp: bool = False
    """Whether the multi-token prediction layers are used for drafting. Otherwise they are not loaded."""

    def cells(self, window_tokens: int | None = None) -> int:
        """Count the tokens that one slot's KV cache has room for."""
        tokens = self.context_tokens
        if window_tokens:
            tokens = min(tokens, window_tokens + self.batch_tokens)
        return -(-max(tokens, 1) // CELL_PADDING) * CELL_PADDING

    @property
    def step_tokens(self) -> int:
        """The most tokens in one forward pass. Each slot has an equal share."""
        tokens = min(self.batch_tokens, self.context_tokens * self.slots)
        return -(-max(tokens, 1) // self.slots) * self.slots

    @property
    def output_tokens(self) -> int:
        return self.step_tokens if self.all_logits else self.slots


@dataclass(frozen=True)
class Attention:
    heads: int
    query_width: int
    key_width: int
    value_width: int
    """Widths are in values per token, over all heads. This one is 0 for latent attention (MLA): no V cache."""
    window_tokens: int | None = None
    has_cache: bool = True
    """False if the layer shares an earlier layer's KV cache."""
    kv_heads: int = 1


@dataclass(frozen=True)
class Recurrence:
    """The recurrent part of a layer: Mamba, linear attention or a short convolution."""

    state_values: int
    """The size of each slot's state, which does not depend on the context length."""
    inner_width: int
    convolution_width: int
    heads: int = 0
    groups: int = 1


@dataclass(frozen=True)
class FeedForward:
    width: int
    is_gated: bool = True
    experts_used: int = 0
    """The number of active experts per token; 0 for a dense FFN."""

    @property
    def rows(self) -> int:
        """The number of activations per token that each up or gate projection computes, over all active experts."""
        return self.width * max(self.experts_used, 1)


@dataclass(frozen=True)
class Layer:
    weights_bytes: int
    attention: Attention | None = None
    recurrence: Recurrence | None = None
    feed_forwards: tuple[FeedForward, ...] = ()
    """The layer's FFNs: the routed experts first, then any shared expert."""
    matrix_bytes: tuple[int, ...] = ()
    """The sizes of the layer's two largest tensors."""
    is_mtp: bool = False

    def kv_token_bytes(self, load: Workload) -> int:
        attention = self.attention
        if not (attention and attention.has_cache):
            return 0
        return _row_bytes(load.cache_type_k, attention.key_width) + _row_bytes(load.cache_type_v, attention.value_width)

    def kv_cache_bytes(self, load: Workload) -> int:
        window = self.attention.window_tokens if self.attention else None
        return self.kv_token_bytes(load) * load.cells(window) * load.slots

    def state_bytes(self, load: Workload) -> int:
        return 4 * self.recurrence.state_values * load.slots if self.recurrence else 0


@dataclass(frozen=True)
class Layout:
    architecture: str
    parameters: int
    context_tokens: int | None
    """The context length that the model was trained on."""
    width: int
    vocabulary: int
    layers: tuple[Layer, ...]
    input_bytes: int
    """The size of the input embeddings, which stay on the host."""
    output_bytes: int
    tied_bytes: int = 0
    """The embedding's size if the output layer is tied to it, else 0. The output layer's GPU then holds a copy."""
    served_tokens: int | None = None
    """The longest context that the config lets an engine serve by default. It can be less than `context_tokens`."""

    @property
    def weights_bytes(self) -> int:
        return self.input_bytes + self.output_bytes + sum(layer.weights_bytes for layer in self.layers)

    def loaded_layers(self, load: Workload) -> list[Layer]:
        """List the layers, with an empty one in the place of each MTP layer that the workload does not use."""
        return [Layer(0) if layer.is_mtp and not load.mtp else layer for layer in self.layers]

    def kv_cache_bytes(self, load: Workload) -> int:
        return sum(layer.kv_cache_bytes(load) for layer in self.loaded_layers(load))

    def state_bytes(self, load: Workload) -> int:
        return sum(layer.state_bytes(load) for layer in self.loaded_layers(load))


def _row_bytes(cache_type: str, values: int) -> int:
    # A fork's own cache type is unknown here, and F16 is an upper bound for it.
    kind = TENSOR_TYPES.get(cache_type.upper(), TENSOR_TYPES["F16"])
    return -(-values * kind.block_bytes // kind.block_weights)


def layers_of(config: Config) -> tuple[Layer, ...]:
    """Describe a model's layers from its config. Return no layers if the config's layout is not recognized."""
    with suppress(LookupError, TypeError, ValueError, ZeroDivisionError, AttributeError):
        return tuple(
            _describe_layer(config, index, kind) for index, kind in enumerate(_read_layer_kinds(config)[:_MAX_LAYERS])
        )
    return ()


def _read_width(config: Config) -> int:
    return _read_int(config, "hidden_size", "n_embd", "d_model")


def _read_int(config: Config, *keys: str, layer: int = 0) -> int:
    """Return the first positive integer under these keys, or 0. A key may hold a list with one value per layer."""
    values = (value[layer] if isinstance(value := config.get(key), list) and value else value for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)


def _read_layer_kinds(config: Config) -> list[str]:
    if pattern := config.get("hybrid_override_pattern"):
        return [_HYBRID_LETTERS[letter] for letter in pattern]
    if kinds := config.get("layer_types") or config.get("layers_block_type"):
        return list(map(str, kinds))
    count = len(config.get("block_configs") or ()) or _read_int(config, "num_hidden_layers", "n_layer")
    return [_infer_layer_kind(config, index) for index in range(min(count, _MAX_LAYERS))]


def _infer_layer_kind(config: Config, index: int) -> str:
    if "mamba" in str(config.get("model_type")):
        return "mamba"
    if config.get("model_type") == "bamba":
        return "attention" if index in (config.get("attn_layer_indices") or ()) else "mamba"
    if period := _read_int(config, "attn_layer_period"):
        return "attention" if index % period == _read_int(config, "attn_layer_offset") else "mamba"
    if period := _read_int(config, "full_attention_interval"):
        return "linear_attention" if (index + 1) % period else "attention"
    period = _read_int(config, "sliding_window_pattern") or _WINDOW_PERIODS.get(str(config.get("model_type")), 0)
    if period:
        return "sliding_attention" if (index + 1) % period else "attention"
    is_used = config.get("use_sliding_window", True) and index >= _read_int(config, "max_window_layers")
    return "sliding_attention" if is_used else "attention"


def _describe_layer(config: Config, index: int, kind: str) -> Layer:
    if blocks := config.get("block_configs"):
        return _describe_decilm_layer(config, blocks[index])
    attends = kind == "hybrid" or ("attention" in kind and "linear" not in kind)
    # A Nemotron-H layer has only one of attention, Mamba and an FFN.
    is_one_mixer = config.get("model_type") == "nemotron_h" or "hybrid_override_pattern" in config
    has_state = kind not in ("mlp", "moe") and (
        not attends or kind == "hybrid" or config.get("model_type") == "falcon_h1"
    )
    feeds_forward = kind in ("mlp", "moe") or not is_one_mixer
    return Layer(
        weights_bytes=0,
        attention=_describe_attention(config, index, is_sliding="sliding" in kind) if attends else None,
        recurrence=_describe_recurrence(config) if has_state else None,
        feed_forwards=_describe_feed_forwards(config, index, is_dense=kind == "mlp") if feeds_forward else (),
    )


def _describe_decilm_layer(config: Config, block: Config) -> Layer:
    """Describe a block of DeciLM, in which every block has its own sizes."""
    attention, ffn = block["attention"], block.get("ffn") or {}
    group = 0 if attention.get("no_op") else _read_int(attention, "n_heads_in_group")
    width = 0 if ffn.get("no_op") else -(-int(2 * (ffn.get("ffn_mult") or 0) * _read_width(config) / 3) // 256) * 256
    own = {**config, "num_key_value_heads": _read_int(config, "num_attention_heads") // max(group, 1)}
    return Layer(
        0, _describe_attention(own, 0, is_sliding=False) if group else None, None, (FeedForward(width),) * bool(width)
    )


def _describe_attention(config: Config, index: int, is_sliding: bool) -> Attention:
    heads = _read_int(config, "num_attention_heads_per_layer", "num_attention_heads", "n_head", layer=index)
    size = _read_int(config, "head_dim", "attention_head_dim") or _read_width(config) // heads
    window = (_read_int(config, "sliding_window") or None) if is_sliding else None
    if rank := _read_int(config, "kv_lora_rank"):
        return Attention(heads, heads * size, rank + _read_int(config, "qk_rope_head_dim"), 0, window)
    kv_heads = _read_int(config, "num_key_value_heads_per_layer", "num_key_value_heads", layer=index)
    if config.get("new_decoder_architecture"):  # a Falcon key, which overrides multi_query
        kv_heads = _read_int(config, "num_kv_heads") or heads
    kv_heads = kv_heads or (1 if config.get("multi_query") else heads)
    values = kv_heads * (_read_int(config, "v_head_dim") or size)
    return Attention(heads, heads * size, kv_heads * size, values, window, kv_heads=kv_heads)


def _describe_recurrence(config: Config) -> Recurrence:
    if length := _read_int(config, "conv_L_cache"):
        return Recurrence(_read_width(config) * (length - 1), _read_width(config), _read_width(config))
    history = (_read_int(config, "conv_kernel", "mamba_d_conv", "linear_conv_kernel_dim") or 4) - 1
    heads = _read_int(config, "mamba_num_heads", "mamba_n_heads", "linear_num_value_heads", "num_heads")
    inner = heads * _read_int(config, "mamba_head_dim", "mamba_d_head", "linear_value_head_dim")
    inner = inner or _read_width(config) * (_read_int(config, "mamba_expand", "expand") or 2)
    size = _read_int(config, "ssm_state_size", "mamba_d_state", "linear_key_head_dim", "state_size")
    groups = _read_int(config, "n_groups", "mamba_n_groups", "linear_num_key_heads")
    channels = inner + 2 * groups * size
    return Recurrence(history * channels + size * inner, inner, channels, heads, groups or 1)


def _describe_feed_forwards(config: Config, index: int, is_dense: bool) -> tuple[FeedForward, ...]:
    is_gated = config.get("model_type") not in _UNGATED
    width = _read_int(config, "intermediate_size", "n_inner", "ffn_dim", layer=index) or 4 * _read_width(config)
    used = _read_int(config, "num_experts_per_tok", "experts_per_token", layer=index)
    kinds = config.get("mlp_layer_types")
    if (
        is_dense
        or not used
        or index < _read_int(config, "first_k_dense_replace")
        or (kinds and kinds[index] == "dense")
    ):
        return (FeedForward(width, is_gated),)
    routed = FeedForward(_read_int(config, "moe_intermediate_size", layer=index) or width, is_gated, used)
    shared = _read_int(config, "moe_shared_expert_intermediate_size", "shared_expert_intermediate_size")
    return (routed, FeedForward(shared, is_gated)) if shared else (routed,)


def kv_bytes_per_token(config: Mapping[str, Any]) -> int | None:
    """Return the bytes per token of a 16-bit KV cache, an upper bound: sliding windows count as full attention."""
    if not (layers := layers_of(config)):
        return None
    return _VALUE_BYTES * sum(each.key_width + each.value_width for layer in layers if (each := layer.attention))


def layout_of_size(source: Source, weights_bytes: int) -> Layout | None:
    """Estimate a layout without tensor headers, assuming that all layers have the same size."""
    if not (layout := layout_from_config(source)):
        return None
    layers = tuple(replace(layer, weights_bytes=weights_bytes // len(layout.layers)) for layer in layout.layers)
    return replace(layout, layers=layers, parameters=weights_bytes // 2)


def layout_from_config(source: Source) -> Layout | None:
    """Describe a model from its config alone, with weight sizes of 0. Return None if the layers are not recognized."""
    config, context = source.text_config, source.context_tokens
    if not (layers := layers_of(config)):
        return None
    vocabulary = size if isinstance(size := config.get("vocab_size"), int) else 0
    layout = Layout(str(config.get("model_type")), 0, context, _read_width(config), vocabulary, layers, 0, 0)
    return replace(layout, served_tokens=_read_served_tokens(config))


def _read_served_tokens(config: Config) -> int | None:
    lengths = [_read_int(config, key) for key in _LENGTH_KEYS]
    # Beyond its original length, LongRoPE takes other factors for every position, which changes short texts too.
    if re.search("'(longrope|su)'", str([config.get("rope_scaling"), config.get("rope_parameters")])):
        lengths.append(_read_int(config, "original_max_position_embeddings"))
    return _read_int(config, "model_max_length") or min(filter(None, lengths), default=None)


def tensor_parallel_sizes(layout: Layout, most: int, block_weights: int = 1) -> list[int]:
    """List the tensor-parallel sizes up to `most` that split every layer evenly and keep quantization blocks whole."""
    layers = set(layout.layers)
    return [size for size in range(1, most + 1) if all(_splits_evenly(layer, size, block_weights) for layer in layers)]


def _splits_evenly(layer: Layer, size: int, block_weights: int) -> bool:
    counts = [part.width // block_weights for part in layer.feed_forwards]
    if attention := layer.attention:
        counts += [attention.heads, 0 if size % attention.kv_heads == 0 else attention.kv_heads]
    if recurrence := layer.recurrence:
        counts += [recurrence.inner_width, recurrence.heads, 0 if recurrence.groups == 1 else recurrence.groups]
    return all(count % size == 0 for count in counts)
