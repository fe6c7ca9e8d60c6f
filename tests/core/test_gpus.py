import pytest

from quantship.core.locks import gpu_environment
from quantship.core.machine import free_gpu_bytes, known_targets, target_of, this_machine, track_gpu_memory
from quantship.memory.machines import machine_for
from tests.support.gpus import GIB, gpu, simulate_gpus, simulate_machine


@pytest.mark.parametrize(
    ("names", "target"),
    [
        (["NVIDIA A100-SXM4-80GB"], "a100"),
        (["NVIDIA H100 80GB HBM3"] * 2, "h100"),
        (["NVIDIA H200"], "h200"),
        (["NVIDIA B200"], "b200"),
        (["NVIDIA GB200"], "gb200"),
        (["NVIDIA GB10"], "dgx-spark"),
        (["NVIDIA GeForce RTX 5090"], "rtx-5090"),
        (["NVIDIA GH200 480GB"], "gh200-480gb"),
        (["NVIDIA RTX A1000"], "rtx-a1000"),
        (["NVIDIA GeForce RTX 3090 Ti"], "geforce-rtx-3090-ti"),
        (["NVIDIA GeForce RTX 4090 Laptop GPU"], "geforce-rtx-4090-laptop-gpu"),
        (["NVIDIA GeForce RTX 4090", "NVIDIA GeForce RTX 3090"], "rtx-3090+rtx-4090"),
    ],
)
def test_a_gpu_with_a_similar_name_does_not_match_a_known_target(names, target):
    with simulate_gpus(*(gpu(name, 24) for name in names)) as machine:
        assert target_of(machine) == target


@pytest.mark.parametrize(
    ("visible", "target"), [("", "cpu"), ("1", "a100"), ("GPU-0", "h100"), ("MIG-abc", "h100-pcie-mig")]
)
def test_only_the_visible_gpus_count(visible, target):
    with simulate_gpus(gpu("NVIDIA H100 PCIe", 80), gpu("NVIDIA A100 80GB PCIe", 80), visible=visible) as machine:
        assert target_of(machine.model_copy(update={"platform": "linux-x86_64"})) == target


def test_a_mac_is_apple_silicon_and_every_gpu_target_has_its_specs():
    assert target_of(this_machine().model_copy(update={"platform": "darwin-arm64", "gpus": ()})) == "apple-silicon"
    cards = {name: target for name, target in known_targets().items() if target.gpu}
    assert all(target.memory_gib and target.bandwidth_gb_s for target in cards.values())
    assert {name for name, target in cards.items() if target.native_fp4} == {"b200", "gb200", "dgx-spark", "rtx-5090"}


def test_peak_memory_covers_the_locked_gpus_in_visible_order():
    cards = [gpu("NVIDIA H200", 140, used) for used in (1, 2, 4)]
    with simulate_gpus(*cards, visible="2,0"):
        with track_gpu_memory([0, 1]) as watched:
            cards[0].used = 3 * GIB
        assert (watched.peak_bytes, free_gpu_bytes(0)) == (7 * GIB, 136 * GIB)
        assert gpu_environment((0,)) == {"CUDA_VISIBLE_DEVICES": "GPU-2"}


def test_unified_memory_has_no_peak():
    with simulate_gpus(gpu("NVIDIA GB10", None)) as machine:
        with track_gpu_memory([0]) as watched:
            assert 0 < free_gpu_bytes(0) <= machine.memory_bytes
        assert watched.peak_bytes is None


@pytest.mark.parametrize("name", [name for name, target in known_targets().items() if target.gpu])
def test_the_machine_that_a_gpu_name_stands_for_is_detected_as_that_target(name):
    with simulate_machine(name) as machine:
        assert machine == machine_for(name)
    target = known_targets()[name]
    assert target_of(machine) == name
    assert (machine.gpus[0].has_native_fp4, machine.has_unified_memory) == (target.native_fp4, target.unified_memory)
    assert (machine.gpus[0].memory_bytes or machine.memory_bytes) / GIB == pytest.approx(target.memory_gib, abs=0.5)


def test_unified_memory_is_counted_once():
    assert machine_for("dgx-spark").combined_memory_bytes == 119 * GIB
    assert machine_for("2x24GiB").combined_memory_bytes == (2 * 24 + 2 * 64) * GIB
