"""One request on a connection, as ASGI sees it: its body and its reply."""

import asyncio
import re
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import TYPE_CHECKING

from starlette.types import Message

from service.api.heads import RequestHead, not_http
from service.api.sockets import SCRATCH

if TYPE_CHECKING:
    from service.api.connections import HttpConnection

EXCHANGE = "abreast.exchange"  # in the scope

_STATUS_LINES = {status.value: b"HTTP/1.1 %d %b\r\n" % (status, status.phrase.encode()) for status in HTTPStatus}
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})(?:[ \t]*;[^\r\n]*)?")
_MOST_LINE_BYTES = 8 << 10
_LINES_AT_ONCE = 256  # with other requests served in between


def reply_head(status: int, headers: Iterable[tuple[bytes, bytes]], closes: bool) -> bytes:
    first = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
    last = b"\r\nconnection: close\r\n\r\n" if closes else b"\r\n\r\n"
    return first + b"\r\n".join(map(b": ".join, headers)) + last


class Exchange:
    """A body is read here, and never through `receive`, which would copy it twice."""

    on_leaving: Callable[[], None] | None = None
    has_replied = False  # or has begun to
    is_over = False  # the reply is whole
    _unsent = b""
    _lines = 0
    _in_trailers = False
    _listener: "asyncio.Future[None] | None" = None
    _has_received = False

    def __init__(self, connection: "HttpConnection", head: RequestHead) -> None:
        self.connection = connection
        self.head = head
        self._unread = head.length or 0  # of the body, or of its present chunk
        self._has_chunks = head.length is None  # that are still to come
        self._owes_continue = head.expects_continue

    @property
    def is_uploading(self) -> bool:
        return self._unread > 0 or self._has_chunks

    async def read_into(self, buffer: memoryview, progress: Callable[[int], None]) -> None:
        """Takes a body of known length. `progress` gets the count of bytes so far, and may raise RequestError."""
        connection, size = self.connection, self._unread
        if self._owes_continue:
            self._invite_body()
        first = connection.pending[:size]
        received = len(first)
        progress(received)
        buffer[:received] = first
        del connection.pending[:received]
        self._unread -= received
        while self._unread:
            self._unread -= await connection.read(buffer[size - self._unread :])
            progress(size - self._unread)

    async def read_piece(self) -> bytearray:
        """The next bytes of a chunked body, and none at its end."""
        if self._owes_continue:
            self._invite_body()
        await self._begin_chunk()
        pending = self.connection.pending
        if self._unread and not pending:
            pending += SCRATCH[: await self.connection.read(SCRATCH[: self._unread])]
        piece = pending[: self._unread]
        del pending[: len(piece)]
        self._unread -= len(piece)
        return piece

    async def skip_body(self) -> None:
        while self.is_uploading:
            if self._unread and not self.connection.pending:
                self._unread -= await self.connection.read(SCRATCH[: self._unread])
            else:
                await self.read_piece()

    async def receive(self) -> Message:
        """For a streaming reply, which listens for the end of its client."""
        if not self._has_received:
            self._has_received = True
            return {"type": "http.request"}
        if not self.connection.has_ended:
            self._listener = self.connection.loop.create_future()
            await self._listener
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        """The head goes out with the body's first part, in one write."""
        connection = self.connection
        if message["type"] == "http.response.start":
            headers = message["headers"]
            if b"content-length" not in dict(headers):
                connection.keeps_alive = False  # its end is the end of the body
            closes = not connection.keeps_alive
            self._unsent = reply_head(message["status"], connection.common_headers + headers, closes)
            return
        if connection.has_ended:
            return
        body = b"" if self.head.scope["method"] == "HEAD" else message.get("body", b"")
        connection.transport.write(self._unsent + body)
        self._unsent, self._owes_continue = b"", False
        self.has_replied, self.is_over = True, not message.get("more_body")
        if connection.drained is not None:
            await asyncio.shield(connection.drained)

    def leave(self) -> None:
        if self._listener is not None and not self._listener.done():
            self._listener.set_result(None)
        if self.on_leaving is not None:
            self.on_leaving()

    def _invite_body(self) -> None:
        self._owes_continue = False
        if not self.connection.has_ended:
            self.connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def _begin_chunk(self) -> None:
        """Its state is whole at each wait, so that `skip_body` can go on where a read was interrupted."""
        while self._has_chunks and not self._unread:
            line = await self._read_line()
            if self._in_trailers:
                self._has_chunks = bool(line)
            elif self._lines % 2 and (size := _CHUNK_SIZE.fullmatch(line)):
                self._unread = int(size[1], 16)
                self._in_trailers = not self._unread
            elif self._lines % 2 or line:  # every other line is the break after a chunk's data
                raise self.connection.turn_away(not_http())

    async def _read_line(self) -> bytearray:
        if self._lines % _LINES_AT_ONCE == _LINES_AT_ONCE - 1:
            await asyncio.sleep(0)
        pending = self.connection.pending
        while (end := pending.find(b"\r\n")) < 0:
            if len(pending) > _MOST_LINE_BYTES:
                raise self.connection.turn_away(not_http())
            await self.connection.read()
        line = pending[:end]
        del pending[: end + 2]
        self._lines += 1
        return line
