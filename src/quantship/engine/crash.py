"""Tells an engine that died by itself from one that was killed or had no memory, and finds its last words."""

import re
import signal

from quantship.engine.server import EngineCrashError
from quantship.errors import ToolError

# Not SIGILL, which means that the program was built for another processor.
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGTRAP)
_OUT_OF_MEMORY = re.compile(
    r"(failed|unable) to allocate|out of memory|OutOfMemoryError|(cannot|can't) allocate|bad_alloc", re.IGNORECASE
)
# The most telling first.
_LAST_WORDS = (
    re.compile(r"what\(\): +(.*)"),
    re.compile(r"(CUDA error: .*)"),
    re.compile(r"(Fatal Python error: .*|Segfault encountered|Worker proc .*exit code: -(?:6|11)\))"),
    re.compile(r"([\w.-]+\.(?:c|cpp|cu|cuh|h|m):\d+: .*)"),
    re.compile(r"\b((?!EngineDead)[A-Z]\w*(?:Error|Exception): .*)"),
)
_WORKER_KILLED = re.compile(r"exit ?code:? -9\b")
_FOLDERS = re.compile(r"(?<![\w:/.])(?:/[^/\s'\"]+)+/(?=[^/\s])")


class EngineDiedError(ToolError, EngineCrashError):
    """The gate makes a finding of it. To every other caller a tool has failed."""


def is_crash(status: int) -> bool:
    """A shell or a container's runtime reports a signal as 128 plus its number."""
    return -status in _CRASHES or status - 128 in _CRASHES


def was_killed(status: int | None, log: str) -> bool:
    return status in (-signal.SIGKILL, 128 + signal.SIGKILL) or bool(_WORKER_KILLED.search(log))


def is_out_of_memory(log: str) -> bool:
    # A failure to pin memory is a warning that llama.cpp carries on from.
    return any(_OUT_OF_MEMORY.search(line) and "pinned memory" not in line for line in log.splitlines())


def telling_line(log: str) -> str:
    """Empty where it said nothing, as after most segmentation faults."""
    return next((match[1].strip() for pattern in _LAST_WORDS if (match := pattern.search(log))), "")


def without_folders(text: str) -> str:
    return _FOLDERS.sub("", text)
