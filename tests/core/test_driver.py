import json
import subprocess
import sys
import venv
from pathlib import Path

import pynvml
import pytest
from typer.testing import CliRunner

from quantship.cli.main import app
from quantship.core import driver, triton_setup
from quantship.core.errors import InputError
from quantship.core.locks import run_as_target
from quantship.core.machine import this_machine
from quantship.core.toolchain import Lock
from quantship.core.torch_packages import needs_cuda
from tests.support.drivers import set_own_compilers, simulate_driver, write_libcuda
from tests.support.files import write_files
from tests.support.gpus import gpu, simulate_gpus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's driver is for Linux")
H100, V100 = gpu("NVIDIA H100 80GB HBM3", 80), gpu("Tesla V100-SXM2-32GB", 32, capability=(7, 0))


@pytest.fixture(autouse=True)
def _bare_machine(monkeypatch, tmp_path):
    set_own_compilers(monkeypatch)
    monkeypatch.setenv("QUANTSHIP_TOOLCHAINS", str(tmp_path / "toolchains"))
    monkeypatch.setattr(driver, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(driver, "TOOLKITS", tmp_path)


def doctor(name):
    result = CliRunner().invoke(app, ["doctor", "--json"])
    checks = json.loads(result.stdout)["checks"]
    assert result.exit_code == (2 if any(check["status"] == "problem" for check in checks) else 0)
    return next(((check["status"], check["detail"]) for check in checks if check["name"] == name), (None, ""))


def test_the_minimums_cover_every_lock_that_has_cuda():
    locks = driver.list_cuda_locks()
    assert {lock.name for lock in locks} == {"cuda", "llama-cpp", "modelopt", "vllm"}
    assert {driver.locked_cuda(lock)[0] for lock in locks} <= driver.MINIMUMS.keys()


@pytest.mark.real
def test_the_oldest_gpu_is_that_of_the_locked_nvcc(vllm):
    (nvcc,) = vllm.python.parents[1].glob("lib/*/site-packages/nvidia/*/bin/nvcc")
    codes = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    oldest = divmod(min(int(code.removeprefix("sm_")) for code in codes), 10)
    assert oldest == driver.MINIMUMS[driver.locked_cuda(Lock("vllm"))[0]].capability


@pytest.mark.parametrize(
    ("card", "version", "cuda", "status", "words"),
    [
        (H100, "580.95.05", 13000, "ok", "580.95.05 (CUDA 13.0)"),
        (H100, "570.86.15", 12080, "problem", "Update the driver to 580 or later"),
        (H100, "535.183.01", 0, "problem", "driver 535.183.01 is too old"),
        (V100, "580.95.05", 13000, "problem", "(compute capability 7.0) is too old for CUDA 13.0"),
    ],
)
def test_doctor_compares_the_driver_and_the_gpu_with_the_locks(monkeypatch, card, version, cuda, status, words):
    simulate_driver(monkeypatch, version, cuda)
    with simulate_gpus(card):
        found, detail = doctor("driver")
    assert (found, words in detail) == (status, True)


def test_the_need_follows_the_locks(monkeypatch, tmp_path):
    write_files(tmp_path, {"toolchains/old.lock": b"#\ncuda-toolkit==12.8.1 ; sys_platform == 'linux'\n"})
    for module in ("driver", "toolchain"):
        monkeypatch.setattr(f"quantship.core.{module}.CONFIGS", tmp_path)
    simulate_driver(monkeypatch, "535.183.01", 12020)
    with simulate_gpus(V100) as machine:
        assert [check.status for check in driver.check_driver(machine)] == ["ok"]


def test_forward_compatibility_libraries_count_once_the_loader_finds_them(monkeypatch, tmp_path):
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 12020)
    compat = write_libcuda(tmp_path / "cuda-13.0" / "compat", 13000)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(write_libcuda(tmp_path / "driver", 12020)))
    with simulate_gpus(H100):
        status, detail = doctor("driver")
        assert (status, f"put {compat} first in LD_LIBRARY_PATH" in detail) == ("problem", True)
        monkeypatch.setenv("LD_LIBRARY_PATH", f"{compat}:{tmp_path / 'driver'}")
        assert doctor("driver") == ("ok", "NVIDIA driver (CUDA 13.0)")


@pytest.mark.parametrize(("code", "words"), [(804, "compat folder"), (802, "fabricmanager"), (999, "Reboot")])
def test_a_driver_in_which_cuda_does_not_start_is_a_problem(monkeypatch, tmp_path, code, words):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(write_libcuda(tmp_path / "driver", 13000, code)))
    with simulate_gpus(H100):
        status, detail = doctor("driver")
    assert (status, words in detail) == ("problem", True)


@pytest.mark.parametrize(
    ("code", "has_card", "visible", "status"),
    [
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, False, None, "problem"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, True, "", None),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, True, None, "problem"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, False, None, "warning"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, True, None, "warning"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, False, None, None),
    ],
)
def test_a_driver_that_nvml_cannot_reach_is_told_from_no_gpu(tmp_path, code, has_card, visible, status):
    def fail():
        raise pynvml.NVMLError(code)

    if has_card:
        write_files(tmp_path / "pci", {"0/vendor": b"0x10de\n", "0/class": b"0x030200\n"})
    with simulate_gpus(visible=visible), pytest.MonkeyPatch.context() as patch:
        patch.setattr(pynvml, "nvmlInit", fail)
        assert doctor("driver")[0] == status
        words = "NVML cannot talk" if status == "problem" else "hardware is cpu"
        with pytest.raises(InputError, match=words), run_as_target("h100"):
            pass


def test_torch_stays_on_the_cpu_beside_a_gpu_that_its_cuda_has_dropped():
    with simulate_gpus(V100):
        assert not needs_cuda()


def test_missing_headers_are_a_problem_only_with_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(triton_setup, "python_headers", lambda: str(tmp_path))
    with simulate_gpus():
        assert doctor("Triton")[0] == "warning"
        triton_setup.require_triton(this_machine())
    with simulate_gpus(H100):
        status, detail = doctor("Triton")
        assert (status, f"apt install python3.{sys.version_info.minor}-dev" in detail) == ("problem", True)
        monkeypatch.setenv("CPATH", str(write_files(tmp_path / "elsewhere", {"Python.h": b""})))
        assert doctor("Triton")[0] == "ok"
        monkeypatch.setenv("CC", "ccache gcc")
        assert doctor("Triton")[0] == "problem"


def test_the_headers_are_those_of_a_toolchains_python(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    command = [tmp_path / "venv/bin/python", "-c", "import sysconfig; print(sysconfig.get_path('include'))"]
    theirs = subprocess.check_output(command, text=True).strip()
    assert Path(theirs).resolve() == Path(triton_setup.python_headers()).resolve()
