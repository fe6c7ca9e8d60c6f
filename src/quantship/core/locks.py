"""File locks on the host's CPU cores and GPUs, shared by all runs that use the same toolchains folder.

Two models on one core slow each other badly and ruin every timing. Locks are re-entrant: a thread that holds cores or
GPUs reuses them for whatever else it starts. To avoid deadlock, lock GPUs first, then cores, then a step.
Waiters are served in order of arrival, across processes, so that small jobs cannot starve a large one.
"""

import os
import platform
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from filelock import FileLock, Timeout

from quantship.core import progress
from quantship.core.driver import require_working_driver
from quantship.core.errors import InputError
from quantship.core.files import locks_folder, sha256_json
from quantship.core.machine import CPU, gpu_ids, target_of, this_machine
from quantship.core.parallel import check_interruption, share_of
from quantship.core.tickets import Ticket, posting_ticket, read_tickets

Units = tuple[int, ...]
_POLL_SECONDS, _SILENT_SECONDS = 0.1, 1
_SUSPENDED_SECONDS = 10  # a waiter that has not polled for this long (after Ctrl-Z, say) is skipped in the queue
_MEMORY_FACTOR = 1.25  # GPU memory per byte of weights, to allow for the KV cache and buffers
_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass
class _Lease:
    units: Units = ()
    users: int = 0
    locks: ExitStack = field(default_factory=ExitStack)


class _Leases(threading.local):
    def __init__(self) -> None:
        self.cores, self.gpus = _Lease(), _Lease()


_leases = _Leases()


def held_cores() -> int:
    """Count the cores that this thread has locked."""
    return len(_leases.cores.units)


def held_gpus() -> Units:
    """Return the GPUs that this thread has locked, as indexes into `this_machine().gpus`."""
    return _leases.gpus.units


def core_share() -> int:
    """Count the cores that this job may use: all of them, or its share if several jobs run in parallel."""
    return share_of(this_machine().cores)


def lock_cores(count: int | None = None) -> AbstractContextManager[None]:
    """Lock `count` cores; by default, this job's share."""
    total = this_machine().cores
    ids = sorted(os.sched_getaffinity(0))[:total] if hasattr(os, "sched_getaffinity") else range(total)
    count = count or core_share()
    return _hold_lease(_leases.cores, "CPU", [str(id) for id in ids], [(unit,) for unit in range(total)], count)


def lock_one_core() -> AbstractContextManager[None]:
    return lock_cores(1)


def lock_gpus(choices: Sequence[Units] = ()) -> AbstractContextManager[None]:
    """Lock the first free group of GPUs among `choices`; by default, all GPUs."""
    count = len(this_machine().gpus)
    return _hold_lease(_leases.gpus, "GPU", _gpu_names(), choices or [tuple(range(count))], 1)


@contextmanager
def _reserve_gpus(choices: Sequence[Units]) -> Iterator[Units]:
    """Reserve GPUs so that no other service job takes them. The job's steps must still call `lock_gpus`."""
    with ExitStack() as locks:
        yield _acquire_devices(locks, "GPUs", _gpu_names(), choices or [tuple(range(len(this_machine().gpus)))], 1)


def lock_all_devices(uses_gpu: bool) -> AbstractContextManager[None]:
    """Lock all GPUs, or this job's share of the cores for work on the CPU."""
    return lock_gpus() if uses_gpu else lock_cores()


def gpu_environment(units: Units) -> dict[str, str]:
    """Return the environment variables that make only these GPUs visible to a tool, in this order."""
    return {_VISIBLE: ",".join(_gpu_names()[unit] for unit in units)}


def _gpu_names() -> Sequence[str]:
    return gpu_ids() or [str(index) for index in range(len(this_machine().gpus))]


@contextmanager
def _hold_lease(lease: _Lease, noun: str, names: Sequence[str], groups: Sequence[Units], count: int) -> Iterator[None]:
    if not lease.users:
        lease.units = _acquire_devices(lease.locks, noun, names, groups, count)
    lease.users += 1
    try:
        yield
    finally:
        lease.users -= 1
        if not lease.users:
            lease.units = ()
            lease.locks.close()


def _acquire_devices(locks: ExitStack, noun: str, names: Sequence[str], groups: Sequence[Units], count: int) -> Units:
    """Wait until `count` of the device groups are free, lock them together, and return their cores or GPUs.

    Each core or GPU goes to the earliest waiter that could use it.
    """
    folder = locks_folder()
    # Lock names include the host name, since hosts may share a toolchains folder. A QUANTSHIP_LOCKS folder belongs to
    # one host, so there the name is left out: that host's containers have different host names but share devices.
    host = "host" if os.environ.get("QUANTSHIP_LOCKS") else sha256_json(platform.node())[:12]
    queue, holders = f"{host}-{noun}-waits", f"{host}-{noun}-holds"
    usable = {names[unit] for group in groups for unit in group}
    # A thread that holds cores skips the GPU queue to avoid deadlock: an earlier waiter may be blocked by a job that
    # needs those cores.
    skips_queue = noun != "CPU" and held_cores() > 0

    def take(stack: ExitStack, group: Units) -> bool:
        with ExitStack() as attempt:
            try:
                for unit in group:
                    path = folder / f"{host}-{noun}-{names[unit].replace('/', '-')}.lock"
                    attempt.enter_context(FileLock(path, blocking=False, thread_local=False))
            except Timeout:
                return False
            stack.push(attempt.pop_all())
        return True

    with posting_ticket(folder, queue, usable) as own, ExitStack() as waiting:
        began, activity = time.monotonic(), None
        while True:
            waiters = {} if skips_queue else read_tickets(folder, queue, _SUSPENDED_SECONDS)
            ahead = [ticket for path, ticket in waiters.items() if path < own]
            promised = {name for ticket in ahead for name in ticket.units}
            with ExitStack() as attempt:
                taken: list[Units] = []
                for group in groups:
                    if promised.isdisjoint(names[unit] for unit in group) and take(attempt, group):
                        taken.append(group)
                    if len(taken) == count:
                        units = tuple(unit for group in taken for unit in group)
                        attempt.enter_context(posting_ticket(folder, holders, (names[unit] for unit in units)))
                        locks.push(attempt.pop_all())
                        return units
            if time.monotonic() - began > _SILENT_SECONDS:
                reason = _describe_wait(usable, read_tickets(folder, holders).values(), ahead)
                title = f"wait for {'CPU cores' if noun == 'CPU' else 'GPUs'}"
                activity = activity or waiting.enter_context(progress.activity(title, reason, "wait"))
                activity.reason = reason
            check_interruption()
            time.sleep(_POLL_SECONDS)
            with suppress(OSError):
                os.utime(own, (time.time(), time.time()))


def _describe_wait(usable: set[str], holders: Iterable[Ticket], ahead: Iterable[Ticket]) -> str:
    parts = []
    for words, tickets in (("held by", holders), ("queued behind", ahead)):
        if owners := dict.fromkeys(ticket.owner for ticket in tickets if ticket.units & usable):
            parts.append(f"{words} {' and '.join(owners)}")
    return "; ".join(parts)


@contextmanager
def run_as_target(target: str) -> Iterator[None]:
    """Check that this machine is `target`. For the CPU target, hide all GPUs during the block."""
    with _set_visible_gpus({_VISIBLE: ""} if target == CPU else {}):
        if (actual := target_of(this_machine())) != target:
            require_working_driver(this_machine())
            raise InputError(
                f"This worker serves the target {target}, but the machine's hardware is {actual}.",
                f"Start the worker in the pool for {actual}. If the machine has several kinds of GPU, "
                f"select one kind with {_VISIBLE}.",
            )
        yield


@contextmanager
def claim_gpus(weight_bytes: int, *, wants_all: bool = False) -> Iterator[None]:
    """Reserve one GPU that fits the weights, or else all GPUs, and hide the others during the block."""
    if not (machine := this_machine()).gpus:
        yield
        return
    sizes = [gpu.memory_bytes or machine.memory_bytes for gpu in machine.gpus]
    single = [(unit,) for unit, size in enumerate(sizes) if _MEMORY_FACTOR * weight_bytes <= size and not wants_all]
    with _reserve_gpus(single) as units, _set_visible_gpus(gpu_environment(units)):
        yield


@contextmanager
def _set_visible_gpus(variables: Mapping[str, str]) -> Iterator[None]:
    before = os.environ.get(_VISIBLE)
    os.environ.update(variables)
    _clear_machine_cache()
    try:
        yield
    finally:
        os.environ.pop(_VISIBLE, None)
        if before is not None:
            os.environ[_VISIBLE] = before
        _clear_machine_cache()


def _clear_machine_cache() -> None:
    this_machine.cache_clear()
    gpu_ids.cache_clear()
