"""HTTP/1.1 for the load generator: requests that are already bytes, and httptools for the replies.

A general client costs several times the CPU for each request, which on a Jetson comes out of the server's cores.
"""

import asyncio
import os
import ssl
from collections.abc import Callable
from functools import cached_property
from typing import cast
from urllib.parse import quote, urlsplit

import httptools

from engines.core.errors import AbreastError

API_KEY_VARIABLE = "ABREAST_API_KEY"
MOST_REPLY_BYTES = 64 << 20
NO_REPLY = 0

OnReply = Callable[[int, bytes], None]  # the status and the body, or NO_REPLY and what happened


class Target:
    """A server's address. The key in ABREAST_API_KEY goes with every request."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            port, self._authority = parts.port, parts.netloc.encode("idna").decode()
        except ValueError as error:
            raise AbreastError(f"--url is not valid ({error}). Write it as http://127.0.0.1:8000.") from error
        if parts.username is not None:
            raise AbreastError(f"--url cannot hold a user or a password. Put the server's key in {API_KEY_VARIABLE}.")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise AbreastError(f"--url {url!r} is no HTTP address. Write it as http://127.0.0.1:8000.")
        self._secure = parts.scheme == "https"
        self._host, self._port = parts.hostname, port or (443 if self._secure else 80)
        self._prefix = quote(parts.path.rstrip("/"), safe="/%")
        self.url = f"{parts.scheme}://{self._authority}{self._prefix}"
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not self._key.isprintable():
            raise AbreastError(
                f"{API_KEY_VARIABLE} holds a line break or a control character. Set it to the key alone."
            )

    def head(self, method: str, path: str) -> bytes:
        """A request up to its Content-Length."""
        lines = [f"{method} {self._prefix}{path} HTTP/1.1", f"Host: {self._authority}"]
        if self._key:
            lines.append(f"Authorization: Bearer {self._key}")
        if method == "POST":
            lines.append("Content-Type: application/octet-stream")
        return "\r\n".join([*lines, "Content-Length: "]).encode()

    async def connect(self, idle: "dict[Connection, None]") -> "Connection":
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: Connection(idle), self._host, self._port, ssl=self._tls))[1]

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        return ssl.create_default_context() if self._secure else None


class Connection(asyncio.Protocol):
    """Carries one request at a time, and stands in `idle` whenever it can take the next."""

    def __init__(self, idle: "dict[Connection, None]") -> None:
        self._idle = idle
        self._parser = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._on_reply: OnReply | None = None

    def send(self, head: bytes, body: bytes, on_reply: OnReply) -> None:
        self._on_reply = on_reply
        if self._transport.is_closing():
            self.abort("the connection was closed")
            return
        self._transport.writelines((b"%b%d\r\n\r\n" % (head, len(body)), body))

    def abort(self, reason: str = "") -> None:
        self._idle.pop(self, None)
        self._transport.abort()
        self._reply(NO_REPLY, reason.encode())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.abort("the connection was closed")

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.abort("the reply was not HTTP")

    def on_body(self, data: bytes) -> None:
        self._body += data
        if len(self._body) > MOST_REPLY_BYTES:
            self.abort("the reply was too large")

    def on_message_complete(self) -> None:
        status, body = self._parser.get_status_code(), bytes(self._body)
        self._body.clear()
        if status < 200 or self._on_reply is None:
            return
        reusable = self._parser.should_keep_alive()
        self._reply(status, body)
        if reusable:
            self._idle[self] = None
        else:
            self._transport.abort()

    def _reply(self, status: int, body: bytes) -> None:
        on_reply, self._on_reply = self._on_reply, None
        if on_reply is not None:
            on_reply(status, body)
