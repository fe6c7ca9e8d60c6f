import sys

import pynvml
import pytest

from quantship.core import triton_setup
from quantship.core.errors import InputError
from quantship.core.machine import this_machine
from quantship.pipeline.plan import make_plan
from tests.support.drivers import set_own_compilers, simulate_driver, write_nvcc
from tests.support.fake_release import run_cli
from tests.support.files import checkpoint_files, write_files
from tests.support.gpus import simulate_machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's driver is for Linux")


@pytest.fixture(autouse=True)
def _h100(hub, monkeypatch, tmp_path):
    hub.push("org/m", checkpoint_files(dtype="bfloat16"))
    for name in ("HOME", "TOOLCHAINS"):
        monkeypatch.setenv(f"QUANTSHIP_{name}", str(tmp_path / name))
    set_own_compilers(monkeypatch)
    simulate_driver(monkeypatch, "580.95.05", 13000)
    with simulate_machine("h100"):
        yield


@pytest.mark.parametrize("command", ["plan", "release"])
def test_an_old_driver_ends_the_command_before_any_download(monkeypatch, tmp_path, command):
    simulate_driver(monkeypatch, "550.54.15", 12040)
    result = run_cli(command, "org/m", "--quant", "Q4_K_M", "--quant", "FP8")
    assert result.status == 2
    for user in ("the nvcc in NVIDIA's wheels", "ModelOpt", "vLLM"):
        assert f"too old for CUDA 13.0, which {user} uses" in " ".join(result.stderr.split())
    assert not list(tmp_path.rglob("*.safetensors")) + list(tmp_path.glob("TOOLCHAINS/*"))


def test_a_gguf_release_needs_only_an_nvcc_that_suits_the_driver(monkeypatch, tmp_path):
    simulate_driver(monkeypatch, "550.54.15", 12040)
    set_own_compilers(monkeypatch, write_nvcc(tmp_path / "nvcc", "12.4", 90))
    monkeypatch.setattr(triton_setup, "python_headers", lambda: str(tmp_path))
    assert make_plan("org/m", quants=["Q4_K_M"]).engines.target == "h100"


def test_missing_headers_are_named_once(monkeypatch, tmp_path):
    monkeypatch.setattr(triton_setup, "python_headers", lambda: str(tmp_path))
    with pytest.raises(InputError, match=r"^\S+ cannot include Python\.h"):
        make_plan("org/m", quants=["FP8"])


def test_an_image_of_vllm_brings_its_own_cuda(monkeypatch, tmp_path):
    simulate_driver(monkeypatch, "550.54.15", 12040)
    recipe = b"vllm: {image: vllm-cu124}\nmodelopt: {packages: [torch==2.13.0+cu126]}"
    plan = make_plan("org/m", str(write_files(tmp_path, {"recipe.yaml": recipe}) / "recipe.yaml"), ["FP8"])
    assert "vllm" in plan.engines.used


def test_a_driver_that_nvml_cannot_reach_is_not_taken_for_a_cpu_machine():
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    with simulate_machine("h100"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(pynvml, "nvmlInit", fail)
        this_machine.cache_clear()
        with pytest.raises(InputError, match="NVML cannot talk"):
            make_plan("org/m", quants=["Q4_K_M"])
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert make_plan("org/m", quants=["Q4_K_M"]).engines.target == "cpu"
