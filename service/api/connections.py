"""A connection's life: its requests one after another, its limits, and the ways it ends."""

import asyncio
import math
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from uvicorn import Config
from uvicorn.server import ServerState

from service.api.exchanges import Exchange, last_reply
from service.api.heads import RequestHead
from service.api.sockets import SocketReader
from service.config.schema import LimitsConfig
from service.runtime.errors import RequestError, client_left, stopping

PROBES = ("/v2/health/live", "/v2/health/ready")

Responders = Callable[[Exchange], Callable[[], Awaitable[None]]]  # what answers each request with one head

LINGER_S = 1.0  # closing with bytes unread would reset the connection before the client had read its answer
_LAST_UPLOAD_S = 2.0  # once the server is told to stop


def no_room(most: int) -> RequestError:
    message = (
        f"More connections are open or arriving than the server can take, and its limit is {most}. "
        "Reuse connections, or raise limits.max_connections."
    )
    return RequestError("connections", message, retry_after_s=1)


class HttpConnection(SocketReader):
    """HTTP/1.1 for uvicorn's server, whose own protocol spends a task, three timers and two copies on a request."""

    def __init__(
        self,
        responders: Responders,
        limits: LimitsConfig,
        config: Config,
        server_state: ServerState,
        accepted: socket.socket,
    ) -> None:
        super().__init__(accepted)
        self.keeps_alive = True
        self.is_over_limit = False  # then it may only ask for one health check
        self.on_lost: Callable[[HttpConnection], None] | None = None
        self.drained: asyncio.Future[None] | None = None  # while the client is behind with its reading
        self._limits = limits
        self._responders = responders
        self._keep_alive_s = config.timeout_keep_alive
        self.server_state = server_state
        self._connections: set[Any] = server_state.connections
        self._exchange: Exchange | None = None
        self._is_idle = True  # no byte of the next request has come
        self._give_up_at = time.monotonic() + limits.body_timeout_s  # waiting for bytes
        self._patrol_timer: asyncio.TimerHandle | None = None
        self._timers: list[asyncio.TimerHandle] = []
        self._is_shutting_down = False
        self._on_shutdown: Callable[[], None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._connections.add(self)
        super().connection_made(transport)
        if self.is_over_limit:
            self._timers.append(self.loop.call_later(LINGER_S, self.turn_away, no_room(self._limits.max_connections)))
        else:
            self._patrol(None, math.inf)

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        for timer in filter(None, (self._patrol_timer, *self._timers)):
            timer.cancel()
        self._end()
        self._on_shutdown = None
        if self.on_lost is not None:
            self.on_lost(self)

    def pause_writing(self) -> None:
        self.drained = self.loop.create_future()

    def resume_writing(self) -> None:
        if self.drained is not None:
            self.drained.set_result(None)
            self.drained = None

    def shutdown(self) -> None:
        """uvicorn's call, when the server is told to stop."""
        self.keeps_alive, self._is_shutting_down = False, True
        if self._on_shutdown is not None:
            self._on_shutdown()
        elif self._exchange is None:
            self.transport.close()
        elif self._exchange.is_uploading:
            self._timers.append(self.loop.call_later(_LAST_UPLOAD_S, self._end_upload))

    def call_at_shutdown(self, end_reply: Callable[[], None]) -> None:
        """For a reply that would go on for ever, and is the connection's last."""
        self._on_shutdown = end_reply
        if self._is_shutting_down:
            end_reply()

    def stop_waiting_for_client(self) -> None:
        """Cuts off a client that is behind with its reading."""
        if not self.has_ended and self.transport.get_write_buffer_size():
            self.transport.abort()

    async def serve(self) -> None:
        pending, timeout_s, head = self.pending, self._limits.body_timeout_s, None
        try:
            while self.keeps_alive:
                while not pending or (pending[0] in b"\r\n" and not self._skip_line_breaks()):
                    await self.read()
                self._is_idle, self._give_up_at = False, time.monotonic() + timeout_s
                if head is None or not head.take_again(pending):
                    head = await self._read_head()
                    exchange = Exchange(self, head)
                    respond = self._responders(exchange)
                exchange.begin()
                self._exchange = exchange
                await respond()
                exchange.on_leaving = None
                if self.drained is not None:
                    await self.drained
                if self.has_ended:
                    return
                if not exchange.is_over:  # the application failed part of the way
                    break
                # Most clients read nothing until they have sent it all: to close now would lose an early refusal.
                if exchange.is_uploading:
                    if not self.keeps_alive:
                        self.transport.write_eof()
                    await exchange.skip_body()
                self._exchange = None
                self._is_idle, self._give_up_at = True, time.monotonic() + self._keep_alive_s
                if pending and self.keeps_alive:  # a client that sends ahead takes turns with the others
                    await asyncio.sleep(0)
                    if self.has_ended:
                        return
            if pending:
                self._linger(self.transport.close)
            else:
                self.transport.close()
        except RequestError as error:
            self.turn_away(error)
            error.__traceback__ = None

    def turn_away(self, error: RequestError) -> RequestError:
        """Answers, unless the request has its answer, and ends the connection. Returns what its reader is to raise."""
        if not self.has_ended and not self.transport.is_closing():
            if self._exchange is None or not self._exchange.status:
                self.transport.write(last_reply(error))
            self._linger(self.transport.abort)
        return client_left()

    def _linger(self, close: Callable[[], None]) -> None:
        self.transport.write_eof()
        self._timers.append(self.loop.call_later(LINGER_S, close))
        self._end()

    def _skip_line_breaks(self) -> bool:
        """Some clients send one after a body. Returns whether more has come."""
        self.pending[:] = self.pending.lstrip(b"\r\n")
        return bool(self.pending)

    async def _read_head(self) -> RequestHead:
        head = RequestHead()
        while not head.take(self.pending):
            await self.read()
        if self.is_over_limit:
            if head.scope["path"] not in PROBES:
                raise no_room(self._limits.max_connections)
            self.keeps_alive = False
        self.keeps_alive &= head.keeps_alive
        return head

    def _end(self) -> None:
        self.end_reading()
        self.resume_writing()
        if self._exchange is not None:
            self._exchange.leave()
            self._exchange = None

    def _end_upload(self) -> None:
        if self._exchange is not None and self._exchange.is_uploading:
            self.turn_away(stopping())

    def _patrol(self, before: object, stuck_at: float) -> None:
        """The one timer of a connection that is within the limits, so that a request sets none."""
        now, timeout_s = time.monotonic(), self._limits.body_timeout_s
        unsent = self.transport.get_write_buffer_size()
        if not unsent or (unsent, self._give_up_at) != before:
            stuck_at = now + timeout_s
        elif now >= stuck_at:  # the client does not read, and `close` would wait for it
            self.transport.abort()
            return
        if self.is_waiting and now >= self._give_up_at:
            self._give_up()
        delay_s = min(timeout_s, self._keep_alive_s, self._give_up_at - now if self._give_up_at > now else LINGER_S)
        self._patrol_timer = self.loop.call_later(
            max(delay_s, 0.001), self._patrol, (unsent, self._give_up_at), stuck_at
        )

    def _give_up(self) -> None:
        if self._is_idle:
            self.transport.close()
            return
        message = (
            f"The request did not arrive within {self._limits.body_timeout_s:g} s. "
            "Send it faster, or raise limits.body_timeout_s."
        )
        self.turn_away(RequestError("too_slow", message))
