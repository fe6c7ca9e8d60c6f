"""Estimates the memory that a range of layers takes on one device: weights, KV cache and activations."""

from dataclasses import dataclass
from itertools import accumulate

from quantship.memory.layout import Layer, Layout, Workload

_F16, _F32 = 2, 4
_RESIDUALS = 3
_PIPELINE_COPIES = 4


def _input_bytes(layout: Layout, load: Workload) -> int:
    """Estimate the input buffers on each computing device: the activations, and one attention mask per window size."""
    windows = {layer.attention.window_tokens for layer in layout.layers if layer.attention}
    masks = sum(map(load.cells, windows)) * (2 if load.flash_attention else _F32)
    return load.step_tokens * (masks + _F32 * layout.width)


def _layer_bytes(layout: Layout, layer: Layer, load: Workload) -> int:
    """Estimate a layer's peak activation memory, without the input buffers."""
    widths = [(3 if part.is_gated else 1) * part.rows for part in layer.feed_forwards]
    if attention := layer.attention:
        scores = 0 if load.flash_attention else attention.heads * load.cells(attention.window_tokens)
        widths.append(2 * attention.query_width + attention.key_width + attention.value_width + scores)
    if recurrence := layer.recurrence:
        widths.append(4 * recurrence.inner_width + 3 * recurrence.convolution_width)
    return _F32 * load.step_tokens * (max(widths) + _RESIDUALS * layout.width) if any(widths) else 0


def _cache_copy_bytes(layer: Layer, load: Workload) -> int:
    """Return the size of the F16 copy that flash attention on a GPU makes of a layer's cache of another type."""
    if not (load.flash_attention and (attention := layer.attention)):
        return 0
    parts = (load.cache_type_k, attention.key_width), (load.cache_type_v, attention.value_width)
    width = sum(width for kind, width in parts if kind.lower() != "f16")
    return _F16 * width * load.cells(attention.window_tokens) * load.slots


def _streaming_bytes(layout: Layout, layer: Layer, load: Workload) -> int:
    """Estimate the memory that the first GPU needs to prefill a layer whose weights are on the host.

    llama.cpp copies the layer's matrices to the GPU one at a time. A larger matrix cannot reuse the space that a
    smaller one freed, so the two largest are both counted.
    """
    rows = max((part.rows for part in layer.feed_forwards), default=0)
    activations = _F32 * load.step_tokens * (rows + (_RESIDUALS - 1) * layout.width)
    return max(sum(layer.matrix_bytes) + activations, _layer_bytes(layout, layer, load)) if layer.matrix_bytes else 0


@dataclass(frozen=True)
class DeviceUsage:
    """The layers on one device, and the memory that they take."""

    layers: int
    """The number of transformer blocks, without the output layer."""
    first_layer: int
    has_output: bool
    weights_bytes: int
    kv_cache_bytes: int
    state_bytes: int
    compute_bytes: int

    @property
    def bytes(self) -> int:
        return self.weights_bytes + self.kv_cache_bytes + self.state_bytes + self.compute_bytes


class MemoryModel:
    """Per-layer memory of a model under a workload. The output layer counts as the last layer."""

    def __init__(self, layout: Layout, load: Workload) -> None:
        self.layout, self.load = layout, load
        layers = layout.loaded_layers(load)
        self.count = len(layers) + 1
        self.weights = [*(layer.weights_bytes for layer in layers), layout.output_bytes + layout.tied_bytes]
        self.caches = [*(layer.kv_cache_bytes(load) for layer in layers), 0]
        self.states = [*(layer.state_bytes(load) for layer in layers), 0]
        logits = _F32 * load.output_tokens * (layout.vocabulary + layout.width)
        self.work = [*(_layer_bytes(layout, layer, load) for layer in layers), logits]
        copies = [*(_cache_copy_bytes(layer, load) for layer in layers), 0]
        self._gpu_work = [work + copy for work, copy in zip(self.work, copies, strict=True)]
        streams = (_streaming_bytes(layout, layer, load) for layer in layers)
        self._streams = list(accumulate((*streams, 0), max, initial=0))
        self._inputs = _input_bytes(layout, load)

    def streaming_bytes(self, host_layers: int) -> int:
        return self._streams[host_layers]

    def totals(self, start: int, streaming_bytes: int = 0, is_pipelined: bool = False) -> list[int]:
        """Return a GPU's memory use with 0, 1, 2, ... layers, beginning at layer `start`."""
        kept, work, totals = 0, streaming_bytes, [self._compute_buffer_bytes(streaming_bytes, is_pipelined)]
        for index in range(start, self.count):
            kept += self.weights[index] + self.caches[index] + self.states[index]
            work = max(work, self._gpu_work[index])
            totals.append(kept + self._compute_buffer_bytes(work, is_pipelined))
        return totals

    def on_gpu(self, start: int, end: int, streaming_bytes: int = 0, is_pipelined: bool = False) -> DeviceUsage:
        work = max([streaming_bytes, *self._gpu_work[start:end]])
        return self._sum_usage(start, end, 0, self._compute_buffer_bytes(work, is_pipelined))

    def on_host(self, end: int) -> DeviceUsage:
        """Estimate the host's memory use: the layers before `end`, the embeddings, and every slot's logits."""
        untied = self.layout.tied_bytes if end == self.count else 0
        logits = 4 * self.layout.vocabulary * self.load.output_tokens
        buffers = self._inputs + max(self.work[:end], default=0) + logits
        return self._sum_usage(0, end, self.layout.input_bytes - untied, buffers)

    def _compute_buffer_bytes(self, work: int, is_pipelined: bool) -> int:
        """Estimate the compute buffer. Pipelined GPUs work on several batches at once, each with its own inputs."""
        return work + self._inputs * (_PIPELINE_COPIES if is_pipelined else 1) if work else 0

    def _sum_usage(self, start: int, end: int, other_weights: int, compute_bytes: int) -> DeviceUsage:
        has_output = start < end == self.count
        return DeviceUsage(
            layers=end - start - has_output,
            first_layer=min(start, self.count - 1),
            has_output=has_output,
            weights_bytes=sum(self.weights[start:end]) + other_weights,
            kv_cache_bytes=sum(self.caches[start:end]),
            state_bytes=sum(self.states[start:end]),
            compute_bytes=compute_bytes,
        )
