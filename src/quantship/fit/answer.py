"""Answers whether a model fits given GPUs, and with which arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantship.errors import InputError
from quantship.fit import split, vllm
from quantship.fit.demand import Demand, Share
from quantship.fit.gpus import Device
from quantship.fit.layout import CACHE_TYPES, Layout, Load, usual_context
from quantship.fit.report import DeviceUse, LayerUse, Report
from quantship.fit.subject import Subject
from quantship.variant.gguf.header import TENSOR_TYPES
from quantship.variant.modelopt.formats import BLOCK_WEIGHTS
from quantship.variant.names import NVFP4

_GPUS_IN_A_NODE = 8
_VLLM_CACHE_TYPES = {"f16": "F16", "bf16": "BF16", "fp8": "F8_E4M3"}


@dataclass(frozen=True)
class Question:
    gpus: Sequence[Device]
    host_bytes: int
    """It counts only where there are no GPUs."""
    context_tokens: int | None = None
    slots: int = 1
    batch_tokens: int | None = None
    cache_type: str | None = None
    reserve_bytes: int | None = None


def answer(subject: Subject, question: Question) -> Report:
    layout = subject.layout
    context = question.context_tokens or usual_context(layout.context_tokens)
    if layout.context_tokens and context > layout.context_tokens:
        raise InputError(
            f"A context of {context:,} tokens is beyond the {layout.context_tokens:,} of {subject.model}.",
            f"Give --context {layout.context_tokens} or less. It is for each slot; --parallel gives more of them.",
        )
    block = BLOCK_WEIGHTS if subject.variant == NVFP4 else 1
    sizes = vllm.tensor_parallel_sizes(layout, max(len(question.gpus), _GPUS_IN_A_NODE), block)
    if subject.engine == "vllm":
        figures = _in_vllm(subject, question, context, sizes)
    else:
        figures = _in_llama_cpp(layout, question, context)
    return Report(
        model=subject.model,
        variant=subject.variant,
        engine=subject.engine,
        architecture=layout.architecture,
        parameters=layout.parameters,
        context_tokens=context,
        slots=question.slots,
        weights_bytes=layout.weights_bytes,
        tensor_parallel_sizes=tuple(sizes),
        **figures,
    )


def _in_llama_cpp(layout: Layout, question: Question, context: int) -> dict[str, Any]:
    cache, reserve = _cache_type(question, "llama.cpp", CACHE_TYPES) or "f16", question.reserve_bytes
    if len(question.gpus) > split.MAX_GPUS:
        raise InputError(f"llama.cpp uses at most {split.MAX_GPUS} GPUs.", "Name fewer in --gpus.")
    _require_whole_blocks(layout, cache)
    load = Load(context, question.slots, question.batch_tokens or Load.batch_tokens, cache, cache)

    def memories(load: Load) -> list[int]:
        return split.memories_of(layout, load, question.gpus)

    def has_room(load: Load) -> bool:
        if not question.gpus:
            return split.place(layout, load, []).host_bytes <= question.host_bytes
        return split.fits(layout, load, memories(load), reserve)

    placement, demand = split.place(layout, load, memories(load), reserve_bytes=reserve), Demand(layout, load)
    args = [*(placement.args or ("-ngl", 0)), "-c", context * load.slots, "-np", load.slots]
    args += ("-ub", load.batch_tokens, "-b", max(load.batch_tokens, 2048)) if question.batch_tokens else ()
    args += ("-ctk", cache, "-ctv", cache) if cache != "f16" else ()
    args += () if placement.streams else ("--no-op-offload",)
    pool = sum(gpu.memory_bytes + gpu.host_only_bytes for gpu in question.gpus if gpu.is_unified)
    if pool and placement.host_bytes + sum(device.bytes for device in placement.devices) > pool:
        args = []  # the host's layers would take the same memory
    rooms = [split.usable_bytes(max(size, 0), reserve) for size in memories(load)]
    return {
        "fits": has_room(load),
        "kv_cache_bytes": layout.kv_cache_bytes(load),
        "state_bytes": layout.state_bytes(load),
        "largest_context": split.largest_context(layout.context_tokens, load, has_room),
        "devices": _devices(question.gpus, placement.devices, rooms),
        "host": DeviceUse.of("host", placement.host, None if question.gpus else question.host_bytes),
        "offloaded_share": placement.offloaded_share,
        "args": list(map(str, args)),
        "tensor_parallel_sizes_that_fit": None,
        "layers": _layers(placement.devices, demand.weights[:-1], demand.caches, demand.states, demand.work),
    }


def _in_vllm(subject: Subject, question: Question, context: int, sizes: list[int]) -> dict[str, Any]:
    layout, gpus, reserve = subject.layout, question.gpus, question.reserve_bytes
    asked = _cache_type(question, "vLLM", list(_VLLM_CACHE_TYPES))
    cache = _VLLM_CACHE_TYPES["fp8" if subject.has_fp8_cache and not asked else asked or "f16"]
    memories = [gpu.memory_bytes for gpu in gpus] or [question.host_bytes]
    load = Load(context, question.slots, question.batch_tokens or vllm.batch_tokens(memories), cache, cache)

    def has_room(load: Load) -> bool:
        return any(spread.fits for spread in vllm.spreads(layout, load, memories, sizes, reserve))

    spreads = list(vllm.spreads(layout, load, memories, sizes, reserve))
    best = next((spread for spread in spreads if spread.fits), spreads[0])
    args: list[object] = ["--tensor-parallel-size", best.tensor]
    args += ("--pipeline-parallel-size", best.pipeline) if best.pipeline > 1 else ()
    args += ("--max-model-len", context, "--max-num-batched-tokens", load.batch_tokens)
    args += ("--gpu-memory-utilization", vllm.MEMORY_SHARE) if gpus else ()
    if asked == "fp8" or (asked and subject.has_fp8_cache):
        args += ("--kv-cache-dtype", {"f16": "float16", "bf16": "bfloat16"}.get(asked, asked))
    rooms = [vllm.room_bytes(size, reserve) for size in memories]
    caches = [vllm.kv_cache_bytes(layer, load) for layer in layout.layers]
    weights, states = zip(*((layer.weights_bytes, layer.state_bytes(load)) for layer in layout.layers), strict=True)
    work = [vllm.activation_bytes(layout, layer, load, best.tensor) for layer in layout.layers]
    return {
        "fits": best.fits,
        "kv_cache_bytes": sum(caches),
        "state_bytes": sum(states),
        "largest_context": split.largest_context(layout.context_tokens, load, has_room),
        "devices": _devices(gpus, best.devices, rooms),
        "host": None if gpus else DeviceUse.of("host", best.devices[0], rooms[0]),
        "offloaded_share": float(bool(gpus)),
        "args": list(map(str, args)),
        "tensor_parallel_sizes_that_fit": sorted(s.tensor for s in spreads if s.fits and s.pipeline == 1),
        "layers": _layers(best.devices if gpus else (), weights, caches, states, work),
    }


def _cache_type(question: Question, engine: str, known: Sequence[str]) -> str | None:
    if question.cache_type is not None and question.cache_type.lower() not in known:
        raise InputError(f"{engine} has no cache type {question.cache_type}.", f"It has: {', '.join(known)}.")
    return question.cache_type and question.cache_type.lower()


def _require_whole_blocks(layout: Layout, cache: str) -> None:
    block = TENSOR_TYPES[cache.upper()].block_weights
    for attention in (layer.attention for layer in layout.layers if layer.attention):
        if (size := attention.query_width // max(attention.heads, 1)) % block:
            raise InputError(
                f"llama.cpp cannot keep heads of {size} values in {cache}, whose blocks hold {block}.",
                "Leave --cache-type out.",
            )


def _devices(gpus: Sequence[Device], shares: Sequence[Share], rooms: Sequence[int]) -> list[DeviceUse]:
    return [DeviceUse.of(gpu.name, share, room) for gpu, share, room in zip(gpus, shares, rooms, strict=False)]


def _layers(shares: Sequence[Share], *columns: Sequence[int]) -> list[LayerUse]:
    def owner(layer: int) -> int | None:
        return next((gpu for gpu, share in enumerate(shares) if 0 <= layer - share.first_layer < share.layers), None)

    return [
        LayerUse(
            device=owner(index), weights_bytes=weights, kv_cache_bytes=cache, state_bytes=state, compute_bytes=work
        )
        for index, (weights, cache, state, work) in enumerate(zip(*columns, strict=False))
    ]
