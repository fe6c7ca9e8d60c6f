"""Checks that NVIDIA's driver works, and that the CUDA in the toolchains' locks can use it and the GPUs."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pynvml

from quantship.core.errors import InputError
from quantship.core.files import CONFIGS
from quantship.core.machine import Gpu, Machine, SetupCheck, visible_gpus
from quantship.core.process import tool_environment
from quantship.core.toolchain import Lock

Version = tuple[int, int]
USE_THE_CPU = "To run on the CPU instead, hide the GPUs with CUDA_VISIBLE_DEVICES=''."
PCI_DEVICES = Path("/sys/bus/pci/devices")
TOOLKITS = Path("/usr/local")
_TOOLKIT = "cuda-toolkit"
_TIMEOUT_SECONDS = 120
# Runs in a child process, which loads the same libcuda as the tools do, and leaves this one free of CUDA's state.
_ASK_LIBCUDA = """
import ctypes
cuda, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuDriverGetVersion(ctypes.byref(version))
print(version.value, cuda.cuInit(0))
"""
_RELOAD = "Reboot, or reinstall the driver, until `nvidia-smi` works. A container needs `--gpus all`."
_REMOVE_COMPAT = "Remove CUDA's compat folder from LD_LIBRARY_PATH and ld.so.conf, and update the driver itself."
# By CUresult, in cuda.h.
_INIT_ERRORS = {
    34: ("libcuda.so.1 is the toolkit's stub", "Remove the stubs folder from LD_LIBRARY_PATH."),
    100: ("it finds no device", "Check CUDA_VISIBLE_DEVICES. A GPU in MIG mode needs an instance."),
    802: ("the system is not ready", "Start nvidia-fabricmanager, in the same version as the driver."),
    803: ("libcuda.so.1 does not match the kernel module", f"Reboot if the driver was updated. {_REMOVE_COMPAT}"),
    804: ("this GPU does not support the forward-compatibility libraries", _REMOVE_COMPAT),
}


class Minimum(NamedTuple):
    driver: int
    capability: Version


MINIMUMS = {12: Minimum(525, (5, 0)), 13: Minimum(580, (7, 5))}
"""The oldest driver and GPU that each major version of CUDA supports. The locks decide which one applies."""


@dataclass(frozen=True)
class Driver:
    version: str | None
    cuda: Version | None
    """The newest CUDA that it runs. Forward-compatibility libraries count if the loader finds them."""
    init_status: int | None
    """The result of cuInit. None if libcuda.so.1 could not be loaded."""

    def is_older_than(self, cuda_major: int) -> bool:
        if self.cuda:
            return self.cuda[0] < cuda_major
        return self.version is not None and int(self.version.partition(".")[0]) < MINIMUMS[cuda_major].driver

    def describe(self) -> str:
        name = f"NVIDIA driver {self.version}" if self.version else "NVIDIA driver"
        return f"{name} (CUDA {format_version(self.cuda)})" if self.cuda else name


def format_version(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def locked_cuda(lock: Lock) -> Version:
    major, minor, *_ = lock.version_of(_TOOLKIT).split(".")
    return int(major), int(minor)


def list_cuda_locks() -> list[Lock]:
    paths = sorted((CONFIGS / "toolchains").glob("*.lock"))
    return [Lock(path.stem) for path in paths if f"\n{_TOOLKIT}==" in path.read_text()]


def read_driver() -> Driver:
    number, init_status = _ask_libcuda(os.environ.get("LD_LIBRARY_PATH"), os.environ.get("CUDA_VISIBLE_DEVICES"))
    version = None
    with suppress(pynvml.NVMLError), visible_gpus():
        with suppress(pynvml.NVMLError):
            version = pynvml.nvmlSystemGetDriverVersion()
        number = number or pynvml.nvmlSystemGetCudaDriverVersion()
    return Driver(version, (number // 1000, number % 1000 // 10) if number else None, init_status)


@functools.cache
def _ask_libcuda(*_cache_key: str | None) -> tuple[int, int | None]:
    command = [sys.executable, "-I", "-S", "-c", _ASK_LIBCUDA]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        answer = subprocess.run(
            command, capture_output=True, env=tool_environment(), timeout=_TIMEOUT_SECONDS, check=True
        )
        number, status = map(int, answer.stdout.split())
        return number, status
    return 0, None


def find_driver_fault(machine: Machine) -> InputError | None:
    """Return why no CUDA program can run, on a machine that has a GPU which the user has not hidden."""
    if machine.gpus:
        if not (status := read_driver().init_status):
            return None
        reason, next_step = _INIT_ERRORS.get(status, ("the driver is not working", _RELOAD))
        return InputError(f"CUDA does not start: {reason} (cuInit error {status}).", f"{next_step} {USE_THE_CPU}")
    error = _find_nvml_error()
    if not error or error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        return None
    # Cloud images have NVIDIA's libraries on instances without a GPU too.
    if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not _has_nvidia_card():
        return None
    return InputError(f"NVML cannot talk to the NVIDIA driver: {error}.", f"{_RELOAD} {USE_THE_CPU}")


def require_working_driver(machine: Machine) -> None:
    if fault := find_driver_fault(machine):
        raise fault


def _find_nvml_error() -> pynvml.NVMLError | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        with visible_gpus() as handles:
            for handle in handles.values():
                pynvml.nvmlDeviceGetName(handle)
                pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    except pynvml.NVMLError as error:
        return error
    return None


def _has_nvidia_card() -> bool:
    with suppress(OSError):
        for device in PCI_DEVICES.iterdir():
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03":
                return True
    return False


def list_dropped_gpus(machine: Machine, lock: Lock) -> list[Gpu]:
    oldest = MINIMUMS[locked_cuda(lock)[0]].capability
    return [gpu for gpu in machine.gpus if gpu.compute_capability and gpu.compute_capability < oldest]


def find_cuda_mismatch(machine: Machine, lock: Lock, user: str) -> InputError | None:
    """Return why the lock's CUDA cannot run on this machine's GPUs. `user` names the tool that needs it."""
    if not machine.gpus:
        return None
    cuda = locked_cuda(lock)
    minimum, needs = MINIMUMS[cuda[0]], f"CUDA {format_version(cuda)}, which {user} uses"
    for gpu in list_dropped_gpus(machine, lock):
        assert gpu.compute_capability
        return InputError(
            f"The {gpu.name} (compute capability {format_version(gpu.compute_capability)}) is too old for {needs}.",
            f"Select GPUs of capability {format_version(minimum.capability)} or later with CUDA_VISIBLE_DEVICES.",
        )
    # Any driver of a major version runs the programs of all its minor versions.
    driver = read_driver()
    if not driver.is_older_than(cuda[0]):
        return None
    if compat := max(TOOLKITS.glob(f"cuda-{cuda[0]}*/compat/libcuda.so.1"), default=None):
        forward = f"put {compat.parent} first in LD_LIBRARY_PATH"
    else:
        forward = f"install cuda-compat-{cuda[0]}-{cuda[1]} and put its folder first in LD_LIBRARY_PATH"
    return InputError(
        f"The {driver.describe()} is too old for {needs}.",
        f"Update the driver to {minimum.driver} or later. On a data center GPU, you can instead {forward}.",
    )


def require_cuda(machine: Machine, lock: Lock, user: str, alternative: str) -> None:
    if error := find_cuda_mismatch(machine, lock, user):
        raise InputError(error.cause, f"{error.next_step} {alternative}")


def check_driver(machine: Machine) -> Iterator[SetupCheck]:
    """Yield the driver's line in `quantship doctor`, unless the machine has no sign of an NVIDIA GPU."""
    newest = max(list_cuda_locks(), key=locked_cuda)
    if error := find_driver_fault(machine) or find_cuda_mismatch(machine, newest, "quantship"):
        yield SetupCheck("driver", "problem", f"{error.cause} {error.next_step}")
    elif machine.gpus:
        driver = read_driver()
        if driver.init_status is None:
            hint = "A container needs `compute` in NVIDIA_DRIVER_CAPABILITIES."
            yield SetupCheck("driver", "warning", f"{driver.describe()}, but libcuda.so.1 cannot be loaded. {hint}")
        else:
            yield SetupCheck("driver", "ok", driver.describe())
    elif nvml_error := _find_nvml_error():
        # Only a warning, since a container that was given no GPU still sees the host's cards.
        has_library = nvml_error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        if has_library or _has_nvidia_card():
            yield SetupCheck("driver", "warning", f"{nvml_error}, so no NVIDIA GPU is used. {_RELOAD}")
