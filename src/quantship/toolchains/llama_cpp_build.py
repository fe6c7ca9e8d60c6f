"""The one compile of llama.cpp that serves the tools, the server and the bindings."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from quantship.errors import InputError
from quantship.process import COUNTER, Job
from quantship.target.machine import Machine, cpu_features, this_machine
from quantship.toolchains.folder import ToolchainFolder
from quantship.toolchains.llama_cpp_source import SourceTree

Backend = Literal["cpu", "cuda", "metal"]

TOOLS = ("llama-bench", "llama-gguf-split", "llama-imatrix", "llama-perplexity", "llama-quantize", "llama-server")
# The examples stay configured, though none is built: older forks keep their tools among them.
_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",  # the bindings load libllama
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    # These download files, or need headers that a bare machine lacks.
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_CURL=OFF",
)
# An image is built where there is no driver to link against.
_PORTABLE = ("-DGGML_NATIVE=OFF", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined")
_BYTES_PER_COMPILER = 2 << 30


def find_compiler() -> str | None:
    names = os.environ.get("CXX", "").split()[:1] or ["c++", "g++", "clang++"]
    return next(filter(None, map(shutil.which, names)), None)


def require_compiler() -> None:
    if not find_compiler():
        raise InputError(
            "llama.cpp has to be compiled, and there is no C++ compiler.",
            "Install one (Debian: apt install build-essential; macOS: xcode-select --install), or set CXX.",
        )


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    names = [os.environ.get("CUDACXX"), "nvcc", *(f"{home}/bin/nvcc" for home in homes if home)]
    return next(filter(None, (shutil.which(name) for name in names if name)), None)


def choose_backend(machine: Machine, cmake_args: Sequence[str] = ()) -> Backend:
    """CUDA takes both a GPU and the toolkit: a build for an absent driver would not start."""
    turned_off = {arg.upper().removesuffix("=OFF") for arg in cmake_args if arg.upper().endswith("=OFF")}
    if machine.platform == "darwin-arm64" and "-DGGML_METAL" not in turned_off:
        return "metal"
    return "cuda" if machine.gpus and find_nvcc() and "-DGGML_CUDA" not in turned_off else "cpu"


def is_portable() -> bool:
    """For an image, which runs on other processors and GPUs than the one that builds it."""
    return os.environ.get("QUANTSHIP_PORTABLE") == "1" and sys.platform == "linux"


def cmake_options(backend: Backend, cmake_args: Sequence[str]) -> list[str]:
    options = [
        *_OPTIONS,
        f"-DGGML_CUDA={'ON' if backend == 'cuda' else 'OFF'}",
        f"-DGGML_METAL={'ON' if backend == 'metal' else 'OFF'}",
    ]
    if backend == "cuda":
        options.append(f"-DCMAKE_CUDA_COMPILER={find_nvcc()}")
    return [*options, *(_PORTABLE if is_portable() else ()), *cmake_args]


def build_folder(tree: SourceTree, backend: Backend, cmake_args: Sequence[str]) -> ToolchainFolder:
    # The code is tuned to this processor and these GPUs, and the cache may be shared with other machines.
    gpus = sorted({gpu.name for gpu in this_machine().gpus}) if backend == "cuda" else []
    options = cmake_options(backend, cmake_args)
    hardware = {"cpu": this_machine().platform} if is_portable() else {"cpu": cpu_features(), "gpus": gpus}
    inputs = {"sources": tree.engine_digest, "options": options, "tools": TOOLS, **hardware}
    return ToolchainFolder(f"llama-cpp-{backend}", inputs)


def compile_tools(tree: SourceTree, backend: Backend, cmake_args: Sequence[str], python_bin: Path) -> Path:
    """Returns the folder of the programs and libraries. `python_bin` holds cmake and ninja."""

    def build(job: Job) -> None:
        require_compiler()
        machine = this_machine()
        cmake = python_bin / "cmake"
        ninja = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={python_bin / 'ninja'}"]
        options = cmake_options(backend, cmake_args)
        job.run("cmake", [cmake, "--fresh", "-S", tree.folder, "-B", ".", *ninja, *options])
        jobs = max(1, min(machine.cores, machine.memory_bytes // _BYTES_PER_COMPILER))
        job.run("The compiler", [cmake, "--build", ".", "--parallel", jobs, "--target", *TOOLS], meter=COUNTER)

    # Ninja redoes whatever it has not logged as finished.
    folder = build_folder(tree, backend, cmake_args).ensure(f"compile llama.cpp for {backend}", build, resumable=True)
    return folder / "bin"
