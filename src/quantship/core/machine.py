"""Detects this machine's CPU, memory and GPUs, and maps them to a named target such as `h100`."""

import functools
import os
import platform
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import pynvml
import yaml

from quantship.core.files import CONFIGS
from quantship.core.models import Frozen
from quantship.core.text_files import read_text

_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP = Path("/sys/fs/cgroup")
# For each cgroup controller ("" in cgroup v2): the limit's file, the usage's file, and the key prefix in memory.stat.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
LOCKED_PLATFORMS = ("linux-x86_64", "linux-aarch64", "darwin-arm64")
"""The platforms that the toolchains' lock files support."""
_SAMPLE_SECONDS = 0.05
CPU, APPLE_SILICON = "cpu", "apple-silicon"


def total_memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _read_cgroup_limits())])


def free_memory_bytes() -> int:
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _read_cgroup_limits())])


def _read_cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yield each cgroup's memory limit and usage. Usage excludes the page cache, which the OS can reclaim."""
    for folder, (limit, use, prefix) in _find_cgroups():
        # In a cgroup without a limit, the limit file is missing or contains "max".
        with suppress(OSError, ValueError):
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            yield int((folder / limit).read_text()), int((folder / use).read_text()) - cache


def _find_cgroups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """Yield this process's cgroup and its ancestors. In a container, the topmost is the container's own."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in _FILES:
                group = Path(name.lstrip("/"))
                yield from ((CGROUP / controller / part, _FILES[controller]) for part in (group, *group.parents))


class Gpu(Frozen):
    name: str
    memory_bytes: int | None
    """None if the GPU uses unified memory, shared with the CPU."""
    compute_capability: tuple[int, int] | None = None

    @property
    def has_native_fp4(self) -> bool:
        """True for Blackwell and later."""
        return self.compute_capability is not None and self.compute_capability >= (10, 0)


class Machine(Frozen):
    platform: str
    cpu: str
    cores: int
    memory_bytes: int
    gpus: tuple[Gpu, ...]

    @property
    def has_unified_memory(self) -> bool:
        """Whether an NVIDIA GPU shares `memory_bytes` with the CPU. A MIG slice has no size either, but does not."""
        return any(gpu.memory_bytes is None and not gpu.name.endswith(" MIG") for gpu in self.gpus)

    @property
    def combined_memory_bytes(self) -> int:
        """The memory of the host and all GPUs, with unified memory counted once."""
        return self.memory_bytes + sum(gpu.memory_bytes or 0 for gpu in self.gpus)


@functools.cache
def this_machine() -> Machine:
    return Machine(
        platform=f"{sys.platform}-{platform.machine()}",
        cpu=_cpu_name(),
        cores=_usable_cores(),
        memory_bytes=total_memory_bytes(),
        gpus=_nvidia_gpus(),
    )


def cpu_features() -> str:
    """Return the CPU's instruction set flags, which a native build depends on."""
    return _read_cpuinfo("flags|Features") or _cpu_name()


def _read_cpuinfo(key: str) -> str:
    with suppress(OSError):
        if match := re.search(rf"^(?:{key})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return ""


def _cpu_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    return _read_cpuinfo("model name") or platform.machine()


def _usable_cores() -> int:
    """Count the physical cores within the container's limits.

    llama.cpp's threads busy-wait, so using more threads than cores is far slower.
    """
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := cpu_quota():
        limits.append(max(1, int(quota)))
    return min(limits)


def cpu_quota() -> float | None:
    """Return the container's CPU limit in cores, or None if it has no limit."""
    with suppress(OSError, ValueError):
        quota, period = (CGROUP / "cpu.max").read_text().split()
        return int(quota) / int(period)
    return None


def _nvidia_gpus() -> tuple[Gpu, ...]:
    # For a MIG slice, NVML reports the whole GPU's name. Mark the name, since a slice is much slower.
    mig_suffix = " MIG" if "MIG-" in os.environ.get("CUDA_VISIBLE_DEVICES", "") else ""
    with suppress(pynvml.NVMLError), visible_gpus() as handles:
        return tuple(
            Gpu(
                name=pynvml.nvmlDeviceGetName(handle) + mig_suffix,
                memory_bytes=None if mig_suffix else _gpu_memory_bytes(handle),
                compute_capability=pynvml.nvmlDeviceGetCudaComputeCapability(handle),
            )
            for handle in handles.values()
        )
    return ()


@functools.cache
def gpu_ids() -> tuple[str, ...]:
    """Return the UUIDs of `this_machine().gpus`. They are not part of `Machine`, which is published."""
    with suppress(pynvml.NVMLError), visible_gpus() as handles:
        return tuple(handles)
    return ()


@contextmanager
def visible_gpus() -> Iterator[dict[str, object]]:
    """Yield NVML handles by UUID, filtered by CUDA_VISIBLE_DEVICES, which NVML itself ignores."""
    pynvml.nvmlInit()
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        all_gpus = {pynvml.nvmlDeviceGetUUID(handle): handle for handle in handles}
        names = os.environ.get("CUDA_VISIBLE_DEVICES")
        yield all_gpus if names is None else dict(_select_gpus(all_gpus, [name.strip() for name in names.split(",")]))
    finally:
        pynvml.nvmlShutdown()


def _select_gpus(all_gpus: dict[str, object], names: list[str]) -> Iterator[tuple[str, object]]:
    for name in filter(None, names):
        if name.startswith("MIG-"):
            yield from ((name, handle) for handle in list(all_gpus.values())[:1])
        for index, (uuid, handle) in enumerate(all_gpus.items()):
            if name == str(index) or uuid.startswith(name):
                yield uuid, handle


def _gpu_memory_bytes(handle: object) -> int | None:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError:
        return None


@dataclass
class PeakMemory:
    peak_bytes: int | None = None


@contextmanager
def track_gpu_memory(units: Sequence[int]) -> Iterator[PeakMemory]:
    """Sample the GPUs' peak memory use during the block.

    The figure covers whole GPUs, since NVML's process IDs do not match those in a container.
    """
    peak, finished = PeakMemory(), threading.Event()

    def sample(handles: list[object]) -> None:
        with suppress(pynvml.NVMLError):
            while True:
                is_last = finished.is_set()
                used = sum(int(pynvml.nvmlDeviceGetMemoryInfo(handle).used) for handle in handles)
                peak.peak_bytes = max(peak.peak_bytes or 0, used)
                if is_last:
                    return
                finished.wait(_SAMPLE_SECONDS)

    with ExitStack() as stack:
        with suppress(pynvml.NVMLError):
            if units:
                all_gpus = list(stack.enter_context(visible_gpus()).values())
                sampler = threading.Thread(target=sample, args=([all_gpus[unit] for unit in units],), daemon=True)
                sampler.start()
                stack.callback(sampler.join)
                stack.callback(finished.set)
        yield peak


def free_gpu_bytes(unit: int) -> int:
    """Return a GPU's free memory right now; other programs may be using some."""
    total = this_machine().gpus[unit].memory_bytes
    if total is None:
        return free_memory_bytes()
    with suppress(pynvml.NVMLError), visible_gpus() as handles:
        return int(pynvml.nvmlDeviceGetMemoryInfo(list(handles.values())[unit]).free)
    return total


class TypicalMachine(Frozen):
    """One GPU as NVML reports it, with its share of a usual host."""

    name: str
    memory_mib: int | None = None
    capability: tuple[int, int] | None = None
    host_gib: int
    cores: int
    arch: str = "x86_64"


class Target(Frozen):
    """A kind of machine. configs/targets.yaml explains the fields."""

    gpu: str | None = None
    memory_gib: float | None = None
    unified_memory: bool = False
    bandwidth_gb_s: float | None = None
    native_fp4: bool = False
    vllm_hardware: str | None = None
    prompt_lengths: tuple[int, ...] = (128, 2048, 8192)
    streams: tuple[int, ...] = (4, 16, 64)
    typical: TypicalMachine | None = None


@functools.cache
def known_targets() -> dict[str, Target]:
    table = yaml.safe_load(read_text(CONFIGS / "targets.yaml"))
    return {name: Target.model_validate(fields) for name, fields in table.items()}


def target_of(machine: Machine) -> str:
    """Return the machine's target name. A GPU that configs/targets.yaml does not list is named after its model."""
    if not machine.gpus:
        return APPLE_SILICON if machine.platform == "darwin-arm64" else CPU
    return "+".join(sorted({_target_of_gpu(gpu.name) for gpu in machine.gpus}))


def _target_of_gpu(name: str) -> str:
    model = re.sub(r"^(NVIDIA |GeForce )+", "", name)
    known = (key for key, target in known_targets().items() if target.gpu and re.fullmatch(target.gpu, model))
    label = re.sub(r"\W+", "-", name.lower()).removeprefix("nvidia-").strip("-")
    return label if "MIG" in model else next(known, label)


class SetupCheck(NamedTuple):
    """One line of `quantship doctor`."""

    name: str
    status: Literal["ok", "warning", "problem"]
    detail: str
