"""Counts the bytes that a server reads from GPU memory in one decode step, for the memory-bandwidth limit."""

from dataclasses import dataclass

from quantship.memory.layout import Layer, Layout, Workload


@dataclass(frozen=True)
class DecodeReads:
    """A model that lies wholly on GPUs, and how it is split over them."""

    layout: Layout
    cache_types: tuple[str, str] = ("f16", "f16")
    """The tensor types of the cached keys and values."""
    expert_bytes: int = 0
    """The size of all routed experts, which is part of the layers' weights."""
    experts: int = 0
    """The number of routed experts in a layer."""
    tensor_parallel: int = 1
    """The GPUs that read at the same time. GPUs that hold different layers read one after the other."""
    batches: int = 1
    """The batches into which the streams are divided, by data and pipeline parallelism."""

    def bytes_per_step(self, streams: float, depth_tokens: int) -> float:
        """Count the bytes that are read to give one token to each stream of a batch, `depth_tokens` into its text."""
        layout, batch = self.layout, max(1, streams / self.batches)
        load = Workload(depth_tokens, cache_type_k=self.cache_types[0], cache_type_v=self.cache_types[1])
        layers = layout.loaded_layers(load)
        # The input embeddings are only looked up, unless they are the output layer too.
        weights = sum(layer.weights_bytes for layer in layers) + layout.output_bytes + layout.tied_bytes
        idle = 0.0
        if self.experts:
            used = max((part.experts_used for layer in layers for part in layer.feed_forwards), default=0)
            # The chance that no token of the batch chooses an expert, if the router treats all experts alike.
            idle = (1 - min(used / self.experts, 1)) ** batch
        return weights - idle * self.expert_bytes + batch * sum(self._stream_bytes(layer, load) for layer in layers)

    def _stream_bytes(self, layer: Layer, load: Workload) -> float:
        if not (attention := layer.attention):
            return layer.state_bytes(load)
        tokens = min(load.context_tokens, attention.window_tokens or load.context_tokens)
        # With more GPUs than KV heads, each GPU reads its own copy of a head.
        copies = max(1, self.tensor_parallel / attention.kv_heads)
        return layer.state_bytes(load) + layer.kv_token_bytes(load) * tokens * copies
