"""Reads a request's body, within the limits and the memory budget."""

import asyncio
import zlib
from contextlib import suppress

from starlette.requests import Request

from service.config.schema import MEGABYTE
from service.runtime.errors import RequestError
from service.runtime.request import InferenceRequest

_INFLATED_AT_ONCE = 256 << 10


async def read_body(http: Request, inference: InferenceRequest) -> bytes:
    """Also starts the request's deadline. After this, `http.receive` returns only when the client has left."""
    declared = int(http.headers.get("content-length") or 0)
    _check_size(declared, inference)
    # Counted as it comes, so that a client that only promises a large body takes nothing from the others.
    inference.runtime.budget.check(declared)
    received, more = bytearray(), True
    while more:
        message = await http.receive()
        if message["type"] == "http.disconnect":
            raise RequestError("client_left", "The client left before it had sent the body.")
        chunk, more = message.get("body", b""), message.get("more_body", False)
        _check_size(len(received) + len(chunk), inference)
        inference.hold(len(chunk))
        if more or received:
            received += chunk
    inference.mark_arrival()
    body = bytes(received or chunk)
    encoding = http.headers.get("content-encoding", "").lower()
    return await _inflate(body, inference) if encoding in ("gzip", "deflate") else body


def _check_size(size: int, inference: InferenceRequest) -> None:
    most_mb = inference.limits.max_body_mb
    if size > most_mb * MEGABYTE:
        raise RequestError(
            "body_too_large",
            f"The body is over the limit of {most_mb:g} MB. Send a smaller image, or raise limits.max_body_mb.",
        )


async def _inflate(body: bytes, inference: InferenceRequest) -> bytes:
    """In steps, with other requests served in between."""
    inflater, chunks, size, read = zlib.decompressobj(zlib.MAX_WBITS | 32), [], 0, 0
    with suppress(zlib.error):
        while not inflater.eof:
            piece = body[read : read + _INFLATED_AT_ONCE]
            chunk = inflater.decompress(piece, _INFLATED_AT_ONCE)
            if not piece and not chunk:
                break
            read += len(piece) - len(inflater.unconsumed_tail)
            size += len(chunk)
            _check_size(size, inference)
            inference.hold(len(chunk))
            chunks.append(chunk)
            await asyncio.sleep(0)
    if not inflater.eof:
        raise RequestError("bad_request", "The body is not what its Content-Encoding says. Send it uncompressed.")
    return b"".join(chunks)
