"""New connections: the front takes them while it has room, and refusers' processes turn the others away."""

import asyncio
import logging
import os
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack

from service.api.connections import LINGER_S, PROBES, HttpConnection, no_room
from service.api.exchanges import last_reply
from service.api.refuser import FLOOD_S, RefuserSpec
from service.api.sockets import stamp_arrivals
from service.processes.child import ChildProcess, describe_exit

log = logging.getLogger("abreast")

_ACCEPTS_A_PASS = 16  # of the event loop. libuv takes one, and under load the others would wait for seconds
_CORES_A_REFUSER, _MOST_REFUSERS = 4, 4
_RETRY_S = 1.0
_REVIEW_S = 0.01
_QUEUE_LENGTH = struct.Struct("24xI")  # of a listener, in `tcp_info`


class Acceptor:
    """In a flood that would reach the limit, an overloaded server only replaces the connections that close: more would
    only bring more requests to refuse. The refusers start when they are first needed.
    """

    def __init__(
        self,
        listener: socket.socket,
        most: int,
        new_connection: Callable[[socket.socket], HttpConnection],
        is_overloaded: Callable[[], bool],
    ) -> None:
        self._is_overloaded = is_overloaded
        self._flood_ends = 0.0
        self._flood_limit = 0
        self._review_timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._most = most
        self._new_connection = new_connection
        self._within_limit: set[HttpConnection] = set()
        self._over_limit: set[HttpConnection] = set()
        self._adoptions: set[asyncio.Task[None]] = set()
        self._refusers: list[ChildProcess] = []
        self._is_open, self._is_full = True, False
        self._full_fd, self._fill_fd = os.pipe()  # holds a byte while the refusers are to accept
        self._probes, self._refusers_probes = socket.socketpair(type=socket.SOCK_SEQPACKET)
        for each in (listener, self._probes, self._refusers_probes):
            each.setblocking(False)
        stamp_arrivals(listener)
        self._loop.add_reader(self._probes.fileno(), self._hear_refuser)
        self._listen()

    async def close(self) -> None:
        """Closes the port. Returns once every accepted connection is known to the server."""
        self._is_open = False
        with ExitStack() as closing:
            for each in (self._listener, self._probes, self._refusers_probes):
                self._loop.remove_reader(closing.enter_context(each).fileno())
            for refuser in list(self._refusers):
                self._stop(refuser)
        os.close(self._full_fd)
        os.close(self._fill_fd)
        await asyncio.gather(*self._adoptions)

    def _room(self) -> int:
        count = len(self._within_limit)
        if time.monotonic() >= self._flood_ends:
            self._flood_limit = 0
            return self._most - count
        self._flood_limit = max(self._flood_limit, count, min(self._most, _ACCEPTS_A_PASS))
        return (self._flood_limit if self._is_overloaded() else self._most) - count

    def _listen(self) -> None:
        if self._is_open:
            if self._is_full:
                self._is_full = False
                os.read(self._full_fd, 1)
            self._loop.add_reader(self._listener.fileno(), self._on_waiting)

    def _on_waiting(self) -> None:
        try:
            if room := self._room():
                self._accept(min(room, _ACCEPTS_A_PASS))
            else:
                self._hand_over()
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:
            log.error("New connections must wait, since the server is short of memory or files: %s", error)
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(_RETRY_S, self._listen)

    def _accept(self, count: int) -> None:
        for _ in range(count):
            self._adopt(self._listener.accept()[0], self._within_limit)
        tcp_info = self._listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _QUEUE_LENGTH.size)
        if len(self._within_limit) + _QUEUE_LENGTH.unpack(tcp_info)[0] > self._most:
            self._flood_ends = time.monotonic() + FLOOD_S
            if not self._room():
                self._hand_over()

    def _hand_over(self) -> None:
        self._start_refusers()
        self._is_full = True
        self._loop.remove_reader(self._listener.fileno())
        os.write(self._fill_fd, b".")
        self._review_soon()

    def _review_soon(self) -> None:
        """Not at once, or in a flood the refusers would be called off more often than they could work."""
        if self._is_full and self._review_timer is None and len(self._within_limit) < self._most:
            self._review_timer = self._loop.call_later(_REVIEW_S, self._review)

    def _review(self) -> None:
        self._review_timer = None
        if self._room():
            self._listen()
        elif self._is_open:
            self._review_soon()

    def _hear_refuser(self) -> None:
        if not (fds := socket.recv_fds(self._probes, 1, 1)[1]):
            self._flood_ends = time.monotonic() + FLOOD_S
        for fd in fds:
            os.set_inheritable(fd, False)
            if len(self._over_limit) < self._most:
                self._adopt(socket.socket(fileno=fd), self._over_limit).is_over_limit = True
            else:
                os.close(fd)

    def _adopt(self, accepted: socket.socket, among: set[HttpConnection]) -> HttpConnection:
        connection = self._new_connection(accepted)
        connection.on_lost = self._forget
        among.add(connection)
        self._adoptions.add(task := self._loop.create_task(self._connect(connection, accepted)))
        task.add_done_callback(self._adoptions.discard)
        return connection

    async def _connect(self, connection: HttpConnection, accepted: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: connection, accepted)
        except OSError:
            accepted.close()
            self._forget(connection)

    def _forget(self, connection: HttpConnection) -> None:
        self._over_limit.discard(connection)
        self._within_limit.discard(connection)
        if self._is_full and time.monotonic() >= self._flood_ends and self._room():
            self._listen()
        self._review_soon()

    def _start_refusers(self) -> None:
        fds = self._listener.fileno(), self._full_fd, self._refusers_probes.fileno()
        starts = tuple(f"{method} {path}".encode() for method in ("GET", "HEAD") for path in PROBES)
        spec = RefuserSpec(*fds, starts, last_reply(no_room(self._most)), self._most, LINGER_S)
        while len(self._refusers) < min(_MOST_REFUSERS, -(-len(os.sched_getaffinity(0)) // _CORES_A_REFUSER)):
            self._refusers.append(refuser := ChildProcess("service.api.refuser", fds))
            refuser.send(spec)
            self._loop.add_reader(refuser.connection.fileno(), self._on_lost, refuser)

    def _on_lost(self, refuser: ChildProcess) -> None:
        self._stop(refuser)
        log.error("A process that refuses connections %s.", describe_exit(refuser.process.returncode))
        self._loop.call_later(_RETRY_S, self._listen)  # the next connection that finds no room starts another

    def _stop(self, refuser: ChildProcess) -> None:
        self._loop.remove_reader(refuser.connection.fileno())
        self._refusers.remove(refuser)
        refuser.stop()
