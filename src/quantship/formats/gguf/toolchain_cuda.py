"""Chooses the CUDA compiler for llama.cpp: the machine's own if it works, or else the one in NVIDIA's wheels."""

import functools
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quantship.core.driver import Driver, Version, find_cuda_mismatch, format_version, locked_cuda, read_driver
from quantship.core.errors import InputError
from quantship.core.machine import Machine
from quantship.core.process import Job, tool_environment
from quantship.core.toolchain import Lock, ToolchainFolder, create_venv, is_portable, pip

LOCK = Lock("cuda")
DEFAULT_HOME = "/usr/local/cuda"
ASK_FOR_CPU = "For a CPU build of llama.cpp, put -DGGML_CUDA=OFF in the recipe's llama_cpp.cmake_args."
_STUB_ERROR = 34  # CUDA_ERROR_STUB_LIBRARY
# From CUDA 12.8 on, ggml passes -compress-mode, whose output needs a driver of CUDA 12.4 or later.
_COMPRESSING_NVCC, _DECOMPRESSING_DRIVER = (12, 8), (12, 4)
# Includes what a mismatch with the host compiler or libc breaks, and the parts of the toolkit that ggml needs.
_PROBE = """
#include <cmath>
#include <functional>
#include <cublas_v2.h>
#include <nvml.h>
__global__ void kernel() {}
int main() { kernel<<<1, 1>>>(); }
"""


@dataclass(frozen=True)
class CudaCompiler:
    nvcc: str
    architectures: tuple[int, ...]
    """Such as 90 for an H100. If empty, ggml chooses."""
    is_from_wheels: bool = False
    passed_over: tuple[str, ...] = ()
    """Why each nvcc on the machine is not used."""

    @property
    def inputs(self) -> dict[str, str]:
        """A toolkit can be upgraded in place, and its old libraries removed. The wheels' path has their lock's hash."""
        return {} if self.is_from_wheels else {"nvcc": _ask(self.nvcc, "--version")}

    @property
    def cmake_options(self) -> list[str]:
        options = [f"-DCMAKE_CUDA_COMPILER={self.nvcc}"]
        if self.is_from_wheels:
            # With the run path, the tools and the bindings find cuBLAS and the runtime without LD_LIBRARY_PATH.
            options += [f"-DCUDAToolkit_ROOT={wheels_root()}", f"-DCMAKE_BUILD_RPATH={wheels_root() / 'lib'}"]
        if self.architectures:
            options.append(f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(f'{each}-real' for each in self.architectures)}")
        return options


def choose_cuda_compiler(machine: Machine, cmake: Mapping[str, str]) -> CudaCompiler:
    """Choose an nvcc without installing any. `cmake` holds the recipe's CMake variables.

    Raise InputError if neither the machine's nor the wheels' can work.
    """
    needed = () if "CMAKE_CUDA_ARCHITECTURES" in cmake else _list_architectures(machine)
    architectures = () if is_portable() else needed
    if named := cmake.get("CMAKE_CUDA_COMPILER"):
        return CudaCompiler(named, architectures)
    driver, faults = read_driver(), list[str]()
    error = find_cuda_mismatch(machine, LOCK, "the nvcc in NVIDIA's wheels")
    for nvcc in list_own_compilers():
        # Only machine code runs on a driver of an earlier minor version. The wheels are the safer choice, if they work.
        is_last_resort = bool(error and architectures) and _has_compatible_driver(nvcc, driver)
        if not (fault := _find_fault(nvcc, needed, cmake, None if is_last_resort else driver)):
            return CudaCompiler(nvcc, architectures, passed_over=tuple(faults))
        faults.append(f"{nvcc} {fault}.")
    if error:
        own = "Or install a CUDA toolkit that suits the driver and the GPU, and set CUDA_HOME."
        raise _cannot_compile([*faults, error.cause], f"{error.next_step} {own}")
    nvcc = str(wheels_root() / "bin" / "nvcc")
    if wheels_folder().is_finished and (fault := _find_fault(nvcc, needed, cmake, None)):
        raise _cannot_compile(
            [*faults, f"The nvcc in NVIDIA's wheels {fault}."],
            "Set CUDAHOSTCXX to a g++ that it supports, or install a newer CUDA toolkit and set CUDA_HOME.",
        )
    return CudaCompiler(nvcc, architectures, is_from_wheels=True, passed_over=tuple(faults))


def ensure_cuda_compiler(machine: Machine, cmake: Mapping[str, str]) -> CudaCompiler:
    if choose_cuda_compiler(machine, cmake).is_from_wheels:
        wheels_folder().ensure("install NVIDIA's CUDA compiler", _install_wheels)
    return choose_cuda_compiler(machine, cmake)  # which now tests the wheels too


def _cannot_compile(causes: list[str], next_step: str) -> InputError:
    return InputError(" ".join(["Cannot compile llama.cpp for the GPU.", *causes]), f"{next_step} {ASK_FOR_CPU}")


def _list_architectures(machine: Machine) -> tuple[int, ...]:
    capabilities = filter(None, (gpu.compute_capability for gpu in machine.gpus))
    return tuple(sorted({10 * major + minor for major, minor in capabilities}))


def list_own_compilers() -> list[str]:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), DEFAULT_HOME]
    names = [os.environ.get("CUDACXX"), "nvcc", *(f"{home}/bin/nvcc" for home in homes if home)]
    found = filter(None, (shutil.which(name) for name in names if name))
    by_target: dict[str, str] = {}
    for path in found:
        by_target.setdefault(os.path.realpath(path), os.path.abspath(path))  # noqa: PTH100
    return list(by_target.values())


def _read_version(nvcc: str) -> Version | None:
    release = re.search(r"release (\d+)\.(\d+)", _ask(nvcc, "--version"))
    return (int(release[1]), int(release[2])) if release else None


def _has_compatible_driver(nvcc: str, driver: Driver) -> bool:
    """Whether the driver runs this nvcc's machine code, by CUDA's minor version compatibility."""
    version = _read_version(nvcc)
    if not (version and driver.cuda and version[0] == driver.cuda[0]):
        return False
    return version < _COMPRESSING_NVCC or driver.cuda >= _DECOMPRESSING_DRIVER


def _find_fault(nvcc: str, architectures: tuple[int, ...], cmake: Mapping[str, str], driver: Driver | None) -> str:
    """Return why this nvcc is of no use, as the rest of a sentence, or an empty string."""
    if not (version := _read_version(nvcc)):
        return "does not run"
    if driver and driver.cuda and version > driver.cuda:
        return f"is CUDA {format_version(version)}, which is newer than the {driver.describe()}"
    known = _ask(nvcc, "--list-gpu-code").split()
    if missing := [f"sm_{each}" for each in architectures if f"sm_{each}" not in known]:
        return f"is CUDA {format_version(version)}, which cannot compile for {', '.join(missing)}"
    host = cmake.get("CMAKE_CUDA_HOST_COMPILER") or os.environ.get("CUDAHOSTCXX")
    flags = cmake.get("CMAKE_CUDA_FLAGS", os.environ.get("CUDAFLAGS", "")).split()
    flags += [f"-ccbin={host}"] if host else []
    flags += [f"-arch=sm_{each}" for each in architectures[:1]]
    error = _compile_probe(nvcc, *flags)
    return f"fails on a test program: {error}" if error else ""


@functools.cache
def _ask(nvcc: str, flag: str) -> str:
    return _run([nvcc, flag])[1]


@functools.cache
def _compile_probe(nvcc: str, *flags: str) -> str:
    """Return the compiler's first error, or an empty string."""
    with tempfile.TemporaryDirectory(prefix="quantship-nvcc-") as folder:
        Path(folder, "probe.cu").write_text(_PROBE)
        status, output = _run([nvcc, "-std=c++17", *flags, "probe.cu", "-lcublas", "-lcuda"], folder)
    if not status:
        return ""
    lines = output.strip().splitlines() or [f"exit status {status}"]
    line = next((line for line in lines if re.search(r"error|fatal|cannot find", line)), lines[0])
    return line.split("#error --")[-1].split(" The nvcc flag")[0].strip().rstrip(".!")[:300]


def _run(command: list[str], folder: str | None = None) -> tuple[int, str]:
    env = tool_environment({"LC_ALL": "C"})
    try:
        result = subprocess.run(command, capture_output=True, errors="replace", cwd=folder, env=env, check=False)
    except OSError as error:
        return 1, str(error)
    return result.returncode, result.stderr + result.stdout


def wheels_folder() -> ToolchainFolder:
    return ToolchainFolder("cuda", {"lock": LOCK.digest, "platform": platform.machine()})


def wheels_root() -> Path:
    return wheels_folder().path / "nvidia" / f"cu{locked_cuda(LOCK)[0]}"


def _install_wheels(job: Job) -> None:
    """Install the wheels, and add the parts of a CUDA toolkit that they lack and CMake looks for."""
    create_venv(job)
    pip(job, ["install", "--no-compile", "--target", job.folder, "--constraint", LOCK.path, *LOCK.requirements])
    root = wheels_root()
    (root / "lib64").symlink_to("lib")
    for library in list(root.glob("lib/lib*.so.*")):
        link = library.with_name(f"{library.name.partition('.so.')[0]}.so")
        if not link.exists():
            link.symlink_to(library.name)
    _write_driver_stub(job, root)
    if re.search(r"\brsqrt\b", _preprocess(job, "math.h")):
        declare_rsqrt_as_libc_does(root)


def _write_driver_stub(job: Job, root: Path) -> None:
    """Build a libcuda.so to link to. CMake keeps a `stubs` folder out of the run path, so the driver's is loaded."""
    names = sorted(set(re.findall(r"\bCUresult\s+(cu\w+)\s*\(", _preprocess(job, root / "include" / "cuda.h"))))
    (job.folder / "driver.c").write_text("".join(f"int {name}(void) {{ return {_STUB_ERROR}; }}\n" for name in names))
    stub = root / "lib" / "stubs" / "libcuda.so"
    stub.parent.mkdir()
    job.run("cc", ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "driver.c", "-o", stub])


def _preprocess(job: Job, header: Path | str) -> str:
    job.run("cc", ["cc", "-E", "-P", "-D_GNU_SOURCE", "-include", header, "-x", "c", os.devnull, "-o", "header.i"])
    return (job.folder / "header.i").read_text(errors="replace")


def declare_rsqrt_as_libc_does(root: Path) -> None:
    """Newer versions of glibc declare rsqrt too, as noexcept, and nvcc refuses two declarations that differ."""
    header = root / "include" / "crt" / "math_functions.h"
    header.write_bytes(re.sub(rb"(?m)^(extern .* rsqrtf?\(\w+ x\));", rb"\1 __THROW;", header.read_bytes()))
