"""A model as its memory sees it, and the load that is put on it."""

from dataclasses import dataclass

from quantship.variant.gguf.header import TENSOR_TYPES

CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
CELL_PADDING = 256
"""llama.cpp rounds each slot's cache up to a multiple of this many tokens."""
_USUAL_CONTEXT_TOKENS = 8192


def usual_context(trained_tokens: int | None) -> int:
    """For advice where nobody has named one."""
    return min(_USUAL_CONTEXT_TOKENS, trained_tokens or _USUAL_CONTEXT_TOKENS)


@dataclass(frozen=True)
class Load:
    context_tokens: int
    """For each slot."""
    slots: int = 1
    batch_tokens: int = 512
    """The physical batch: --ubatch-size."""
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    flash_attention: bool = True
    all_logits: bool = False
    """llama-server keeps room for one token's logits in each slot. Every other tool, and the bindings, keep room
    for a whole batch's."""
    mtp: bool = False
    """Whether the model's multi-token prediction layers draft. Otherwise they are not loaded."""

    def cells(self, window_tokens: int | None = None) -> int:
        """The tokens that one slot's cache has room for."""
        tokens = self.context_tokens
        if window_tokens:
            tokens = min(tokens, window_tokens + self.batch_tokens)
        return -(-max(tokens, 1) // CELL_PADDING) * CELL_PADDING

    @property
    def step_tokens(self) -> int:
        """The most that pass through the model at once. Each slot has an equal share."""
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
    """Widths are values for each token, over all heads. Latent attention keeps its values within its keys."""
    window_tokens: int | None = None
    has_cache: bool = True
    """False where it reads an earlier layer's."""
    kv_heads: int = 1


@dataclass(frozen=True)
class Recurrence:
    state_values: int
    """For each slot, whatever the context."""
    inner_width: int
    convolution_width: int
    heads: int = 0
    groups: int = 1


@dataclass(frozen=True)
class FeedForward:
    width: int
    is_gated: bool = True
    experts_used: int = 0
    """0 for a dense one."""

    @property
    def rows(self) -> int:
        """The values that it computes for one token, in each of its matrices."""
        return self.width * max(self.experts_used, 1)


@dataclass(frozen=True)
class Layer:
    weights_bytes: int
    attention: Attention | None = None
    recurrence: Recurrence | None = None
    feed_forwards: tuple[FeedForward, ...] = ()
    """Routed experts come before a shared one."""
    matrix_bytes: tuple[int, ...] = ()
    """Of its two largest tensors."""
    is_mtp: bool = False

    def is_loaded(self, load: Load) -> bool:
        return load.mtp or not self.is_mtp

    def loaded_bytes(self, load: Load) -> int:
        return self.weights_bytes if self.is_loaded(load) else 0

    def kv_token_bytes(self, load: Load) -> int:
        if not ((attention := self.attention) and attention.has_cache and self.is_loaded(load)):
            return 0
        return _row_bytes(load.cache_type_k, attention.key_width) + _row_bytes(load.cache_type_v, attention.value_width)

    def kv_cache_bytes(self, load: Load) -> int:
        window = self.attention.window_tokens if self.attention else None
        return self.kv_token_bytes(load) * load.cells(window) * load.slots

    def state_bytes(self, load: Load) -> int:
        return 4 * self.recurrence.state_values * load.slots if self.recurrence and self.is_loaded(load) else 0


@dataclass(frozen=True)
class Layout:
    architecture: str
    parameters: int
    context_tokens: int | None
    """What it was trained on."""
    width: int
    vocabulary: int
    layers: tuple[Layer, ...]
    input_bytes: int
    """The embeddings, which stay on the host."""
    output_bytes: int
    tied_bytes: int = 0
    """The embedding, where it is the output's matrix too. A GPU gets a copy."""

    @property
    def weights_bytes(self) -> int:
        return self.input_bytes + self.output_bytes + sum(layer.weights_bytes for layer in self.layers)

    def kv_cache_bytes(self, load: Load) -> int:
        return sum(layer.kv_cache_bytes(load) for layer in self.layers)

    def state_bytes(self, load: Load) -> int:
        return sum(layer.state_bytes(load) for layer in self.layers)


def _row_bytes(cache_type: str, values: int) -> int:
    # A type that only a fork has is there to be smaller than this.
    kind = TENSOR_TYPES.get(cache_type.upper(), TENSOR_TYPES["F16"])
    return -(-values * kind.block_bytes // kind.block_weights)
