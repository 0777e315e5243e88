"""A request's body and its reply."""

import asyncio
import re
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import TYPE_CHECKING, Final

from starlette.responses import Response
from starlette.types import Message

from service.api.heads import RequestHead, not_http
from service.api.replies import error_body, error_headers, error_status, json_reply
from service.api.sockets import SCRATCH
from service.runtime.errors import RequestError

if TYPE_CHECKING:
    from service.api.connections import HttpConnection

EXCHANGE: Final = "abreast.exchange"  # in the scope

_STATUS_LINES: Final = {status.value: b"HTTP/1.1 %d %b\r\n" % (status, status.phrase.encode()) for status in HTTPStatus}
_JSON_HEADERS: Final = b"content-length: %d\r\ncontent-type: application/json\r\n"
_REPLY: Final = b"%b%b%bx-request-id: %b\r\nx-content-type-options: nosniff\r\n%b\r\n%b"
_CLOSE: Final = b"connection: close\r\n"
_CHUNK_SIZE: Final = re.compile(rb"([0-9A-Fa-f]{1,15})(?:[ \t]*;[^\r\n]*)?")
_LEAST_GATHERED_BYTES: Final = 16 << 10  # of a body, for one wake-up
_MOST_GATHERED_BYTES: Final = 1 << 20
_MOST_LINE_BYTES: Final = 8 << 10
_LINES_AT_ONCE: Final = 256  # with other requests served in between


def header_lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%b: %b\r\n" % (name, value) for name, value in headers])


def last_reply(error: RequestError) -> bytes:
    """For a connection that is turned away, which may have made no request."""
    reply = json_reply(error_body(error), error_status(error), error_headers(error))
    return b"".join([_STATUS_LINES[reply.status_code], header_lines(reply.raw_headers), _CLOSE, b"\r\n", reply.body])


class Exchange:
    """It serves for each request that repeats its head, from one `begin` to the next.

    A body is read here, and never through ASGI's `receive`, which would copy it twice.
    """

    def __init__(self, connection: "HttpConnection", head: RequestHead) -> None:
        self.connection = connection
        self.head = head
        self.request_id = b""
        self.on_leaving: Callable[[], None] | None = None
        self._omits_body = head.scope["method"] == "HEAD"
        self._common: list[tuple[bytes, bytes]] | None = None
        self._common_lines = b""
        self._start: Message = {}
        self._listener: asyncio.Future[None] | None = None
        self._has_received = self._in_trailers = False
        self._lines = 0

    def begin(self) -> None:
        length = self.head.length
        self.status = 0  # until the reply has begun
        self.is_over = False  # the reply is whole
        self._unread = length or 0  # of the body, or of its present chunk
        self._has_chunks = length is None  # that are still to come
        self._owes_continue = self.head.expects_continue

    @property
    def is_uploading(self) -> bool:
        return self._unread > 0 or self._has_chunks

    async def read_into(self, buffer: memoryview, reserve: Callable[[int], int]) -> float:
        """Takes a body of known length. Returns for how long it had been waiting in the kernel.

        `reserve` gets a count of bytes that the buffer is to hold, returns how many it now may, or raises RequestError.
        """
        connection, size = self.connection, self._unread
        if self._owes_continue:
            self._invite_body()
        first = connection.pending[:size]
        received = len(first)
        reserved = reserve(received)
        buffer[:received] = first
        del connection.pending[:received]
        count, waited_s = 0, 0.0
        self._unread = size - received
        if self._unread:
            count, waited_s = connection.read_now(buffer[received:])
        while True:
            received += count
            unread = self._unread = size - received
            # The bytes that the kernel gathers count as held, so they are no more than the client has already sent.
            gathered = min(unread, received, _MOST_GATHERED_BYTES) if unread >= _LEAST_GATHERED_BYTES else 0
            if received + gathered > reserved:
                reserved = reserve(received + gathered)
            if not unread:
                return waited_s
            count = await connection.read(buffer[received:], gathered or 1)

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
        connection = self.connection
        while self.is_uploading:
            if connection.pending or not self._unread:
                await self.read_piece()
                continue
            self._unread -= connection.discard_now(self._unread)
            if self._unread:
                self._unread -= await connection.read(SCRATCH[: self._unread])

    def reply(self, reply: Response | bytes) -> None:
        """Bytes are the JSON of a 200."""
        if isinstance(reply, bytes):
            self._begin_reply(200, _JSON_HEADERS % len(reply), reply)
        else:
            self._begin_reply(reply.status_code, header_lines(reply.raw_headers), reply.body)
        self.is_over = True

    async def receive(self) -> Message:
        """ASGI's, for a streaming reply, which listens for the end of its client."""
        if not self._has_received:
            self._has_received = True
            return {"type": "http.request"}
        if not self.connection.has_ended:
            self._listener = self.connection.loop.create_future()
            await self._listener
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        """ASGI's. The head goes out with the body's first part, in one write."""
        connection, body = self.connection, message.get("body", b"")
        if message["type"] == "http.response.start":
            self._start = message
            return
        if not self.status:
            headers = self._start["headers"]
            if b"content-length" not in dict(headers):
                connection.keeps_alive = False  # its end is the end of the body
            self._begin_reply(self._start["status"], header_lines(headers), body)
        elif not connection.has_ended and not self._omits_body:
            connection.transport.write(body)
        if not message.get("more_body"):
            self.is_over, self._has_received = True, False
        if connection.drained is not None:
            await asyncio.shield(connection.drained)

    def leave(self) -> None:
        if self._listener is not None and not self._listener.done():
            self._listener.set_result(None)
        if self.on_leaving is not None:
            self.on_leaving()

    def _begin_reply(self, status: int, headers: bytes, body: bytes | memoryview) -> None:
        connection, self.status = self.connection, status
        if self._owes_continue:  # the client may send the body now, or the next request: there is no telling which
            self._owes_continue = False
            connection.keeps_alive &= not self.is_uploading
        if connection.has_ended:
            return
        if (common := connection.server_state.default_headers) is not self._common:  # the date, new each second
            self._common, self._common_lines = common, header_lines(common)
        first = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        last = b"" if connection.keeps_alive else _CLOSE
        sent = b"" if self._omits_body else body
        connection.transport.write(_REPLY % (first, self._common_lines, headers, self.request_id, last, sent))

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
