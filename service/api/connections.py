"""A connection's life: its limits, which hold before a request reaches the application, and the ways it ends."""

import asyncio
from collections.abc import Sized
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from service.api.replies import dump_json, error_body, error_headers, error_status
from service.config.schema import LimitsConfig
from service.runtime.errors import RequestError, stopping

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


class LimitedProtocol(HttpToolsProtocol):
    def __init__(self, limits: LimitsConfig, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits
        self._timer: asyncio.TimerHandle | None = None
        self._patrol_timer: asyncio.TimerHandle | None = None
        self._turned_away = False
        self._header_bytes: int | None = None  # None outside a request's headers
        self._in_body = False
        self._closes_after_body = False
        self._answering: RequestResponseCycle | None = None  # `cycle` is the last to arrive, which may have to wait

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlow(transport, self.pipeline)
        most = self._limits.max_connections
        if len(self.connections) > 2 * most:  # not even room to linger
            transport.abort()
        elif len(self.connections) > most:
            message = (
                f"The server has its limit of {most} connections. Reuse connections, or raise limits.max_connections."
            )
            self._turn_away(RequestError("connections", message, retry_after_s=1))
        else:
            self._timer = self.loop.call_later(self._limits.body_timeout_s, transport.close)
            self._patrol(None)

    def connection_lost(self, error: Exception | None) -> None:
        for timer in (self._timer, self._patrol_timer, self.timeout_keep_alive_task):
            if timer is not None:
                timer.cancel()
        self._disconnect_requests()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        if self._turned_away:
            return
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
                return
        if (self._header_bytes or 0) > _MOST_HEADER_BYTES:
            self._turn_away(RequestError("bad_request", "The request's headers are too long. Send fewer than 64 kB."))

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
        super().on_headers_complete()
        self._in_body = True
        # Most clients read nothing until they have sent it all, so closing after an early refusal would lose it.
        self._closes_after_body, self.cycle.keep_alive = not self.cycle.keep_alive, True
        if not self.pipeline:
            self._answering = self.cycle

    def on_message_complete(self) -> None:
        if not self._in_body:  # an offer to upgrade
            return
        self._in_body = False
        self._cancel_timer()
        super().on_message_complete()
        if self._closes_after_body:
            super().shutdown()

    def on_response_complete(self) -> None:
        if self.pipeline:
            self._answering = self.pipeline[-1][0]
        elif self._in_body and self._closes_after_body and not self.transport.is_closing():
            self.transport.write_eof()
        super().on_response_complete()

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

    def _cancel_timer(self) -> None:
        if self._timer is not None and not self._turned_away:
            self._timer.cancel()
            self._timer = None
