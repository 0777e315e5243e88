"""A CUDA stream, with the copies and events that the engine puts on it."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from engines.gpu.memory import Transfer

NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING, which PyCUDA does not name


class Stream:
    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._stream = cuda.Stream(NON_BLOCKING)
        self.handle: int = self._stream.handle

    def upload(self, transfer: Transfer) -> None:
        self._cuda.memcpy_htod_async(transfer.device, transfer.host, self._stream)

    def download(self, transfer: Transfer) -> None:
        self._cuda.memcpy_dtoh_async(transfer.host, transfer.device, self._stream)

    def create_event(self) -> Any:
        """Waiting for it sleeps. The default would spin on a core that could decode the next frame."""
        flags = self._cuda.event_flags
        return self._cuda.Event(flags.BLOCKING_SYNC | flags.DISABLE_TIMING)

    def record(self, event: Any) -> None:
        event.record(self._stream)

    def follow(self, event: Any) -> None:
        self._stream.wait_for_event(event)

    def wait(self, event: Any) -> None:
        if not event.query():  # unlike a wait, it keeps the GIL, which a lane that is behind would be slow to get back
            event.synchronize()

    def synchronize(self) -> None:
        self._stream.synchronize()

    def close(self) -> None:
        self._stream = None


_shared: dict[tuple[Any, int], Stream] = {}  # by driver and thread
_users: Counter[Stream] = Counter()


@contextmanager
def shared_stream(cuda: Any) -> Iterator[Stream]:
    """One for all of this thread's users. It closes with the last of them."""
    key = cuda, threading.get_ident()
    stream = _shared.get(key) or _shared.setdefault(key, Stream(cuda))
    _users[stream] += 1
    try:
        yield stream
    finally:
        _users[stream] -= 1
        if not _users[stream]:
            del _shared[key], _users[stream]
            stream.close()
