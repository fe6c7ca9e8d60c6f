"""Installs torch and transformers once, for the toolchains that need both, and without CUDA if there is no GPU."""

import os
import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

from quantship.core import progress
from quantship.core.driver import list_dropped_gpus
from quantship.core.errors import ToolError
from quantship.core.machine import this_machine
from quantship.core.process import Job, tool_environment
from quantship.core.toolchain import (
    Lock,
    ToolchainFolder,
    create_venv,
    interpreter,
    is_portable,
    pip,
    python_in,
    site_packages,
)

_PACKAGES = ("torch", "transformers")
_LOCK = Lock("llama-cpp")  # ModelOpt's lock has the same versions
_CUDA_REQUIREMENT = re.compile(r"^Requires-Dist: (nvidia-|cuda-|triton\b).*\n", re.MULTILINE)
# Does not match the driver's libcuda, which must get no stub: a program that finds it expects a GPU.
_CUDA_LIBRARY = re.compile(r"\(NEEDED\).*\[(lib(?!cuda\.)(?:cu|nv|nccl)[^]]+)\]")
_CUDA_SYMBOL = re.compile(r" GLOBAL +\w+ +(?:\[\w+\] +)?UND ((?:__cuda|cu|nv|nccl)\w+)(?:@+(\S+))?")
# 35 is cudaErrorInsufficientDriver, the real runtime's answer on a machine without a GPU.
_STUB_RESULT, _STUB_TEXT = "35", '(long) "CUDA is not installed"'


def needs_cuda() -> bool:
    """Return whether torch needs CUDA: on a GPU machine, or in a container image, which may later run on one.

    With a GPU that its CUDA has dropped, torch would choose the GPU and then fail at the first kernel.
    """
    machine = this_machine()
    return (bool(machine.gpus) and not list_dropped_gpus(machine, _LOCK)) or is_portable()


def torch_folder(*, with_cuda: bool) -> ToolchainFolder:
    return ToolchainFolder("torch", {"lock": _LOCK.digest, "python": interpreter(), "cuda": with_cuda})


def ensure_torch(*, with_cuda: bool) -> Path:
    return torch_folder(with_cuda=with_cuda).ensure("install torch", lambda job: _install_torch(job, with_cuda))


def create_torch_environment(job: Job, lock: Lock, requirements: list[str], *, with_cuda: bool) -> None:
    """Create a venv with the shared torch and transformers in it, and install `requirements`.

    The shared packages are hard-linked. They stay intact, because pip replaces files instead of writing to them.
    """
    shared = site_packages(ensure_torch(with_cuda=with_cuda))
    create_venv(job)
    shutil.copytree(shared, site_packages(job.folder), symlinks=True, copy_function=_link_or_copy, dirs_exist_ok=True)
    _install_locked(job, lock, *requirements)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def _install_locked(job: Job, lock: Lock, *arguments: str) -> None:
    # Skip compiling: the tools import few of these modules, and Python compiles those on first use. A container image
    # may be read-only, so there everything is compiled up front.
    bytecode = "--compile" if is_portable() else "--no-compile"
    pip(job, ["install", bytecode, "--constraint", lock.path, *arguments])


def _install_torch(job: Job, with_cuda: bool) -> None:
    create_venv(job)
    if not with_cuda:
        _install_locked(job, _LOCK, "--no-deps", "torch")
        _remove_cuda_requirements(job)
    _install_locked(job, _LOCK, *_PACKAGES)
    job.activity.detail = "bytecode"
    job.run("Python", [python_in(job.folder), "-c", "from transformers import AutoTokenizer, LlamaForCausalLM"])


def _remove_cuda_requirements(job: Job) -> None:
    """Replace torch's CUDA dependencies with stubs. This stands in for the CPU build, which most indexes lack."""
    (metadata,) = site_packages(job.folder).glob("torch-*.dist-info/METADATA")
    text, count = _CUDA_REQUIREMENT.subn("", metadata.read_text(encoding="utf-8"))
    libraries = site_packages(job.folder) / "torch" / "lib"
    if not count or not (libraries / "libtorch_cuda.so").exists():
        return
    own = set(libraries.iterdir())
    try:
        _write_cuda_stubs(job, libraries)
        load = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
        job.run("Python", [python_in(job.folder), "-c", load, libraries / "libtorch_python.so"])
    except (ToolError, OSError, subprocess.CalledProcessError):
        for stub in set(libraries.iterdir()) - own:
            stub.unlink()
        progress.note(f"torch does not load without its CUDA libraries, so they are installed too. See {job.log}")
        return
    metadata.write_text(text, encoding="utf-8")


def _write_cuda_stubs(job: Job, libraries: Path) -> None:
    """Build a stub library that reports "no GPU", and link it under the name of each CUDA library that torch needs."""
    command = ["readelf", "--wide", "--dynamic", "--dyn-syms", *map(str, libraries.glob("*.so"))]
    listing = subprocess.check_output(command, text=True, env=tool_environment({"LC_ALL": "C"}))
    by_version: defaultdict[str, list[str]] = defaultdict(list)
    functions = []
    for name, version in dict(_CUDA_SYMBOL.findall(listing)).items():
        by_version[version].append(name)
        result = _STUB_TEXT if name.endswith(("String", "ErrorName")) else _STUB_RESULT
        functions.append(f"long {name}(void) {{ return {result}; }}\n")
    source, versions = job.folder / "cuda_stubs.c", job.folder / "cuda_stubs.map"
    source.write_text("".join(functions))
    versions.write_text("".join(f"{key} {{ {'; '.join(names)}; }};\n" for key, names in by_version.items() if key))
    stubs = libraries / "libcuda_stubs.so"
    job.run("cc", ["cc", "-shared", "-fPIC", source.name, f"-Wl,--version-script={versions.name}", "-o", stubs])
    for library in set(_CUDA_LIBRARY.findall(listing)):
        if not (libraries / library).exists():
            (libraries / library).symlink_to(stubs.name)
