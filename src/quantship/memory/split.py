"""Splits a model's layers over GPUs as llama.cpp does, and summarizes the memory for the model card."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Annotated

from pydantic import StringConstraints

from quantship.core.errors import InputError, did_you_mean
from quantship.core.machine import APPLE_SILICON, CPU, Machine, known_targets, target_of
from quantship.core.models import Frozen
from quantship.core.units import GIB, MIB, parse_bytes
from quantship.memory.layout import CELL_PADDING, Layout, Workload, usual_context
from quantship.memory.usage import DeviceUsage, MemoryModel

_MAX_PARSED_GPUS = 128
METAL_SHARE = 2 / 3  # macOS lets the GPU use at least this share of the memory
_GROUP = re.compile(r"((?P<count>\d+) *[x*\N{MULTIPLICATION SIGN}] *)?(?P<kind>.*)")
_EXAMPLES = "Write it as 24GiB, 8x24GiB, 2x24GiB,1x16GiB or 4xh100."
MAX_GPUS = 16
"""llama.cpp's limit."""
_MAX_RESERVE_BYTES, _RESERVE_SHARE = 768 * MIB, 0.08
_LONGEST_CONTEXT = 1 << 24  # for a model that declares no context length
_CARD_GPUS_GIB = (24, 80)  # the GPU sizes for which the model card gives a split


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: int
    is_unified: bool = False
    """Whether the GPU shares its memory with the host."""
    host_only_bytes: int = 0
    """With unified memory, the additional memory that the CPU can use but the GPU cannot."""


def parse_size(text: str, option: str) -> int:
    """Parse the amount of GPU memory that was given for `option`."""
    if text.strip() == "0":
        return 0
    if (size := _parse_gpu_bytes(text)) is None:
        raise InputError(f"{option} {text} is not a valid size.", "Write it with its unit, as 512MiB or 1.5GiB.")
    return size


def _parse_gpu_bytes(text: str) -> int | None:
    if "k" in text.lower():  # 8k is a context length
        return None
    return parse_bytes(text, always_binary=True)


def parse_gpus(text: str) -> list[Device]:
    """Parse a GPU list such as `2x24GiB,1xh100`. Return an empty list for `cpu`."""
    if text.strip().lower() == CPU:
        return []
    devices: list[Device] = []
    for group in re.split(r"[,+]", text.lower()):
        match = _GROUP.fullmatch(" ".join(group.split()))
        assert match
        count = int((match["count"] or "1")[:9])
        if not 0 < count <= _MAX_PARSED_GPUS - len(devices):
            raise InputError(f"--gpus {text} must name between 1 and {_MAX_PARSED_GPUS} GPUs.", _EXAMPLES)
        devices += [_parse_device(match["kind"])] * count
    return devices


def gpus_of(machine: Machine) -> list[Device]:
    if target_of(machine) == APPLE_SILICON:
        own = int(METAL_SHARE * machine.memory_bytes)
        return [Device(machine.cpu, own, is_unified=True, host_only_bytes=machine.memory_bytes - own)]
    return [Device(gpu.name, gpu.memory_bytes or machine.memory_bytes, not gpu.memory_bytes) for gpu in machine.gpus]


def _parse_device(kind: str) -> Device:
    if (size := _parse_gpu_bytes(kind)) is not None:
        if not size:
            raise InputError(f"--gpus names a GPU with no memory: {kind}.", _EXAMPLES)
        return Device("GPU", size)
    targets = {name: target for name, target in known_targets().items() if target.memory_gib}
    for name, target in targets.items():
        if re.sub(r"[\W_]", "", kind) in (name.replace("-", ""), name.removeprefix("rtx-")):
            size = round((target.memory_gib or 0) * GIB)
            if target.typical and target.typical.memory_mib:  # NVML's figure, as on the real GPU and in `plan`
                size = target.typical.memory_mib * MIB
            return Device(name, size, target.unified_memory)
    raise InputError(
        f"--gpus names {kind or 'nothing'}, which is neither a size with a unit nor a known GPU.",
        f"{did_you_mean(kind, targets)}{_EXAMPLES} The known GPUs are {', '.join(targets)}.",
    )


@dataclass(frozen=True)
class Placement:
    fits: bool
    """Whether all layers are on the GPUs, and no GPU is over capacity."""
    has_room: bool
    """False only if `gpu_layers` asked for more than the GPUs hold."""
    tensor_split: tuple[int, ...]
    devices: tuple[DeviceUsage, ...]
    """The memory use of each GPU, in order."""
    host: DeviceUsage
    offloaded_share: float
    """The fraction of the blocks' weights that is on GPUs."""
    streams: bool = True
    """False if the first GPU has no room to prefill the host's layers. llama.cpp then needs --no-op-offload."""

    @property
    def gpu_layers(self) -> int:
        return sum(self.tensor_split)

    @property
    def host_bytes(self) -> int:
        return self.host.bytes

    @property
    def args(self) -> list[str]:
        """llama.cpp's flags for this placement; none without GPUs."""
        if not self.devices:
            return []
        args = ["-ngl", str(self.gpu_layers)]
        if len(self.devices) > 1 and self.gpu_layers:
            args += ["-ts", ",".join(map(str, self.tensor_split))]
        return args


def usable_bytes(gpu_bytes: int, reserve_bytes: int | None = None) -> int:
    """Return a GPU's memory less a reserve for the driver's context and the kernels' scratch memory.

    llama.cpp's buffer sizes include neither.
    """
    if reserve_bytes is None:
        reserve_bytes = min(_MAX_RESERVE_BYTES, int(_RESERVE_SHARE * gpu_bytes))
    return max(gpu_bytes - reserve_bytes, 0)


def place_layers(
    layout: Layout,
    load: Workload,
    gpu_bytes: Sequence[int],
    *,
    gpu_layers: int | None = None,
    reserve_bytes: int | None = None,
) -> Placement:
    """Place the layers on the GPUs so that the fullest GPU is as empty as possible.

    Offload `gpu_layers` layers (all if it is negative), or by default as many as fit.
    """
    memory = MemoryModel(layout, load)
    if not gpu_bytes:
        return Placement(False, True, (), (), memory.on_host(memory.count), 0.0)
    capacities = [usable_bytes(size, reserve_bytes) for size in gpu_bytes]
    starts: Sequence[int] = range(memory.count + 1)
    if gpu_layers is not None:
        starts = [0 if gpu_layers < 0 else max(memory.count - gpu_layers, 0)]
    # Try every layer count instead of bisecting. Offloading fewer layers can need more GPU memory: a very large layer
    # may fit on a GPU, yet be too large to copy there from the host for each batch.
    offloads = (_Offload(memory, capacities, start, streams) for streams in (True, False) for start in starts)
    return next(filter(_Offload.has_room, offloads), _Offload(memory, capacities, starts[-1], True)).placement()


def fits(layout: Layout, load: Workload, gpu_bytes: Sequence[int], reserve_bytes: int | None = None) -> bool:
    """Return whether all layers fit on the GPUs. Faster than `place_layers`, which also finds the best split."""
    capacities = [usable_bytes(size, reserve_bytes) for size in gpu_bytes]
    return _Offload(MemoryModel(layout, load), capacities, 0, True).has_room()


def available_gpu_bytes(layout: Layout, load: Workload, gpus: Sequence[Device]) -> list[int]:
    """Return each GPU's memory, less the host's part of the model if the memory is unified."""
    return [gpu.memory_bytes - (MemoryModel(layout, load).on_host(0).bytes if gpu.is_unified else 0) for gpu in gpus]


def largest_context(trained_tokens: int | None, load: Workload, has_room: Callable[[Workload], bool]) -> int:
    """Find the longest context per slot that fits, up to the trained length. Return 0 if none fits."""
    limit = trained_tokens or _LONGEST_CONTEXT
    sizes = range(CELL_PADDING, limit + CELL_PADDING, CELL_PADDING)
    count = bisect_left(sizes, True, key=lambda size: not has_room(replace(load, context_tokens=min(size, limit))))
    return min(count * CELL_PADDING, limit)


@dataclass(frozen=True)
class _Offload:
    """A candidate placement in which the layers from `start` on go to the GPUs."""

    memory: MemoryModel
    capacities: Sequence[int]
    start: int
    streams: bool

    def has_room(self) -> bool:
        """Return whether the layers fit, by filling each GPU in turn. On one GPU, fewer layers never take more."""
        position = self.start
        for gpu, capacity in enumerate(self.capacities):
            if not (choices := bisect_right(self._totals(gpu, position), capacity)):
                return False
            position += choices - 1
        return position == self.memory.count

    def placement(self) -> Placement:
        memory, counts, has_room = self.memory, self._best_counts(), self.has_room()
        runs = pairwise(accumulate(counts, initial=self.start))
        devices = tuple(
            memory.on_gpu(*run, self._streaming_bytes(gpu), self._is_pipelined) for gpu, run in enumerate(runs)
        )
        blocks = memory.weights[:-1]
        share = sum(blocks[self.start :]) / sum(blocks) if any(blocks) else float(not self.start)
        host = memory.on_host(self.start)
        return Placement(has_room and not self.start, has_room, counts, devices, host, share, self.streams)

    @property
    def _is_pipelined(self) -> bool:
        return len(self.capacities) > 1 and not self.start

    def _streaming_bytes(self, gpu: int) -> int:
        return self.memory.streaming_bytes(self.start) if self.streams and not gpu else 0

    def _totals(self, gpu: int, position: int) -> list[int]:
        return self.memory.totals(position, self._streaming_bytes(gpu), self._is_pipelined)

    def _best_counts(self) -> tuple[int, ...]:
        """Find each GPU's number of layers by dynamic programming, so that the fullest GPU is as empty as possible."""
        later = range(self.start, self.memory.count + 1) if len(self.capacities) > 1 else ()
        tables = {self.start: self._totals(0, self.start)}, {position: self._totals(1, position) for position in later}

        def search(add: Callable[[float, float], float]) -> tuple[float, tuple[int, ...]]:
            best: dict[int, tuple[float, tuple[int, ...]]] = {self.start: (0.0, ())}
            for gpu, capacity in enumerate(self.capacities):
                before, best = best, {}
                for position, (score, counts) in before.items():
                    for count, total in enumerate(tables[gpu > 0][position]):
                        new = add(score, total / max(capacity, 0.5))
                        if position + count not in best or new < best[position + count][0]:
                            best[position + count] = new, (*counts, count)
            return best[self.memory.count]

        peak, _ = search(max)
        # One very large layer can set the peak by itself, so search again to balance the other GPUs below that peak.
        return search(lambda score, use: score + use * use if use <= peak else math.inf)[1]


class Split(Frozen):
    """How to serve a model on several GPUs of one size."""

    gpu_gib: int
    gpus: int
    args: tuple[Annotated[str, StringConstraints(pattern=r"^[\w,-]+$")], ...]
    """llama.cpp's flags. The pattern is strict because the card shows them as code, without escaping."""


class Footprint(Frozen):
    """The memory to serve a model in llama-server with one slot, including its projector."""

    context_tokens: int
    kv_cache_bytes: int
    gpu_bytes: int
    """The GPU memory needed on a single GPU, without the driver's reserve."""
    host_bytes: int
    """The host memory needed in addition to `gpu_bytes`."""
    splits: tuple[Split, ...] = ()
    """One split for each GPU size at which the model needs several GPUs."""


def footprint(layout: Layout, projector_bytes: int = 0) -> Footprint | None:
    """Estimate the serving memory. Return None if the header describes neither a KV cache nor a recurrent state."""
    load = Workload(usual_context(layout.context_tokens))
    if not layout.kv_cache_bytes(load) + layout.state_bytes(load):
        return None
    whole = place_layers(layout, load, [GIB], gpu_layers=-1)
    return Footprint(
        context_tokens=load.context_tokens,
        kv_cache_bytes=layout.kv_cache_bytes(load),
        gpu_bytes=whole.devices[0].bytes + projector_bytes,
        host_bytes=whole.host_bytes,
        splits=tuple(filter(None, (_find_split(layout, load, gib, projector_bytes) for gib in _CARD_GPUS_GIB))),
    )


def _find_split(layout: Layout, load: Workload, gib: int, projector_bytes: int) -> Split | None:
    machines = ([gib * GIB - projector_bytes, *[gib * GIB] * more] for more in range(MAX_GPUS))
    gpus = next((gpus for gpus in machines if fits(layout, load, gpus)), [])
    if len(gpus) < 2:
        return None
    args = (*place_layers(layout, load, gpus).args, "-c", str(load.context_tokens), "-np", "1")
    return Split(gpu_gib=gib, gpus=len(gpus), args=args)
