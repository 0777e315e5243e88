"""Reuse of large buffers. A fresh one takes a page fault for every 4 kB, several times the cost of filling it."""

import ctypes
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from engines.core.tensors import Array

# Under this size the allocator hands back warm memory by itself. benchmarks/processing.py measures both sides.
POOLED_FROM_BYTES = 512 << 10
MAX_IDLE_BYTES = 32 << 20
MAX_HEAP_BUFFER_BYTES = 32 << 20  # the most that glibc allows; a 4K frame has 24 MB

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8


class BufferPool:
    """Scratch arrays for any thread, in size classes of powers of two."""

    def __init__(self, max_idle_bytes: int = MAX_IDLE_BYTES) -> None:
        self.idle_bytes = 0
        self._max_idle_bytes = max_idle_bytes
        self._idle: defaultdict[int, list[Array]] = defaultdict(list)
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> Iterator[Array]:
        """An array with arbitrary contents, which must not outlive the block."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not POOLED_FROM_BYTES <= size <= self._max_idle_bytes:
            yield np.empty(shape, dtype)
            return
        size_class = 1 << (size - 1).bit_length()
        with self._lock:
            if self._idle[size_class]:
                memory = self._idle[size_class].pop()
                self.idle_bytes -= size_class
            else:
                memory = np.empty(size_class, np.uint8)
        yield np.ndarray(shape, dtype, memory)
        with self._lock:
            if self.idle_bytes + size_class <= self._max_idle_bytes:
                self._idle[size_class].append(memory)
                self.idle_bytes += size_class


scratch = BufferPool().borrow


def keep_large_buffers() -> bool:
    """Makes glibc reuse freed images, which OpenCV cannot decode into a pooled buffer. False where it cannot.

    It holds for the whole process: call it once, before starting threads.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    settings = {
        M_MMAP_THRESHOLD: MAX_HEAP_BUFFER_BYTES,
        M_TRIM_THRESHOLD: MAX_HEAP_BUFFER_BYTES + (8 << 20),
        M_ARENA_MAX: 1,  # or every thread would keep as much
    }
    return mallopt is not None and all(mallopt(option, value) for option, value in settings.items())


def release_freed_memory() -> None:
    """Gives the system what `keep_large_buffers` has kept, after freeing something that will not be needed again."""
    if (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        malloc_trim(0)
