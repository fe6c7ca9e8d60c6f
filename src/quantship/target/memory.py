"""The main memory that this process may use. psutil tells the host's, whatever a container's limit is."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By the controller's name, which version 2 leaves empty: the limit, the use, and the prefix in memory.stat.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def total_memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def free_memory_bytes() -> int:
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _limits())])


def _limits() -> Iterator[tuple[int, int]]:
    """Each limit with its use, less the page cache: that is given back on demand, and a download fills it."""
    for folder, (limit, use, prefix) in _groups():
        # A group without a limit lacks the file, or says "max".
        with suppress(OSError, ValueError):
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            yield int((folder / limit).read_text()), int((folder / use).read_text()) - cache


def _groups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """This process's cgroup and those above it. In a container the topmost is its own."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in _FILES:
                group = Path(name.lstrip("/"))
                yield from ((_GROUPS / controller / part, _FILES[controller]) for part in (group, *group.parents))
