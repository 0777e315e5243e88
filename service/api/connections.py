"""A connection's life: its limits, which hold before a request reaches the application, and the ways it ends."""

import asyncio
from collections.abc import Callable, Sized
from http import HTTPStatus
from typing import Any, ClassVar, cast

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from service.api.eager import start_eagerly
from service.api.replies import dump_json, error_body, error_headers, error_status
from service.config.schema import LimitsConfig
from service.runtime.errors import RequestError, client_left, stopping

PROBES = ("/v2/health/live", "/v2/health/ready")
SENDER = "abreast.sender"  # in the scope

_FIRST_READ_BYTES = 4 << 10  # the headers. Only so much of a body is copied on its way to its buffer
_SCRATCH = memoryview(bytearray(256 << 10))  # for all connections: what is read into it is used at once
_MOST_HEADER_BYTES = 64 << 10
_LINGER_S = 1.0  # closing with bytes unread would reset the connection before the client had read its answer
_LAST_UPLOAD_S = 2.0  # once the server is told to stop


class _PipelineFlow(FlowControl):
    """Reads no further while requests wait their turn. uvicorn would queue as many as a client can send."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline:
            super().resume_reading()


class Sender:
    """The client of one request: what ASGI's `receive` tells, without its copies and without a task to listen."""

    def __init__(self, cycle: RequestResponseCycle, length: int | None) -> None:
        self.length = length  # of the body; None where it is chunked
        self.on_leaving: Callable[[], None] | None = None
        self.unfilled: memoryview | None = None  # where the next bytes from the socket go
        self._cycle = cycle
        self._progress: Callable[[int], None]
        self._filled: asyncio.Future[None]

    async def read_into(self, buffer: memoryview, progress: Callable[[int], None]) -> None:
        """Takes a body of known length. `progress` gets the count of bytes so far, and may raise RequestError."""
        cycle, first = self._cycle, len(self._cycle.body)
        if cycle.disconnected:
            raise client_left()
        if cycle.waiting_for_100_continue and not cycle.transport.is_closing():
            cycle.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            cycle.waiting_for_100_continue = False
        progress(first)
        buffer[:first], cycle.body = cycle.body, bytearray()
        cycle.flow.resume_reading()
        if first < len(buffer):
            self.unfilled, self._progress = buffer[first:], progress
            self._filled = asyncio.get_running_loop().create_future()
            try:
                await self._filled
            finally:
                self.unfilled = None  # the buffer may be another request's from here on
                del self._progress, self._filled

    def advance(self, count: int) -> None:
        assert self.unfilled is not None and self.length is not None
        self.unfilled = self.unfilled[count:]
        try:
            self._progress(self.length - len(self.unfilled))
        except RequestError as error:
            self.interrupt(error)
        else:
            if not self.unfilled:
                self.unfilled = None
                if not self._filled.done():
                    self._filled.set_result(None)

    def interrupt(self, error: RequestError) -> None:
        """Ends a `read_into` that is waiting."""
        if self.unfilled is not None and not self._filled.done():
            self.unfilled = None
            self._filled.set_exception(error)

    def leave(self) -> None:
        self.interrupt(client_left())
        if self.on_leaving is not None:
            self.on_leaving()


def _scope(cycle: RequestResponseCycle) -> dict[str, Any]:
    return cast(dict[str, Any], cycle.scope)


class _BufferedReads(asyncio.BufferedProtocol):
    """The event loop lets a protocol choose where bytes go only if it is no `asyncio.Protocol`, as uvicorn's is."""

    def __init__(self, protocol: "LimitedProtocol") -> None:
        for name in (
            "get_buffer",
            "buffer_updated",
            "eof_received",
            "connection_lost",
            "pause_writing",
            "resume_writing",
        ):
            setattr(self, name, getattr(protocol, name))


class LimitedProtocol(HttpToolsProtocol):
    _over_limit: ClassVar[dict["LimitedProtocol", None]] = {}  # oldest first

    def __init__(self, limits: LimitsConfig, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits
        self._timer: asyncio.TimerHandle | None = None
        self._patrol_timer: asyncio.TimerHandle | None = None
        self._turned_away = False
        self._header_bytes: int | None = None  # None outside a request's headers
        self._sender: Sender | None = None  # of the last request to arrive
        self._unread = 0  # of its body, where the length is known. The parser would only copy these bytes
        self._unstarted: tuple[RequestResponseCycle, Any] | None = None
        self._in_body = False
        self._closes_after_body = False
        self._answering: RequestResponseCycle | None = None  # `cycle` is the last to arrive, which may have to wait

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlow(transport, self.pipeline)
        transport.set_protocol(_BufferedReads(self))
        most = self._limits.max_connections
        if len(self.connections) - len(self._over_limit) <= most:
            self._timer = self.loop.call_later(self._limits.body_timeout_s, transport.close)
            self._patrol(None)
            return
        # It is heard out, since it may be a probe. Where there is no room even for that, the oldest such one goes.
        self._over_limit[self] = None
        self._timer = self.loop.call_later(_LINGER_S, self._turn_away, self._no_room())
        if len(self._over_limit) > most:
            oldest = next(iter(self._over_limit))
            del self._over_limit[oldest]
            oldest.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        for timer in (self._timer, self._patrol_timer, self.timeout_keep_alive_task):
            if timer is not None:
                timer.cancel()
        self._over_limit.pop(self, None)
        self._disconnect_requests()
        super().connection_lost(error)

    def get_buffer(self, _size_hint: int) -> memoryview:
        if self._sender is not None and self._sender.unfilled is not None:
            return self._sender.unfilled
        return _SCRATCH[: self._unread or (None if self._in_body or self._turned_away else _FIRST_READ_BYTES)]

    def buffer_updated(self, count: int) -> None:
        if self._turned_away:
            return
        if not self._unread:
            self.data_received(bytes(_SCRATCH[:count]))
            return
        assert self._sender is not None
        self._unread -= count
        if self._sender.unfilled is not None:
            self._sender.advance(count)
        else:
            super().on_body(_SCRATCH[:count])  # type: ignore[arg-type]
        if not self._unread:
            self.parser = httptools.HttpRequestParser(self)  # the old one still waits for the body
            self.on_message_complete()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                # `curl --http2` and Java's client offer HTTP/2, and the parser then skips the body. To decline, it is
                # given the request again without the offer.
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                message = "This is not a valid HTTP request. Send HTTP/1.1, without TLS."
                self._turn_away(RequestError("bad_request", message))
                break
        if (self._header_bytes or 0) > _MOST_HEADER_BYTES:
            self._turn_away(RequestError("bad_request", "The request's headers are too long. Send fewer than 64 kB."))
        self._start_request()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._unstarted = cycle, app

    def _start_request(self) -> None:
        """Runs it until it first waits, by when it has refused the body or has named the buffer for it."""
        if self._unstarted is None:
            return
        (cycle, app), self._unstarted = self._unstarted, None
        if (task := start_eagerly(cycle.run_asgi(app))) is not None:
            task.add_done_callback(self.tasks.discard)
            self.tasks.add(task)
            if self._unread and self._sender is not None and self._sender.unfilled is None:
                self.flow.pause_reading()  # it waits for its turn, or its refusal does

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0
        self._cancel_timer()
        self._timer = self.loop.call_later(self._limits.body_timeout_s, self._too_slow)

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        if self.parser.should_upgrade():
            if self.parser.get_method() == b"CONNECT":  # an upgrade with no header to leave out
                raise httptools.HttpParserError
            return
        if self in self._over_limit and self.url.partition(b"?")[0].decode("latin-1") not in PROBES:
            self._turn_away(self._no_room())
            raise httptools.HttpParserError  # stops the parser
        super().on_headers_complete()
        headers = dict(self.headers)
        length = None if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
        self._unread = length or 0
        self._sender = _scope(self.cycle)[SENDER] = Sender(self.cycle, length)
        self._in_body = True
        # Most clients read nothing until they have sent it all, so closing after an early refusal would lose it.
        self._closes_after_body, self.cycle.keep_alive = not self.cycle.keep_alive or self in self._over_limit, True
        if not self.pipeline:
            self._answering = self.cycle

    def on_body(self, body: bytes) -> None:
        if self._unread:
            self._unread -= len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._in_body:  # an offer to upgrade
            return
        self._in_body = False
        self._cancel_timer()
        super().on_message_complete()
        if self._closes_after_body:
            super().shutdown()

    def on_response_complete(self) -> None:
        if self._answering is not None:  # the two refer to each other, and would else wait for a collection
            _scope(self._answering).pop(SENDER).on_leaving = None
        if self.pipeline:
            self._answering = self.pipeline[-1][0]
        elif self._in_body and self._closes_after_body and not self.transport.is_closing():
            self.transport.write_eof()
        super().on_response_complete()
        if self._unstarted is not None:
            self.loop.call_soon(self._start_request)

    def shutdown(self) -> None:
        super().shutdown()
        if self._in_body and not self.pipeline and not self._turned_away:
            self._cancel_timer()
            self._timer = self.loop.call_later(_LAST_UPLOAD_S, self._turn_away, stopping())

    def _head_without_upgrade(self) -> bytes:
        first = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = (b"%s: %s" % header for header in self.headers if header[0] != b"upgrade")
        return b"\r\n".join([first, *headers, b"", b""])

    def _patrol(self, before: object) -> None:
        """Ends what no other timer would, and what would else count against `max_connections` for ever."""
        unsent = self.transport.get_write_buffer_size()
        progress = unsent, self.cycle, len(self.pipeline)
        if unsent and progress == before:  # the client does not read, and `close` would wait for it
            self.transport.abort()
            return
        # uvicorn's timer starts with a reply, and any later byte stops it: the rest of a refused body, for one.
        is_idle = self._timer is None and self.cycle is not None and self.cycle.response_complete
        if is_idle and self.timeout_keep_alive_task is None:
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)
        self._patrol_timer = self.loop.call_later(self._limits.body_timeout_s, self._patrol, progress)

    def _no_room(self) -> RequestError:
        most = self._limits.max_connections
        message = f"The server has its limit of {most} connections. Reuse connections, or raise limits.max_connections."
        return RequestError("connections", message, retry_after_s=1)

    def _too_slow(self) -> None:
        if self.pipeline:  # it is we who are not reading
            self._timer = self.loop.call_later(self._limits.body_timeout_s, self._too_slow)
            return
        message = (
            f"The request did not arrive within {self._limits.body_timeout_s:g} s. "
            "Send it faster, or raise limits.body_timeout_s."
        )
        self._turn_away(RequestError("too_slow", message))

    def _turn_away(self, error: RequestError) -> None:
        if self._turned_away or self.transport.is_closing():
            return
        self._cancel_timer()
        self._turned_away = True
        self._timer = self.loop.call_later(_LINGER_S, self.transport.abort)
        cycle = self._answering
        already_answered = (
            cycle is not None and cycle.response_started and (self._in_body or not cycle.response_complete)
        )
        self._disconnect_requests()
        if not already_answered:
            body = dump_json(error_body(error))
            headers = {"content-type": "application/json", "content-length": len(body), "connection": "close"}
            status = HTTPStatus(error_status(error))
            lines = [f"HTTP/1.1 {status.value} {status.phrase}"]
            lines += [f"{name}: {value}" for name, value in (headers | error_headers(error)).items()]
            self.transport.write("\r\n".join([*lines, "", ""]).encode() + body)
        self.flow.resume_reading()
        self.transport.write_eof()

    def _disconnect_requests(self) -> None:
        self.pipeline.clear()
        if self._answering is not None and not self._answering.response_complete:
            self._answering.disconnected = True
            self._answering.message_event.set()
            _scope(self._answering)[SENDER].leave()

    def _cancel_timer(self) -> None:
        if self._timer is not None and not self._turned_away:
            self._timer.cancel()
            self._timer = None
