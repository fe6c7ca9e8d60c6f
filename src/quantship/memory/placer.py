"""Decides from sizes alone where llama.cpp loads a model, so that a plan and a release choose alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantship.core.machine import Machine
from quantship.core.units import GIB, MIB
from quantship.memory.layout import Layout, Workload
from quantship.memory.split import METAL_SHARE, Placement, fits, largest_context, place_layers
from quantship.memory.usage import MemoryModel

# NVML counts the driver's own memory in a GPU's total, so an idle GPU has less free.
_LEAST_DRIVER_BYTES, _DRIVER_SHARE = 512 * MIB, 0.01
_SYSTEM_BYTES = 8 * GIB  # of unified memory, for the operating system, quantship and Prefect
_MOST_COPIED_SHARE = 0.8  # of the main memory


@dataclass(frozen=True)
class Placer:
    machine: Machine
    backend: str
    """"cuda", "metal", or "cpu" whenever no GPU is used."""
    gpu_layers: int | None
    layout: Layout
    load: Workload
    other_bytes: int = 0
    """Memory for a projector and a draft model, which llama.cpp places itself."""

    @property
    def needs_full_offload(self) -> bool:
        """With an integrated CUDA GPU, llama.cpp does not map the file, so the CPU's layers take the same memory."""
        return self.backend == "cuda" and self.machine.has_unified_memory

    @property
    def idle_bytes(self) -> list[int]:
        """The free memory of each GPU while nothing else runs."""
        machine = self.machine
        if self.backend != "cuda":
            return [int(METAL_SHARE * machine.memory_bytes)] if self.backend == "metal" else []
        sizes = (gpu.memory_bytes for gpu in machine.gpus)
        shared = machine.memory_bytes - min(_SYSTEM_BYTES, machine.memory_bytes // 4)
        return [size - max(_LEAST_DRIVER_BYTES, int(_DRIVER_SHARE * size)) if size else shared for size in sizes]

    def place(self, gpu_bytes: Sequence[int]) -> Placement:
        return place_layers(self.layout, self.load, self._room(gpu_bytes), gpu_layers=self.gpu_layers)

    def has_room(self) -> bool:
        """Whether the idle GPUs hold the whole model, or on a CPU, the main memory."""
        if self.backend == "cpu":
            return self.place([]).host_bytes + self.other_bytes <= self.machine.memory_bytes
        return self._holds(self.idle_bytes)

    def exceeds_memory(self) -> bool:
        """Whether the idle GPUs and the main memory together cannot hold the model."""
        if self.needs_full_offload:
            return self.overflows_unified_memory(self.idle_bytes)
        if self.place([]).host_bytes <= self.machine.memory_bytes:
            return False
        if self.backend != "cuda":
            return True
        return not self.has_room() and self.place(self.idle_bytes).host_bytes > self.machine.memory_bytes

    def make_paging_env(self) -> dict[str, str]:
        """Keep weights that nearly fill the main memory mapped, since repacking them for the CPU copies them."""
        limit = _MOST_COPIED_SHARE * self.machine.memory_bytes
        if self.place([]).host_bytes <= limit or (self.backend != "cpu" and self.has_room()):
            return {}
        on_host = self.place([] if self.needs_full_offload else self.idle_bytes).host_bytes
        return {"LLAMA_ARG_REPACK": "0"} if on_host > limit else {}

    def overflows_unified_memory(self, gpu_bytes: Sequence[int]) -> bool:
        return self.needs_full_offload and not fits(self.layout, self.load, self._room(gpu_bytes))

    def list_gpus_that_fit(self) -> list[int]:
        """List the GPUs that can each hold the whole model.

        The list is empty if the machine has different GPU models, because results would depend on which one is used.
        """
        if len({gpu.name for gpu in self.machine.gpus}) > 1:
            return []
        holds = {size: self._holds([size]) for size in set(self.idle_bytes)}
        return [unit for unit, size in enumerate(self.idle_bytes) if holds[size]]

    def with_the_largest_context(self, gpu_bytes: Sequence[int], least_tokens: int) -> "Placer":
        """Use the largest context that fits on the GPUs, but at least `least_tokens`."""
        room = self._room(gpu_bytes)
        tokens = largest_context(self.layout.context_tokens, self.load, lambda load: fits(self.layout, load, room))
        return replace(self, load=replace(self.load, context_tokens=max(tokens, least_tokens)))

    def _holds(self, gpu_bytes: Sequence[int]) -> bool:
        offloads_all = self.gpu_layers is None or not 0 <= self.gpu_layers <= len(self.layout.layers)
        return offloads_all and fits(self.layout, self.load, self._room(gpu_bytes))

    def _room(self, gpu_bytes: Sequence[int]) -> list[int]:
        taken = self.other_bytes
        if self.needs_full_offload:
            taken += MemoryModel(self.layout, self.load).on_host(0).bytes
        return [max(0, size - (0 if number else taken)) for number, size in enumerate(gpu_bytes)]


def list_offload_flags(placement: Placement | None, gpu_layers: int | None) -> list[object]:
    if placement:
        return [*placement.args, *([] if placement.streams else ["--no-op-offload"])]
    return [] if gpu_layers is None else ["--n-gpu-layers", gpu_layers]
