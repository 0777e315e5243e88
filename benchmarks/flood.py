"""An open loop for overload: every arrival tries to reach the server, however far behind that is.

It works on bare sockets, since asyncio takes longer to open a connection than the server takes to refuse one.
"""

import random
import resource
import select
import socket
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import httptools

from benchmarks.clients import Message, Reply

UNSENT, UNANSWERED = -1, 0  # as a reply's status: no connection by the deadline, and a connection that ended or hung

_PATIENCE_S = 3.0  # after the last arrival
_FIRST_CONNECTIONS = 16


@dataclass(eq=False)
class _Client:
    connection: socket.socket
    message: int = 0
    due: float | None = None  # None while it is idle
    unsent: memoryview = field(default=memoryview(b""))
    is_connected: bool = False
    is_answered: bool = False
    keeps_alive: bool = True

    def __post_init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)

    def on_message_complete(self) -> None:
        self.is_answered, self.keeps_alive = True, self.parser.should_keep_alive()


class _Flood:
    def __init__(self, url: str, messages: Sequence[Message]) -> None:
        parts = urlsplit(url)
        self.replies: list[Reply] = []
        self.clients: dict[int, _Client] = {}
        self.idle: dict[_Client, None] = {}
        self.start = time.monotonic()
        self._address = parts.hostname, parts.port
        self._requests = [memoryview(b"%b%d\r\n\r\n%b" % (head, len(body), body)) for head, body in messages]
        self._connecting: deque[tuple[float, _Client]] = deque()
        self._poller = select.epoll()

    def connect(self) -> _Client:
        client = _Client(socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
        client.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.connection.connect_ex(self._address)
        self.clients[client.connection.fileno()] = client
        self._poller.register(client.connection, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
        return client

    def arrive(self, number: int, due: float) -> None:
        client = self.idle.popitem()[0] if self.idle else self.connect()
        client.message, client.due = number % len(self._requests), due
        client.unsent = self._requests[client.message]
        if client.is_connected:
            self._advance(client, select.EPOLLOUT)
        else:
            self._connecting.append((due, client))

    def poll(self, seconds: float, deadline_s: float) -> None:
        for fd, events in self._poller.poll(seconds):
            self._advance(self.clients[fd], events)
        while self._connecting and self._connecting[0][0] + deadline_s < time.monotonic():
            due, client = self._connecting.popleft()
            if client.due == due and not client.is_connected:
                self.end(client, UNSENT)

    def end(self, client: _Client, status: int) -> None:
        if client.due is not None:
            now = time.monotonic()
            self.replies.append(Reply(client.message, status, b"", now - client.due, now - self.start))
        is_reusable = client.is_answered and client.keeps_alive
        client.due, client.is_answered = None, False
        if is_reusable:
            self.idle[client] = None
        else:
            self.idle.pop(client, None)
            del self.clients[client.connection.fileno()]
            client.connection.close()
            client.parser = None

    def _advance(self, client: _Client, events: int) -> None:
        try:
            client.is_connected |= not events & select.EPOLLERR
            if events & select.EPOLLIN:
                if not (data := client.connection.recv(1 << 16)):
                    raise ConnectionError
                client.parser.feed_data(data)
            while client.unsent and client.keeps_alive:
                client.unsent = client.unsent[client.connection.send(client.unsent) :]
        except BlockingIOError:
            return
        except OSError:
            self.end(client, UNANSWERED if client.is_connected else UNSENT)
            return
        if client.is_answered:
            self.end(client, client.parser.get_status_code())


def flood(url: str, messages: Sequence[Message], per_second: float, seconds: float, deadline_s: float) -> list[Reply]:
    """Poisson arrivals, timed from when each was due. One that finds no connection free opens one, and waits for it
    until its deadline. One that is sent waits for its reply."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    load, chance, count = _Flood(url, messages), random.Random(), 0
    load.idle = {load.connect(): None for _ in range(_FIRST_CONNECTIONS)}
    load.poll(0.05, deadline_s)
    load.start = due = time.monotonic()
    while (due := due + chance.expovariate(per_second)) < load.start + seconds:
        load.poll(0, deadline_s)
        while (early := due - time.monotonic()) > 0:
            load.poll(early, deadline_s)
        load.arrive(count, due)
        count += 1
    while len(load.replies) < count and time.monotonic() < due + _PATIENCE_S:
        load.poll(0.01, deadline_s)
    for client in list(load.clients.values()):
        client.keeps_alive = False
        load.end(client, UNANSWERED)
    return load.replies
