"""Makes glibc's malloc give each layer's memory back.

It seldom reuses a freed block for an aligned one of the same size, which is all that torch asks for. A loop over the
layers would then grow by a layer at each step, although it holds only one.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_SMALL_BYTES, _USUAL_BYTES = 1 << 16, 1 << 25  # the latter is where malloc's own threshold ends up


@contextmanager
def allocating_weights() -> Iterator[None]:
    """Release what has been freed, and map each tensor in the block separately, so that freeing it unmaps it."""
    if not _IS_GLIBC:
        yield
        return
    _LIBC.malloc_trim(0)
    _LIBC.mallopt(_ARENA_MAX, 1)  # otherwise each thread would keep its own freed activations
    _LIBC.mallopt(_TRIM_THRESHOLD, 2 * _USUAL_BYTES)
    _LIBC.mallopt(_MMAP_THRESHOLD, _SMALL_BYTES)
    try:
        yield
    finally:
        _LIBC.mallopt(_MMAP_THRESHOLD, _USUAL_BYTES)
