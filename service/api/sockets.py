"""A socket that one coroutine reads, into buffers of its own choice."""

import asyncio
import logging
import mmap
import socket
import struct
import time
import types
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import suppress
from typing import cast

from service.runtime.errors import RequestError, client_left

log = logging.getLogger("abreast")

SCRATCH = memoryview(bytearray(256 << 10))  # for all sockets: what is read into it is used at once

_SMALL_READ = SCRATCH[: 4 << 10]  # enough for the headers. Only so much of a body is copied on its way to its buffer
_SUSPENDED = object()  # what the coroutine yields where this class itself will resume it
_DO_NOT_WAIT = int(socket.MSG_DONTWAIT)
_WITHOUT_COPY = int(socket.MSG_DONTWAIT | socket.MSG_TRUNC)
_NOWHERE = memoryview(mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE))  # TCP never writes it, so it takes no memory
_SO_TIMESTAMP = 29  # Linux's, which Python does not name
_TIMEVAL = struct.Struct("ll")
_TIMEVAL_SPACE = socket.CMSG_SPACE(_TIMEVAL.size)


def stamp_arrivals(listener: socket.socket) -> None:
    """Has the kernel note when the bytes of its connections arrive, for `read_now`."""
    with suppress(OSError):  # some sandboxes cannot
        listener.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)


class SocketReader(asyncio.BufferedProtocol, ABC):
    """Runs `serve` with no task, and resumes it within the read that it waited for.

    It can therefore say where the very next bytes go, which a task would be too late for. It may await futures and
    tasks, but not what needs a current task, such as `asyncio.timeout`.
    """

    transport: asyncio.Transport

    def __init__(self, accepted: socket.socket) -> None:
        self._socket = accepted
        self._wakes_at_bytes = 1
        self.loop = asyncio.get_running_loop()
        self.pending = bytearray()  # read, and not yet taken
        self.is_waiting = False  # for bytes
        self.has_ended = False  # nothing more will be read
        self._target: memoryview | None = None
        self._is_paused = False
        self._coroutine = self.serve()

    @abstractmethod
    async def serve(self) -> None: ...

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._resume()

    def get_buffer(self, _size_hint: int) -> memoryview:
        return self._target or (SCRATCH if self.has_ended else _SMALL_READ)

    def buffer_updated(self, count: int) -> None:
        if self._target is None:
            if self.has_ended:
                return
            self.pending += SCRATCH[:count]
        if self.is_waiting:
            self.is_waiting, self._target = False, None
            self._resume(count)
        else:  # until then it goes on reading, to notice a client that leaves
            self._is_paused = True
            self.transport.pause_reading()

    def read_now(self, target: memoryview) -> tuple[int, float]:
        """What the kernel has already: the count of bytes, and for how long the last of them has lain there."""
        if self.has_ended:
            raise client_left()
        if self._is_paused:
            self._read_on()
        try:
            count, stamps, _, _ = self._socket.recvmsg_into((target,), _TIMEVAL_SPACE, _DO_NOT_WAIT)
        except OSError:  # nothing yet, or an end that the transport will report
            return 0, 0.0
        if not stamps:
            return count, 0.0
        seconds, microseconds = _TIMEVAL.unpack(stamps[0][2])
        return count, time.time() - seconds - microseconds / 1e6

    def discard_now(self, most: int) -> int:
        """Of what the kernel has already, without copying it. Returns the count of bytes."""
        try:
            return 0 if self.has_ended else self._socket.recv_into(_NOWHERE[:most], 0, _WITHOUT_COPY)
        except OSError:
            return 0

    @types.coroutine
    def read(self, target: memoryview | None = None, at_least: int = 1) -> Generator[object, int, int]:
        """Waits for bytes and returns their count. Without a target, they are added to `pending`.

        `at_least` saves wake-ups where so many bytes are sure to come. It may return fewer all the same.
        """
        if self.has_ended:
            raise client_left()
        if self._is_paused:
            self._read_on()
        if at_least != self._wakes_at_bytes:
            self._wakes_at_bytes = at_least
            with suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, at_least)
        self.is_waiting, self._target = True, target
        return (yield _SUSPENDED)

    @types.coroutine
    def wait(self) -> Generator[object, None, None]:
        """Until `set`, which runs the coroutine there and then. A future would take another turn of the event loop."""
        yield _SUSPENDED

    def set(self) -> None:
        self._resume()

    def interrupt(self, error: RequestError) -> None:
        """A `read` that is waiting raises this, and its target is written no more."""
        if self.is_waiting:
            self.is_waiting, self._target = False, None
            self.loop.call_soon(self._resume, None, error)

    def end_reading(self) -> None:
        """Whatever else arrives is thrown away."""
        self.has_ended = True
        self.interrupt(client_left())
        self._read_on()

    def _read_on(self) -> None:
        self._is_paused = False
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _wake(self, _ended: object) -> None:
        self._resume()

    def _resume(self, count: int | None = None, error: RequestError | None = None) -> None:
        try:
            awaited = self._coroutine.send(count) if error is None else self._coroutine.throw(error)
        except StopIteration:
            return
        except Exception:
            log.exception("a connection failed")
            self.transport.abort()
            return
        if awaited is None:  # asyncio.sleep(0)
            self.loop.call_soon(self._resume)
        elif awaited is not _SUSPENDED:
            awaited._asyncio_future_blocking = False  # as a task does
            awaited.add_done_callback(self._wake)
