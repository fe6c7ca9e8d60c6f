"""The CUDA toolkit that is linked together from vLLM's own packages."""

import os
import subprocess
from pathlib import Path

import pytest

from quantship.engines.vllm import compiler
from quantship.engines.vllm.toolchain import Vllm
from quantship.recipe.model import VllmOrigin
from tests.support.files import write_files

HEADER = "include/crt/math_functions.h"
COMPILE = "from flashinfer.jit.page import gen_page_module; spec = gen_page_module(); spec.build(verbose=False)"


@pytest.mark.parametrize(("glibc", "declared"), [("2.36", b");"), ("2.42", b") __THROW;")])
def test_vllm_gets_its_own_nvcc_unless_the_machine_has_a_toolkit(tmp_path, monkeypatch, glibc, declared):
    monkeypatch.setattr(compiler.platform, "libc_ver", lambda: ("glibc", glibc))
    packages = tmp_path / "venv" / "lib" / "python3.11" / "site-packages" / "nvidia" / "cu13"
    write_files(
        packages,
        {
            "bin/nvcc": b"",
            "nvvm/bin/cicc": b"",
            HEADER: b"extern double rsqrt(double x);",
            "lib/libcudart.so.13": b"runtime",
        },
    )
    write_files(tmp_path / "driver", {"libcuda.so.1": b"driver"})
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    for name, folder in {"PATH": "empty", "LD_LIBRARY_PATH": "driver", "QUANTSHIP_TOOLCHAINS": "tools"}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.setattr(compiler, "_USUAL_HOME", tmp_path / "empty")
    vllm = Vllm(VllmOrigin(), "0.35.0", "key", tmp_path / "venv" / "bin" / "python")
    with vllm.command([], env={}) as (_, env):
        home = Path(env["CUDA_HOME"])
    assert (home / "bin" / "nvcc").is_file()
    assert [(root / HEADER).read_bytes().partition(b" x")[2] for root in (home, packages)] == [declared, b");"]
    assert [(home / "lib64" / name).read_bytes() for name in ("libcudart.so", "libcuda.so")] == [b"runtime", b"driver"]
    with vllm.command([], env={"CUDA_HOME": "/opt/cuda"}) as (_, env):
        assert env["CUDA_HOME"] == "/opt/cuda"


@pytest.mark.real
@pytest.mark.long
def test_flashinfer_compiles_and_links_a_kernel_with_it(vllm, tmp_path, monkeypatch):
    driver = tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-x", "c", os.devnull, "-o", driver], check=True)
    monkeypatch.setenv("QUANTSHIP_TOOLCHAINS", str(tmp_path / "tools"))
    env = {
        "CUDA_HOME": str(compiler.ensure_cuda_home(vllm.python, driver)),
        "PATH": f"{vllm.python.parent}{os.pathsep}{os.environ['PATH']}",
        "FLASHINFER_CUDA_ARCH_LIST": "10.0a",
        "FLASHINFER_WORKSPACE_BASE": str(tmp_path),
        "MAX_JOBS": "1",
    }
    subprocess.run([vllm.python, "-c", COMPILE], env=os.environ | env, check=True)
    assert list(tmp_path.glob(".cache/flashinfer/**/page.so"))
