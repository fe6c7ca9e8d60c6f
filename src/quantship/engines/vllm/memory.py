"""Estimates vLLM's memory use per GPU, and chooses the tensor and pipeline parallel sizes for `quantship fit`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from quantship.api.fit import DeviceUse, FitQuestion, FitReport, SizedModel, describe_devices, describe_layers
from quantship.core.units import GIB
from quantship.memory.layout import Layer, Layout, Workload, tensor_parallel_sizes
from quantship.memory.split import Device, largest_context, usable_bytes
from quantship.memory.usage import DeviceUsage

_MEMORY_SHARE = 0.9
_UNIFIED_SHARE = 0.8  # the rest is for the system, vLLM's Python processes and its kernel compiles
_VOCABULARY_PADDING = 64
_EXPERT_ROWS = 64  # FlashInfer's NVFP4 kernels cannot pad a GPU's slice of a gated expert to a multiple of this
_PAGE_TOKENS = 16
_RESIDUALS = 3
_SAMPLED_SEQUENCES = 256  # at startup, vLLM reserves two float32 copies of the logits of this many sequences
_TENSOR_TYPES = {"f16": "F16", "bf16": "BF16", "fp8": "F8_E4M3"}
_KV_CACHE_DTYPES = {"f16": "float16", "bf16": "bfloat16", "fp8": "fp8"}


@dataclass(frozen=True)
class ParallelPlan:
    """One choice of tensor and pipeline parallel sizes, with the memory that it needs on each GPU."""

    tensor: int
    pipeline: int
    devices: tuple[DeviceUsage, ...]
    """The memory use of each GPU, in order. GPUs of a pipeline stage hold the same layers; unused GPUs hold none."""
    fits: bool


def default_batch_tokens(gpus: Sequence[Device]) -> int:
    """Return vLLM's default --max-num-batched-tokens, which depends on the first GPU."""
    if not gpus or gpus[0].is_unified or "a100" in gpus[0].name.lower() or gpus[0].memory_bytes < 70 * GIB:
        return 2048
    return 16384 if gpus[0].memory_bytes >= 160 * GIB else 8192


def default_share(gpus: Sequence[Device]) -> float:
    """Choose --gpu-memory-utilization. Without the flag, vLLM takes all the memory that it finds free."""
    return _UNIFIED_SHARE if any(gpu.is_unified for gpu in gpus) else _MEMORY_SHARE


def available_bytes(gpu_bytes: int, share: float, reserve_bytes: int | None = None) -> int:
    return max(usable_bytes(gpu_bytes, reserve_bytes) - round((1 - share) * gpu_bytes), 0)


def list_tensor_sizes(model: SizedModel, most: int) -> list[int]:
    """List the tensor-parallel sizes with which vLLM can load the model."""
    layout = model.layout
    padded_vocabulary = -(-layout.vocabulary // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    sizes = [size for size in tensor_parallel_sizes(layout, most, model.block_weights) if not padded_vocabulary % size]
    if model.block_weights == 1:
        return sizes
    parts = {part for layer in layout.layers for part in layer.feed_forwards if part.experts_used and part.is_gated}
    widths = [part.width for part in parts if not part.width % _EXPERT_ROWS]
    return [size for size in sizes if not any(width % (size * _EXPERT_ROWS) for width in widths)]


def _list_parallel_plans(
    layout: Layout, load: Workload, rooms: Sequence[int], sizes: Sequence[int]
) -> Iterator[ParallelPlan]:
    """Yield the possible parallel layouts, fastest first: fewest pipeline stages, then most GPUs."""
    for pipeline in range(1, min(len(rooms), len(layout.layers)) + 1):
        for tensor in sorted(sizes, reverse=True):
            if tensor * pipeline <= len(rooms):
                yield plan_parallelism(layout, load, rooms, tensor, pipeline)


def plan_parallelism(layout: Layout, load: Workload, rooms: Sequence[int], tensor: int, pipeline: int) -> ParallelPlan:
    even, rest = divmod(len(layout.layers), pipeline)
    # The last stage also holds the output layer, so leftover layers go to the stages just before it.
    counts = [even + (pipeline - 1 - rest <= stage < pipeline - 1) for stage in range(pipeline)]
    stages = [_size_pipeline_stage(layout, load, tensor, *run) for run in pairwise(accumulate(counts, initial=0))]
    devices = [stage for stage in stages for _ in range(tensor)]
    devices += [DeviceUsage(0, 0, False, 0, 0, 0, 0)] * (len(rooms) - len(devices))
    fits = all(usage.bytes <= room for usage, room in zip(devices, rooms, strict=True))
    return ParallelPlan(tensor, pipeline, tuple(devices), fits)


def _kv_cache_bytes(layer: Layer, load: Workload, tensor: int = 1) -> int:
    """Return a layer's KV cache per GPU. With more GPUs than KV heads, each GPU still holds a whole head."""
    if not (attention := layer.attention):
        return 0
    tokens = load.context_tokens
    if attention.window_tokens:
        tokens = min(tokens, attention.window_tokens + load.batch_tokens)
    pages = -(-tokens // _PAGE_TOKENS)
    return layer.kv_token_bytes(load) * pages * _PAGE_TOKENS * load.slots // min(tensor, attention.kv_heads)


def _activation_bytes(layout: Layout, layer: Layer, load: Workload, tensor: int) -> int:
    """Return a layer's 16-bit activations per GPU. The residual stream is not split across GPUs."""
    widths = [(3 if part.is_gated else 2) * part.rows for part in layer.feed_forwards]
    if attention := layer.attention:
        widths.append(2 * attention.query_width + attention.key_width + attention.value_width)
    if recurrence := layer.recurrence:
        widths.append(3 * recurrence.inner_width + 2 * recurrence.convolution_width)
    return 2 * load.batch_tokens * (max(widths, default=0) // tensor + _RESIDUALS * layout.width)


def _size_pipeline_stage(layout: Layout, load: Workload, tensor: int, start: int, end: int) -> DeviceUsage:
    layers, is_last = layout.layers[start:end], end == len(layout.layers)
    weights = sum(layer.weights_bytes for layer in layers) + (0 if start else layout.input_bytes)
    if is_last:
        weights += layout.output_bytes + (layout.tied_bytes if start else 0)
    activations = max((_activation_bytes(layout, layer, load, tensor) for layer in layers), default=0)
    logits = 2 * 4 * _SAMPLED_SEQUENCES * layout.vocabulary if is_last else 0
    return DeviceUsage(
        layers=end - start,
        first_layer=start,
        has_output=is_last,
        weights_bytes=weights // tensor,
        kv_cache_bytes=sum(_kv_cache_bytes(layer, load, tensor) for layer in layers),
        state_bytes=sum(layer.state_bytes(load) for layer in layers) // tensor,
        compute_bytes=max(activations, logits),
    )


def fit_in_vllm(model: SizedModel, question: FitQuestion) -> FitReport:
    layout, gpus, reserve = model.layout, question.gpus, question.reserve_bytes
    context, sizes = question.choose_context(model), list_tensor_sizes(model, max(len(gpus), 1))
    chosen_cache = question.check_cache_type("vLLM", list(_TENSOR_TYPES))
    cache = _TENSOR_TYPES[chosen_cache or ("fp8" if model.has_fp8_cache else "f16")]
    memories = [gpu.memory_bytes for gpu in gpus] or [question.host_bytes]
    share = default_share(gpus)
    rooms = [available_bytes(size, share, reserve) for size in memories]
    load = Workload(context, question.slots, question.batch_tokens or default_batch_tokens(gpus), cache, cache)

    def has_room(load: Workload) -> bool:
        return any(plan.fits for plan in _list_parallel_plans(layout, load, rooms, sizes))

    plans = list(_list_parallel_plans(layout, load, rooms, sizes))
    best = next((plan for plan in plans if plan.fits), plans[0])
    args = _list_arguments(best, load, share if gpus else None)
    if chosen_cache == "fp8" or (chosen_cache and model.has_fp8_cache):
        args += ["--kv-cache-dtype", _KV_CACHE_DTYPES[chosen_cache]]
    weights = [layer.weights_bytes for layer in layout.layers]
    caches = [_kv_cache_bytes(layer, load) for layer in layout.layers]
    states = [layer.state_bytes(load) for layer in layout.layers]
    activations = [_activation_bytes(layout, layer, load, best.tensor) for layer in layout.layers]
    return FitReport.for_model(
        model,
        question,
        engine="vllm",
        fits=best.fits,
        kv_cache_bytes=sum(caches),
        state_bytes=sum(states),
        largest_context=largest_context(layout.context_tokens, load, has_room),
        devices=describe_devices(gpus, best.devices, rooms),
        host=None if gpus else DeviceUse.from_usage("host", best.devices[0], rooms[0]),
        offloaded_share=1.0 if gpus else 0.0,
        args=args,
        tensor_parallel_sizes_that_fit=sorted(plan.tensor for plan in plans if plan.fits and plan.pipeline == 1),
        layers=describe_layers(best.devices if gpus else (), weights, caches, states, activations),
    )


def _list_arguments(plan: ParallelPlan, load: Workload, share: float | None) -> list[str]:
    args: list[object] = ["--tensor-parallel-size", plan.tensor]
    if plan.pipeline > 1:
        args += ["--pipeline-parallel-size", plan.pipeline]
    args += ["--max-model-len", load.context_tokens, "--max-num-batched-tokens", load.batch_tokens]
    if share:
        args += ["--gpu-memory-utilization", share]
    # vLLM refuses to start unless the cache has a block of state for each of its 256 or 1024 sequences.
    if any(usage.state_bytes for usage in plan.devices):
        args += ["--max-num-seqs", load.slots]
    return list(map(str, args))
