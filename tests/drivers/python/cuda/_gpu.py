"""The stand-in GPU.

Work on a stream happens only when something waits for it, and only as far as that wait demands. So a result that is
read too early is not there, and an input that is overwritten too early is lost.

STANDIN_NO_GPU=1            there is no GPU
STANDIN_GPU_FAULT=error:N   the process's Nth run fails, and every call after it; hang:N never ends it
STANDIN_GPU_FAULT=capture   no CUDA graph can be recorded
"""

import atexit
import itertools
import os
import sys
import threading
import time
from collections import deque

import numpy as np

POISON = 0xCD


class Misuse(BaseException):
    """What a real GPU would answer with a crash or with wrong numbers. No handler in the product may hide it."""


class DriverError(Exception):
    """What the real driver would report. The argument is a CUresult's name."""


class _Thread(threading.local):
    contexts = 0


thread = _Thread()
resources = {}  # by handle or address
fault = None
copied_bytes = {"to_device": 0, "to_host": 0}
_handles = itertools.count(1 << 40, 1 << 32)  # far apart, and no address that the host could read
_runs = itertools.count(1)
_queries = itertools.count()


def is_present():
    return os.environ.get("STANDIN_NO_GPU", "0") in ("", "0")


def leaks():
    return sorted(type(resource).__name__ for resource in list(resources.values()))


def require_context():
    if not thread.contexts:
        raise Misuse("No CUDA context is current in this thread")
    if fault:
        raise DriverError(fault)


def count_run():
    global fault
    kind, _, number = os.environ.get("STANDIN_GPU_FAULT", "").partition(":")
    if str(next(_runs)) != number:
        return
    if kind == "hang":
        threading.Event().wait()
    fault = "CUDA_ERROR_ILLEGAL_ADDRESS"
    raise DriverError(fault)


class Resource:
    def __init__(self, handle=None):
        require_context()
        self.handle = handle or next(_handles)
        self.owner = threading.get_ident()
        resources[self.handle] = self

    @classmethod
    def find(cls, handle):
        resource = resources.get(int(handle))
        if not isinstance(resource, cls):
            raise Misuse(f"{int(handle):#x} is no live {cls.__name__}")
        return resource.use()

    def use(self):
        require_context()
        self.require_alive()
        if self.owner != threading.get_ident():
            raise Misuse(f"A {type(self).__name__} is used outside the thread that made it")
        return self

    def require_alive(self):
        if resources.get(self.handle) is not self:
            raise Misuse(f"A {type(self).__name__} is used after it was freed")

    def free(self):
        self.use().drop()

    def drop(self):
        if resources.get(self.handle) is self:
            del resources[self.handle]


class Memory(Resource):
    def __init__(self, size):
        if size < 1:
            raise DriverError("CUDA_ERROR_INVALID_VALUE")
        self.bytes = np.full(size, POISON, np.uint8)
        super().__init__(self.bytes.ctypes.data if isinstance(self, PinnedMemory) else None)

    @classmethod
    def span(cls, address, size):
        """A function that gives these bytes for as long as they are allocated."""
        for memory in list(resources.values()):
            if isinstance(memory, cls) and 0 <= address - memory.handle <= memory.bytes.size - size:
                return memory.use()._view(address - memory.handle, size)
        raise Misuse(f"{size} bytes at {address:#x} do not lie in one block of {cls.__name__}")

    def _view(self, offset, size):
        def view():
            self.require_alive()
            return self.bytes[offset : offset + size]

        return view


class DeviceMemory(Memory):
    pass


class PinnedMemory(Memory):
    pass


class Stream(Resource):
    def __init__(self):
        super().__init__()
        self.pending = deque()
        self.queued = self.completed = 0
        self.free_at = 0.0  # when the work done so far would have ended, had it started as soon as it could
        self.recording = None
        self.recording_is_spoilt = False

    def enqueue(self, work):
        """`work` may return how many seconds it should seem to take."""
        if self.recording is not None:
            self.recording.append(work)
        else:
            self.pending.append((work, time.monotonic()))
            self.queued += 1

    def copy(self, direction, host_address, device_address, size):
        host, device = PinnedMemory.span(host_address, size), DeviceMemory.span(device_address, size)
        target, source = (device, host) if direction == "to_device" else (host, device)

        def work():
            target()[:] = source()
            copied_bytes[direction] += size

        self.enqueue(work)

    def follow(self, event):
        stream, position = event.stream, event.position
        if stream is not None and stream is not self:
            self.enqueue(lambda: stream.complete(position))

    def synchronize(self):
        if self.recording is not None:
            self.recording_is_spoilt = True
            raise DriverError("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
        self.complete(self.queued)

    def complete(self, position):
        while self.completed < position:
            work, queued_at = self.pending.popleft()
            self.completed += 1
            if seconds := work():
                self.free_at = max(self.free_at, queued_at) + seconds
                time.sleep(max(0.0, self.free_at - time.monotonic()))


class Event(Resource):
    stream, position = None, 0

    def record(self, stream):
        self.stream, self.position = stream, stream.queued

    def synchronize(self):
        if self.stream is not None:
            self.stream.complete(self.position)

    def query(self):
        """Every other query finds that the work has ended meanwhile."""
        if next(_queries) % 2:
            self.synchronize()
        return self.stream is None or self.stream.completed >= self.position


class Graph(Resource):
    def __init__(self, works):
        super().__init__()
        self.works = list(works)


class ExecutableGraph(Graph):
    def launch(self, stream):
        stream.enqueue(self.require_alive)
        for work in self.works:
            stream.enqueue(work)


class Owner:
    """A Python object that frees its resource with its last reference, as those of PyCUDA and TensorRT do."""

    _resource = None

    def __del__(self):
        if self._resource is not None:
            self._resource.drop()


@atexit.register
def _check_teardown():
    if thread.contexts:
        print("Stand-in PyCUDA: a context is still current at exit.", file=sys.stderr, flush=True)
        os.abort()
    if leaks() and not fault:
        print(f"Stand-in GPU: not freed at exit: {', '.join(leaks())}", file=sys.stderr)
