"""The main function of a process that turns connections away while the front has its limit of them.

A flood of new connections then costs the front nothing, and leaves no queue for a health check to wait in.
"""

import select
import socket
import time
from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

from service.processes.channel import Channel

FLOOD_S, _FLOOD_REFUSALS = 0.5, 64  # a flood goes on while a refuser has so many in this time
_ACCEPTS_AT_ONCE = 32
_EPOLLEXCLUSIVE = 1 << 28  # portable builds of Python do not name it


class RefuserSpec(NamedTuple):
    listener_fd: int
    full_fd: int  # readable while the front has no room
    probes_fd: (
        int  # takes the connections of health checks to the front. A message with none says that there is a flood
    )
    probe_starts: tuple[bytes, ...]
    refusal: bytes
    most_connections: int
    linger_s: float  # for a connection's first bytes, and again for it to read its refusal


def main(channel: Channel) -> None:
    _Refuser(channel.receive()).run()


class _Refuser:
    def __init__(self, spec: RefuserSpec) -> None:
        self._spec = spec
        self._listener, self._probes = socket.socket(fileno=spec.listener_fd), socket.socket(fileno=spec.probes_fd)
        self._peeked_bytes = max(map(len, spec.probe_starts))
        self._discarded = bytearray(1 << 20)  # never written: MSG_TRUNC copies nothing
        self._open: OrderedDict[int, tuple[socket.socket, float]] = OrderedDict()  # and until when, soonest first
        self._refused: set[int] = set()
        self._count, self._counting_since = 0, 0.0
        self._is_full = select.poll()
        self._is_full.register(spec.full_fd, select.POLLIN)
        self._poller = select.epoll()
        self._poller.register(spec.full_fd, select.EPOLLIN)

    def run(self) -> None:
        spec = self._spec
        while True:
            for fd, _ in self._poller.poll(spec.linger_s / 4 if self._open else None):
                if fd in self._open:
                    self._read(fd)
                elif fd == spec.listener_fd:
                    self._accept()
                else:
                    self._poller.unregister(spec.full_fd)
                    self._poller.register(spec.listener_fd, select.EPOLLIN | _EPOLLEXCLUSIVE)
            self._expire()

    def _accept(self) -> None:
        if not self._is_full.poll(0):
            self._poller.unregister(self._spec.listener_fd)
            self._poller.register(self._spec.full_fd, select.EPOLLIN)
            return
        until = time.monotonic() + self._spec.linger_s
        with suppress(OSError):  # none is left
            for _ in range(min(_ACCEPTS_AT_ONCE, self._spec.most_connections)):
                connection = self._listener.accept()[0]
                self._open[connection.fileno()] = connection, until
                self._poller.register(connection, select.EPOLLIN)

    def _read(self, fd: int) -> None:
        connection = self._open[fd][0]
        try:
            if fd in self._refused:  # most clients read nothing until they have sent it all
                if connection.recv_into(self._discarded, 0, socket.MSG_TRUNC | socket.MSG_DONTWAIT):
                    return
            elif start := connection.recv(self._peeked_bytes, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                if not any(each[: len(start)] == start[: len(each)] for each in self._spec.probe_starts):
                    self._refuse(fd)
                    return
                self._poller.unregister(fd)  # closing would not, while the front has it too
                socket.send_fds(self._probes, [b"."], [fd])
        except OSError:
            pass
        self._close(fd)

    def _refuse(self, fd: int) -> None:
        connection = self._open.pop(fd)[0]
        self._open[fd] = connection, time.monotonic() + self._spec.linger_s
        self._refused.add(fd)
        with suppress(OSError):
            connection.send(self._spec.refusal, socket.MSG_MORE | socket.MSG_DONTWAIT)  # in one packet with its end
            connection.shutdown(socket.SHUT_WR)
        self._count += 1
        if self._count == _FLOOD_REFUSALS:
            self._report_flood()

    def _report_flood(self) -> None:
        now = time.monotonic()
        if now - self._counting_since < FLOOD_S:
            with suppress(OSError):
                self._probes.send(b".")
        self._count, self._counting_since = 0, now

    def _expire(self) -> None:
        now = time.monotonic()
        while self._open:
            fd = next(iter(self._open))
            is_crowded, was_refused = len(self._open) > self._spec.most_connections, fd in self._refused
            if not is_crowded and now < self._open[fd][1]:
                return
            if not was_refused:
                self._refuse(fd)
            if was_refused or is_crowded:
                self._close(fd)

    def _close(self, fd: int) -> None:
        self._refused.discard(fd)
        self._open.pop(fd)[0].close()
