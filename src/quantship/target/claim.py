"""Gives a worker's job its GPUs for as long as it runs: one where that holds the model, and else all."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from quantship.errors import InputError
from quantship.target.catalog import CPU, target_of
from quantship.target.lock import gpu_environment, gpus_for_a_job
from quantship.target.machine import gpu_ids, this_machine

_ROOM = 1.25  # times the weights, for the cache and the buffers
_VISIBLE = "CUDA_VISIBLE_DEVICES"


@contextmanager
def being(target: str) -> Iterator[None]:
    """A job for the CPU sees no GPU."""
    with _seeing({_VISIBLE: ""} if target == CPU else {}):
        if (found := target_of(this_machine())) != target:
            raise InputError(
                f"The worker for {target} runs on a machine that is {found}.",
                f"Start it in the pool of its own target. Of mixed GPUs, show it one kind with {_VISIBLE}.",
            )
        yield


@contextmanager
def claiming(weight_bytes: int, *, wants_all: bool = False) -> Iterator[None]:
    """Within it, the machine has the claimed GPUs only."""
    if not (machine := this_machine()).gpus:
        yield
        return
    sizes = [gpu.memory_bytes or machine.memory_bytes for gpu in machine.gpus]
    single = [(unit,) for unit, size in enumerate(sizes) if _ROOM * weight_bytes <= size and not wants_all]
    with gpus_for_a_job(single) as units, _seeing(gpu_environment(units)):
        yield


@contextmanager
def _seeing(variables: Mapping[str, str]) -> Iterator[None]:
    before = os.environ.get(_VISIBLE)
    os.environ.update(variables)
    _look_again()
    try:
        yield
    finally:
        os.environ.pop(_VISIBLE, None)
        os.environ.update({} if before is None else {_VISIBLE: before})
        _look_again()


def _look_again() -> None:
    this_machine.cache_clear()
    gpu_ids.cache_clear()
