"""A fake NVML, which simulates GPUs on a machine without any."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from quantship.core import machine as detection
from quantship.core.machine import gpu_ids, this_machine
from quantship.memory.machines import machine_for

GIB = 2**30
MACHINES = ("h100", "8xh100", "b200", "rtx-4090", "dgx-spark")


def gpu(name, gib, used_gib=0, capability=(9, 0)):
    """A `gib` of None is unified memory."""
    return SimpleNamespace(name=name, gib=gib, used=int(used_gib * GIB), capability=capability)


def _memory(card):
    if card.gib is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return SimpleNamespace(total=int(card.gib * GIB), used=card.used, free=int(card.gib * GIB) - card.used)


@contextmanager
def simulate_gpus(*cards, visible=None):
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": cards.__getitem__,
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetUUID": lambda card: f"GPU-{[each is card for each in cards].index(True)}",
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlDeviceGetMemoryInfo": _memory,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(pynvml, name, answer)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            patch.setenv("CUDA_VISIBLE_DEVICES", visible)
        _clear_caches()
        try:
            yield this_machine()
        finally:
            _clear_caches()


@contextmanager
def simulate_machine(spec, *, used_gib=0, host_used_gib=0, visible=None, **changes):
    """Simulate the GPUs and the host that `plan --gpus SPEC` assumes. `changes` replace `memory_bytes` or `cores`."""
    wanted = machine_for(spec).model_copy(update=changes)
    cards = [
        gpu(each.name, each.memory_bytes and each.memory_bytes / GIB, used_gib, each.compute_capability)
        for each in wanted.gpus
    ]
    free_bytes = wanted.memory_bytes - int(host_used_gib * GIB)
    memory = psutil.virtual_memory()._replace(total=wanted.memory_bytes, available=free_bytes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(psutil, "virtual_memory", lambda: memory)
        patch.setattr(os, "sched_getaffinity", lambda _: set(range(wanted.cores)), raising=False)
        patch.setattr(detection, "_read_cgroup_limits", lambda: ())
        patch.setattr(detection, "_usable_cores", lambda: wanted.cores)
        patch.setattr(detection, "_cpu_name", lambda: wanted.cpu)
        patch.setattr(detection, "platform", SimpleNamespace(machine=lambda: wanted.platform.partition("-")[2]))
        with simulate_gpus(*cards, visible=visible) as machine:
            yield machine


def _clear_caches():
    this_machine.cache_clear()
    gpu_ids.cache_clear()
