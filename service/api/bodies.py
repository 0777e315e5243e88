"""Reads a request's body, within the limits and the memory budget."""

import asyncio
import zlib
from contextlib import suppress

from starlette.requests import Request

from engines.core.payloads import Bytes
from service.api.connections import SENDER, Sender
from service.config.schema import MEGABYTE
from service.runtime.errors import RequestError, client_left
from service.runtime.request import InferenceRequest

_INFLATED_AT_ONCE = 256 << 10


async def read_body(http: Request, inference: InferenceRequest) -> Bytes:
    """Waits for the request's turn first, and then starts its deadline. A plain body lands in shared memory."""
    sender: Sender = http.scope[SENDER]
    _check_size(sender.length or 0, inference)
    inference.memory.check(sender.length or 0)
    sender.on_leaving, inference.memory.on_give_way = inference.abandon, sender.interrupt
    await inference.take_turn()
    body = await (_read_chunked(http, inference) if sender.length is None else _read_whole(sender, inference))
    inference.mark_arrival()
    encoding = dict(http.scope["headers"]).get(b"content-encoding", b"").lower()
    return await _inflate(body, inference) if encoding in (b"gzip", b"deflate") else body


async def _read_whole(sender: Sender, inference: InferenceRequest) -> memoryview:
    buffer, held = inference.memory.new_buffer(sender.length or 0), 0

    def hold(received: int) -> None:
        """As it comes, so that a client that only promises a large body takes no fresh memory from the others."""
        nonlocal held
        if (size := min(max(received, buffer.resident), len(buffer.view))) > held:
            inference.memory.hold(size - held)
            held = size

    await sender.read_into(buffer.view, hold)
    return buffer.view


async def _read_chunked(http: Request, inference: InferenceRequest) -> memoryview:
    received, more = bytearray(), True
    while more:
        message = await http.receive()
        if message["type"] == "http.disconnect":
            raise client_left()
        chunk, more = message.get("body", b""), message.get("more_body", False)
        _check_size(len(received) + len(chunk), inference)
        inference.memory.hold(len(chunk))
        received += chunk
    return memoryview(received)


def _check_size(size: int, inference: InferenceRequest) -> None:
    most_mb = inference.limits.max_body_mb
    if size > most_mb * MEGABYTE:
        raise RequestError(
            "body_too_large",
            f"The body is over the limit of {most_mb:g} MB. Send a smaller image, or raise limits.max_body_mb.",
        )


async def _inflate(body: Bytes, inference: InferenceRequest) -> bytes:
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
            inference.memory.hold(len(chunk))
            chunks.append(chunk)
            await asyncio.sleep(0)
    if not inflater.eof:
        raise RequestError("bad_request", "The body is not what its Content-Encoding says. Send it uncompressed.")
    return b"".join(chunks)
