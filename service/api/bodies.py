"""Reads a request's body, within the limits and the memory budget."""

import asyncio
import zlib
from contextlib import suppress
from typing import Final

from engines.core.payloads import Bytes
from service.api.exchanges import Exchange
from service.config.schema import MEGABYTE
from service.runtime.errors import RequestError
from service.runtime.request import InferenceRequest

_INFLATED_AT_ONCE: Final = 256 << 10


async def read_body(exchange: Exchange, inference: InferenceRequest) -> Bytes:
    """Waits for the request's turn first, and then starts its deadline. A plain body lands in shared memory."""
    head, memory, connection = exchange.head, inference.memory, exchange.connection
    if length := head.length:
        if length > inference.limits.max_body_mb * MEGABYTE:
            raise _too_large(inference)
        memory.check(length)
    exchange.on_leaving, memory.on_give_way, inference.signal = inference.abandon, connection.interrupt, connection
    if (turn := inference.take_turn()) is not None:
        await turn
    if length is None:
        body, waited_s = await _read_chunked(exchange, inference), 0.0
    else:
        body = memory.new_buffer(length)
        waited_s = await exchange.read_into(body, memory.hold_written)
    inference.mark_arrival(waited_s)
    return await _inflate(body, inference) if head.encoding in (b"gzip", b"deflate") else body


async def _read_chunked(exchange: Exchange, inference: InferenceRequest) -> memoryview:
    received = bytearray()
    while piece := await exchange.read_piece():
        _check_size(len(received) + len(piece), inference)
        inference.memory.hold(len(piece))
        received += piece
    return memoryview(received)


def _check_size(size: int, inference: InferenceRequest) -> None:
    if size > inference.limits.max_body_mb * MEGABYTE:
        raise _too_large(inference)


def _too_large(inference: InferenceRequest) -> RequestError:
    limit = f"{inference.limits.max_body_mb:g} MB"
    message = f"The body is over the limit of {limit}. Send a smaller image, or raise limits.max_body_mb."
    return RequestError("body_too_large", message)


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
