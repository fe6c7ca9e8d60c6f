"""Data types for estimates of file sizes, disk use and time, and a rough model of a machine's speed.

Prefill is compute-bound: each token costs the active weights. Decoding is memory-bound: each step reads the active
bytes. The CPU's constants are fitted to SmolLM2-135M on 2 cores of an AMD EPYC, and `CpuSpeed` carries them over to
other processors. The GPU rates are assumed.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from quantship.core.machine import Machine, known_targets, target_of
from quantship.memory.layout import Layout
from quantship.recipe.model import Recipe
from quantship.serving.server import Traits, read_source_template
from quantship.source.source import Source, experts_per_layer, experts_per_token
from quantship.source.tensors import Shapes, select_language_model

_TOOL_START_SECONDS = 7  # a Python tool that imports torch
_PREFILL_WEIGHTS_PER_CORE_S = 22e9
_BYTES_PER_CORE_S = 8e9
_MAX_CPU_BYTES_PER_S = 100e9
_CORES_EXPONENT = 0.85  # twice the cores are not twice as fast
_GPU_BANDWIDTH_SHARE = 0.6
_GPU_PREFILL_WEIGHTS_PER_BYTE = 30  # a GPU's compute grows roughly with its bandwidth
_APPLE_PREFILL_WEIGHTS_PER_BYTE = 12
_UNKNOWN_GPU_GB_S = 500
_PCIE_BYTES_PER_S = 20e9
_PAGING_BYTES_PER_S = 2e9
_BATCH_TOKENS = 512
_MIN_PREFILL_SECONDS = 0.00002
_MIN_DECODE_SECONDS = 0.002

_EXPERT = re.compile(r"\.experts\.|_exps\.")


class FileSize(NamedTuple):
    size_bytes: int
    bits_per_weight: float
    type_shares: Mapping[str, float] = {}
    """The share of the weights in each tensor type, where it is known."""
    layout: Layout | None = None
    """The file's layers, where a dry run has given them."""

    @classmethod
    def from_bits(cls, bits: float, shapes: Shapes, other_bytes: int = 0) -> "FileSize":
        """Build a size from the total bits of all tensors. `other_bytes` covers headers and tokenizer files."""
        return cls(round(bits / 8) + other_bytes, bits / count_parameters(shapes))


@dataclass(frozen=True)
class Cost:
    """The time that a build takes, and the disk that it uses beyond the variant's own file."""

    seconds: Mapping[str, float] = field(default_factory=dict)
    """By the stage names of `plan --json`."""
    peak_bytes: int = 0
    """While the build runs."""
    kept_bytes: int = 0
    """After the build."""
    released_bytes: int = 0
    """Shared files that are copied into the release folder."""


@dataclass(frozen=True)
class CpuSpeed:
    """The speed of one core. The defaults stand for a processor that has not been timed."""

    pace: float = 1
    """The speed of ordinary code, as a multiple of the speed on the processor that the constants were fitted to."""
    prefill_rates: Mapping[str, float] = field(default_factory=dict)
    """The weights multiplied per second, by tensor type."""

    def estimate_seconds_per_weight(self, type_shares: Mapping[str, float]) -> float:
        usual = self.pace * _PREFILL_WEIGHTS_PER_CORE_S
        return sum(share / self.prefill_rates.get(name, usual) for name, share in type_shares.items()) or 1 / usual


class Speed(NamedTuple):
    prefill_seconds: float
    """Per token."""
    decode_seconds: float
    """Per step."""


@dataclass(frozen=True)
class Forecast:
    """A planned release with its file sizes: the input of every estimate of disk use and time."""

    source: Source
    recipe: Recipe
    machine: Machine
    variants: Sequence[str]
    shapes: Shapes
    sizes: Mapping[str, int]
    """The bytes of the baseline, of each variant and of each intermediate file."""
    converts_source: bool
    low_disk: bool = False
    type_shares: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """The `FileSize.type_shares` of each file in `sizes`."""
    cpu: CpuSpeed = CpuSpeed()

    @cached_property
    def parameters(self) -> int:
        """The parameter count of the language model, without vision or audio towers."""
        return max(1, count_parameters(select_language_model(self.shapes)))

    @cached_property
    def active_parameters(self) -> int:
        """The number of parameters that one token uses, which is less than all in a mixture of experts."""
        config, share = self.source.text_config, 1.0
        active = experts_per_token(config)
        if active and (experts := experts_per_layer(config)):
            share = min(1, active / experts)
        shapes = select_language_model(self.shapes).items()
        return round(sum(math.prod(shape) * (share if _EXPERT.search(name) else 1) for name, shape in shapes))

    @cached_property
    def traits(self) -> Traits:
        """The properties that a server of this model will have, as far as the source tells them."""
        template = read_source_template(self.source)
        return Traits(self.source.context_tokens, template is not None, self.source.has_vision, template)

    @property
    def effective_cores(self) -> float:
        cores = min(self.recipe.llama_cpp.threads or self.machine.cores, self.machine.cores)
        return float(min(cores, 2 * (cores / 2) ** _CORES_EXPONENT))

    @property
    def tool_start_seconds(self) -> float:
        return _TOOL_START_SECONDS / self.cpu.pace

    @property
    def machine_pace(self) -> float:
        """The speed of all cores together, as a multiple of the speed of one core of the reference EPYC."""
        return self.cpu.pace * self.effective_cores

    def estimate_speed(self, file: str, backend: str | None = None) -> Speed:
        """Estimate a file's speed on a backend, such as "cpu" or "cuda". The default is the machine's GPUs, if any."""
        machine, size, cores = self.machine, self.sizes[file], self.effective_cores
        uses_gpu = bool(machine.gpus) if backend is None else backend != "cpu"
        memory = sum(gpu.memory_bytes or machine.memory_bytes for gpu in machine.gpus) or machine.memory_bytes
        # The share of the file that the GPUs cannot hold runs at the CPU's speed.
        on_gpu = min(1, memory / size) if uses_gpu else 0
        target = known_targets().get(target_of(machine))
        gpu_bandwidth = 1e9 * ((target and target.bandwidth_gb_s) or _UNKNOWN_GPU_GB_S)
        cpu_bandwidth = min(_BYTES_PER_CORE_S * self.machine_pace, _MAX_CPU_BYTES_PER_S)
        weights_per_byte = _APPLE_PREFILL_WEIGHTS_PER_BYTE if backend == "metal" else _GPU_PREFILL_WEIGHTS_PER_BYTE
        per_cpu_weight = self.cpu.estimate_seconds_per_weight(self.type_shares.get(file, {})) / cores
        if uses_gpu and machine.gpus:  # for each batch, the CPU's layers are copied to a GPU
            per_cpu_weight = min(per_cpu_weight, size / self.active_parameters / _PCIE_BYTES_PER_S / _BATCH_TOKENS)
        per_weight = on_gpu / (weights_per_byte * gpu_bandwidth) + (1 - on_gpu) * per_cpu_weight
        per_byte = on_gpu / (_GPU_BANDWIDTH_SHARE * gpu_bandwidth) + (1 - on_gpu) / cpu_bandwidth
        active_bytes = size * self.active_parameters / self.parameters
        # The layers are read in a cycle, so once the CPU's exceed the main memory, the page cache keeps none of them.
        is_paged = size > (machine.combined_memory_bytes if uses_gpu else machine.memory_bytes)
        per_paged_byte = is_paged * (1 if machine.has_unified_memory else 1 - on_gpu) / _PAGING_BYTES_PER_S
        return Speed(
            max(self.active_parameters * per_weight + size * per_paged_byte / _BATCH_TOKENS, _MIN_PREFILL_SECONDS),
            max(active_bytes * (per_byte + per_paged_byte), _MIN_DECODE_SECONDS),
        )


def count_parameters(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
