"""A child's side of the shared memory.

It must not be compiled. mypyc frees an attribute's old value before it stores the new one, and freeing a mapping gives
up the GIL, so another thread would read the freed one.
"""

import mmap
import os

from service.processes.shared_memory import Region


class SharedReader:
    """For any of its threads. It cannot write."""

    _access = mmap.ACCESS_READ

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._fd = fd
        self._whole = self._map()

    def view(self, region: Region) -> memoryview:
        (offset, size), whole = region, self._whole
        if offset + size > len(whole):
            whole = self._whole = self._map()
        return whole[offset : offset + size]

    def _map(self) -> memoryview:
        return memoryview(mmap.mmap(self._fd, 0, access=self._access))


class SharedWriter(SharedReader):
    """A mapping of its own, for the regions that the parent has given the child to fill."""

    _access = mmap.ACCESS_WRITE
