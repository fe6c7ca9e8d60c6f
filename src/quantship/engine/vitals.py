"""Signs of life in a server's processes."""

import time
from contextlib import suppress

import psutil

_PROGRESS_BYTES = 1 << 24
_SAMPLE_SECONDS = 0.5
_COMPUTING_SHARE = 0.05


class LoadProgress:
    """A server that loads reads its files, or fills its memory."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._most_bytes = 0
        self._moved_at = time.monotonic()

    def still_s(self) -> float:
        total = 0
        for process in _tree(self._pid):
            with suppress(psutil.Error):
                total += process.memory_info().rss
                if hasattr(process, "io_counters"):  # not on macOS
                    counters = process.io_counters()
                    # A mapped file counts in the first, and a network file system only in the second.
                    total += counters.read_bytes + getattr(counters, "read_chars", 0)
        # In large steps, which our own questions about its health do not add up to.
        if total > self._most_bytes + _PROGRESS_BYTES:
            self._most_bytes, self._moved_at = total, time.monotonic()
        return time.monotonic() - self._moved_at


def is_computing(pid: int) -> bool:
    """Or waiting for the disk, as with weights that do not fit in memory."""
    before = _cpu_seconds(pid)
    time.sleep(_SAMPLE_SECONDS)
    for process in _tree(pid):
        with suppress(psutil.Error):
            if process.status() == psutil.STATUS_DISK_SLEEP:
                return True
    return abs(_cpu_seconds(pid) - before) > _COMPUTING_SHARE * _SAMPLE_SECONDS


def _cpu_seconds(pid: int) -> float:
    total = 0.0
    for process in _tree(pid):
        with suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system
    return total


def _tree(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []
