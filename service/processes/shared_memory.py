"""Buffers that a process fills and its children read in place.

They lie in one file from `memfd_create`. It has no name in any file system, so it needs no /dev/shm and ends with the
last process that has it open. Only pages that were written take memory.
"""

import ctypes
import mmap
import os
from collections import defaultdict
from contextlib import suppress
from typing import Final

from engines.core.errors import AbreastError

Region = tuple[int, int]  # an offset into the file, and a size

_MFD_CLOEXEC: Final = 1
_FIRST_FILE_BYTES: Final = 64 << 20
_LEAST_BUFFER_BYTES: Final = 64 << 10  # whole pages, also where Arm's have this size
_MOST_IDLE_BYTES: Final = 64 << 20


class SharedBuffer:
    """It holds an earlier user's bytes until they are overwritten, so share only what was written."""

    def __init__(self, offset: int, view: memoryview, capacity: int, resident: int) -> None:
        self.offset, self.view, self.capacity = offset, view, capacity
        self.resident = resident  # how much of it may have pages

    def region_of(self, part: memoryview) -> Region | None:
        """None unless `part` lies within this buffer."""
        if part is self.view:
            return self.offset, len(part)
        if part.readonly or not part or not self.view:
            return None
        start = _address(part) - _address(self.view)
        return (self.offset + start, len(part)) if 0 <= start <= len(self.view) - len(part) else None


def _create_file() -> int:
    """Through libc, since conda's Python has no `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"abreast-requests", _MFD_CLOEXEC)
    if fd < 0:
        raise AbreastError(
            f"Cannot make shared memory for the lanes: {os.strerror(ctypes.get_errno())}. "
            "Allow the system call memfd_create, as the default seccomp profiles do."
        )
    return fd


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


class SharedPool:
    """In size classes of powers of two. Buffers are reused, since a fresh page costs more than filling it."""

    def __init__(self, most_idle_bytes: int = _MOST_IDLE_BYTES) -> None:
        self.fd = _create_file()
        self._most_idle_bytes = most_idle_bytes
        self._idle_bytes = self._end = 0
        self._warm: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # offsets and resident bytes
        self._cold: defaultdict[int, list[int]] = defaultdict(list)
        self._grow(_FIRST_FILE_BYTES)

    def acquire(self, size: int) -> SharedBuffer:
        """Raises OSError where the file cannot grow."""
        capacity, resident = 1 << (size - 1).bit_length() if size > _LEAST_BUFFER_BYTES else _LEAST_BUFFER_BYTES, 0
        if warm := self._warm[capacity]:
            offset, resident = warm.pop()
            self._idle_bytes -= resident
        elif cold := self._cold[capacity]:
            offset = cold.pop()
        else:
            if self._end + capacity > len(self._whole):
                self._grow(2 * (self._end + capacity))
            offset, self._end = self._end, self._end + capacity
        return SharedBuffer(offset, self._whole[offset : offset + size], capacity, resident)

    def release(self, buffer: SharedBuffer) -> None:
        """Call it only once no process will read the buffer again."""
        capacity, resident = buffer.capacity, max(buffer.resident, len(buffer.view))
        self._warm[capacity].append((buffer.offset, resident))
        self._idle_bytes += resident
        while self._idle_bytes > self._most_idle_bytes:
            # Other sizes go first, or those of a past burst would keep the sizes now in use from staying warm.
            size_class = next((each for each, warm in self._warm.items() if warm and each != capacity), capacity)
            offset, resident = self._warm[size_class].pop(0)
            self._idle_bytes -= resident
            self._cold[size_class].append(offset)
            with suppress(OSError):  # some sandboxes cannot free a part of a file
                self._mapping.madvise(mmap.MADV_REMOVE, offset, size_class)

    def close(self) -> None:
        os.close(self.fd)

    def _grow(self, size: int) -> None:
        """An earlier mapping lives on while a buffer uses it."""
        os.ftruncate(self.fd, size)
        self._mapping = mmap.mmap(self.fd, size)
        self._whole = memoryview(self._mapping)
