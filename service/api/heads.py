"""A request's line and headers."""

import re
from contextlib import suppress
from typing import Any, Final
from urllib.parse import unquote

import httptools

from service.runtime.errors import RequestError

_MOST_HEAD_BYTES: Final = 64 << 10
_MOST_LENGTH_DIGITS: Final = 18
_END: Final = b"\r\n\r\n"
_LENGTH: Final = re.compile(rb"\r\ncontent-length:[ \t]*(\d+)", re.IGNORECASE)


def not_http() -> RequestError:
    return RequestError("bad_request", "This is not a valid HTTP request. Send HTTP/1.1, without TLS.")


class RequestHead:
    """It serves again for a connection's next request if only the length differs, as it does from frame to frame."""

    scope: dict[str, Any]  # ASGI's, less the header Content-Length
    length: int | None  # of the body; None where it is chunked
    keeps_alive: bool
    expects_continue: bool
    encoding: bytes
    content_type: bytes

    def __init__(self) -> None:
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._parsed = 0
        self._around_length: tuple[bytes, bytes] | None = None

    def take(self, received: bytearray) -> bool:
        """Whether the head is whole, in which case it is removed. Call it again with more. Raises RequestError."""
        assert self._parser is not None
        end = received.find(_END, max(0, self._parsed - len(_END)))
        size = len(received) if end < 0 else end + len(_END)
        if size > _MOST_HEAD_BYTES:
            raise RequestError("bad_request", "The request's headers are too long. Send fewer than 64 kB.")
        try:
            # `curl --http2` and Java's client offer HTTP/2. To answer in HTTP/1.1 declines it.
            with suppress(httptools.HttpParserUpgrade):
                self._parser.feed_data(received[self._parsed : size])
        except httptools.HttpParserError:
            raise not_http() from None
        self._parsed = size
        if end < 0:
            return False
        self._parser = None
        if self.length is not None and (stated := _LENGTH.search(received, 0, size)):
            self._around_length = bytes(received[: stated.start(1)]), bytes(received[stated.end(1) : size])
        del received[:size]
        return True

    def take_again(self, received: bytearray) -> bool:
        """Whether the same head has come again, in which case it is removed and `length` is the new one."""
        if self._around_length is None:
            return False
        before, after = self._around_length
        start = len(before)
        end = received.find(after, start, start + _MOST_LENGTH_DIGITS + len(after))
        if end < 0 or not received.startswith(before) or not (digits := received[start:end]).isdigit():
            return False
        self.length = int(digits)
        del received[: end + len(after)]
        return True

    # The parser's calls. It reports what they raise as an error of its own.

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        method, version = self._parser.get_method().decode(), self._parser.get_http_version()
        url, values = httptools.parse_url(self._url), dict(self._headers)
        codings = [value.lower() for name, value in self._headers if name == b"transfer-encoding"]
        if method == "CONNECT" or codings not in ([], [b"chunked"]):
            raise ValueError
        self.length = None if codings else int(values.get(b"content-length", 0))
        self.keeps_alive = version == "1.1" and self._parser.should_keep_alive()
        self.expects_continue = version == "1.1" and values.get(b"expect", b"").lower() == b"100-continue"
        self.encoding = values.get(b"content-encoding", b"").lower()
        self.content_type = values.get(b"content-type", b"").lower()
        path = url.path or b"/"  # an absolute URL may have none
        self.scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": version,
            "scheme": "http",
            "method": method,
            "root_path": "",
            "path": unquote(path.decode("ascii")),
            "raw_path": path,
            "query_string": url.query or b"",
            "headers": [header for header in self._headers if header[0] != b"content-length"],
        }
