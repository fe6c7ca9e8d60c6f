"""Gives vLLM a CUDA compiler on a machine without the toolkit.

vLLM selects FlashInfer's attention on Blackwell, and for an FP8 cache on most GPUs, whether or not it can compile it.
Its own packages include nvcc, but not in the layout that FlashInfer links against.
"""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from quantship.core.process import Job
from quantship.core.toolchain import ToolchainFolder
from quantship.formats.gguf.toolchain_cuda import declare_rsqrt_as_libc_does

_GLIBC_WITH_RSQRT = (2, 42)
_USUAL_HOME = Path("/usr/local/cuda")


def has_cuda_toolkit(env: Mapping[str, str]) -> bool:
    """Look for nvcc as FlashInfer does. A CUDA_HOME that the user has set is never replaced."""
    is_named = bool(env.get("CUDA_HOME") or env.get("CUDA_PATH"))
    return is_named or bool(shutil.which("nvcc", path=env.get("PATH")) or shutil.which(_USUAL_HOME / "bin" / "nvcc"))


def find_driver_library() -> Path | None:
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    paths = [Path(folder, "libcuda.so.1").absolute() for folder in folders]
    with suppress(OSError):
        command = [shutil.which("ldconfig") or "/sbin/ldconfig", "-p"]
        listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        paths += map(Path, re.findall(r"libcuda\.so\.1 \([^)]*64[^)]*\) => (\S+)", listing))
    return next((path for path in paths if path.is_file()), None)


def ensure_cuda_home(python: Path, driver: Path) -> Path | None:
    """Link the CUDA packages of this Python's environment into one toolkit. Return None if it has no nvcc."""
    compilers = sorted(python.parents[1].glob("lib/python*/site-packages/nvidia/cu*/bin/nvcc"))
    if not compilers:
        return None
    packages = compilers[-1].parents[1]
    needs_mending = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1]))) >= _GLIBC_WITH_RSQRT

    def link(job: Job) -> None:
        for name in ("bin", "include", "nvvm"):
            if needs_mending:  # nvcc reads the headers beside its real path, so both are copied
                shutil.copytree(packages / name, job.folder / name)
            else:
                (job.folder / name).symlink_to(packages / name)
        if needs_mending:
            declare_rsqrt_as_libc_does(job.folder)
        libraries = job.folder / "lib64"
        libraries.mkdir()
        # The packages have libcudart.so.13, and the linker looks for libcudart.so.
        files = sorted((packages / "lib").glob("lib*"))
        targets = {re.sub(r"\.so\..*", ".so", path.name): path for path in files} | {path.name: path for path in files}
        for name, target in (targets | {"libcuda.so": driver}).items():
            (libraries / name).symlink_to(target)

    folder = ToolchainFolder("vllm-cuda", {"packages": str(packages), "driver": str(driver), "mended": needs_mending})
    return folder.ensure("link vLLM's CUDA compiler", link)
