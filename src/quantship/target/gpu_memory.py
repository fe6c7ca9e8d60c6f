"""The memory of the GPUs that a job holds, through NVML. With unified memory it answers "not supported"."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import pynvml

from quantship.target.machine import this_machine, visible_gpus
from quantship.target.memory import free_memory_bytes

_SAMPLE_SECONDS = 0.05


@dataclass
class Watched:
    peak_bytes: int | None = None


@contextmanager
def watching_memory(units: Sequence[int]) -> Iterator[Watched]:
    """Of the whole GPUs, since NVML knows a container's processes by other numbers."""
    watched, finished = Watched(), threading.Event()

    def sample(handles: list[object]) -> None:
        with suppress(pynvml.NVMLError):
            while True:
                is_last = finished.is_set()
                used = sum(int(pynvml.nvmlDeviceGetMemoryInfo(handle).used) for handle in handles)
                watched.peak_bytes = max(watched.peak_bytes or 0, used)
                if is_last:
                    return
                finished.wait(_SAMPLE_SECONDS)

    with ExitStack() as stack:
        with suppress(pynvml.NVMLError):
            if units:
                every = list(stack.enter_context(visible_gpus()).values())
                sampler = threading.Thread(target=sample, args=([every[unit] for unit in units],), daemon=True)
                sampler.start()
                stack.callback(sampler.join)
                stack.callback(finished.set)
        yield watched


def free_gpu_bytes(unit: int) -> int:
    """A desktop, or somebody else's program, may have taken some."""
    total = this_machine().gpus[unit].memory_bytes
    if total is None:
        return free_memory_bytes()
    with suppress(pynvml.NVMLError), visible_gpus() as handles:
        return int(pynvml.nvmlDeviceGetMemoryInfo(list(handles.values())[unit]).free)
    return total
