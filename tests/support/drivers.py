"""Simulated NVIDIA drivers and CUDA compilers, for use inside `simulate_gpus`."""

import subprocess

import pynvml

from quantship.core import driver
from quantship.formats.gguf import toolchain_cuda


def simulate_driver(monkeypatch, version, cuda):
    """Give NVML's answers on a machine where libcuda gives the same. `cuda` is as NVML has it, such as 12040."""
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: version)
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: cuda)
    monkeypatch.setattr(driver, "_ask_libcuda", lambda *_: (cuda, 0))


def write_libcuda(folder, cuda, init_status=0):
    folder.mkdir(parents=True)
    code = f"int cuDriverGetVersion(int *v) {{ *v = {cuda}; return 0; }} int cuInit(int f) {{ return {init_status}; }}"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=code, text=True, check=True)
    return folder


def write_nvcc(path, release, newest_architecture, error=""):
    codes = " ".join(f"sm_{each}" for each in (70, 75, 80, 86, 89, 90, 100, 120, 121) if each <= newest_architecture)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"""#!/bin/sh
case "$*" in
  --version) echo "Cuda compilation tools, release {release}, V{release}.0";;
  --list-gpu-code) echo {codes};;
  *-ccbin=g++-12*) ;;
  *) echo '{error}' >&2; exit {int(bool(error))};;
esac
"""
    )
    path.chmod(0o755)
    return str(path)


def set_own_compilers(monkeypatch, *paths):
    monkeypatch.setattr(toolchain_cuda, "list_own_compilers", lambda: list(paths))
