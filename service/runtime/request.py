"""One inference request, from its first byte to its answer. Every protocol goes through it."""

import asyncio
import time
import zlib
from contextlib import suppress
from types import TracebackType

from starlette.requests import Request

from engines.core.errors import InputError
from engines.core.payloads import EncodedImage, Options, Payload, RawFrame, Tensors
from engines.images.checks import check_payload
from engines.images.header import read_header
from service.config.schema import MEGABYTE
from service.models.registry import ServedModel
from service.runtime.budget import MemoryBudget
from service.runtime.errors import RequestError
from service.runtime.records import RequestRecord
from service.runtime.runtime import Runtime

_DECODED_BYTES_PER_PIXEL = 3
_DEEPEST_BYTES_PER_PIXEL = 8  # 16-bit RGBA, which the header's size does not rule out
_INFLATED_AT_ONCE = 256 << 10


class InferenceRequest:
    """Leave the `with` block once the reply is made: that ends the request's deadline and frees its bytes."""

    def __init__(self, request: Request) -> None:
        self.runtime: Runtime = request.app.state.runtime
        self._request = request
        self._budget: MemoryBudget = request.app.state.budget
        self._limits = self.runtime.config.limits
        self._held = 0
        self._arrived = time.monotonic()
        self._model: ServedModel | None = None
        self._ticket: RequestRecord | None = None

    def __enter__(self) -> "InferenceRequest":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._budget.give_back(self._held)
        problem = RequestError.from_input(error) if isinstance(error, InputError) else error
        now, record = time.monotonic(), self._ticket
        if record is not None:
            record.ended = now
            self.runtime.dispatcher.close(record)
            record.payload = None
        elif self._model is not None and isinstance(problem, RequestError):
            record = RequestRecord(
                self._model.name, self._arrived, now, self._model.config.priority, ended=now, problem=problem
            )
        if record is not None:
            for listener in self.runtime.listeners:
                listener(record)
            # A raised problem leads back here through its traceback; the cycle would keep the body until a collection.
            record.problem = record.result = None
        if isinstance(error, InputError):
            raise RequestError.from_input(error) from None

    def choose(self, name: str) -> ServedModel:
        self._model = self.runtime.model(name)
        return self._model

    def hold(self, size: int) -> None:
        self._budget.take(size, self._held)
        self._held += size

    async def body(self) -> bytes:
        headers = self._request.headers
        declared = int(headers.get("content-length") or 0)
        self._check_body_size(declared)
        # Counted as it comes, so that a client that only promises a large body takes nothing from the others.
        self._budget.check(declared)
        received, more = bytearray(), True
        while more:
            message = await self._request.receive()
            if message["type"] == "http.disconnect":
                raise RequestError(499, "client_left", "The client left before it had sent the body.")
            chunk, more = message.get("body", b""), message.get("more_body", False)
            self._check_body_size(len(received) + len(chunk))
            self.hold(len(chunk))
            if more or received:
                received += chunk
        self._arrived = time.monotonic()
        body = bytes(received or chunk)
        encoding = headers.get("content-encoding", "").lower()
        return await self._inflate(body) if encoding in ("gzip", "deflate") else body

    async def infer(
        self, payload: Payload, options: Options, deadline_ms: float | None, priority: int | None
    ) -> RequestRecord:
        """Returns a ticket that has its result."""
        model = self._model
        assert model is not None
        check_payload(payload, model.plan)
        deadline = self._arrived + (model.deadline_s if deadline_ms is None else deadline_ms / 1000)
        megapixels = self._hold_decoded(payload)
        record = RequestRecord(
            model.name, self._arrived, deadline, priority or model.config.priority, payload, options, megapixels
        )
        self._ticket, dispatcher = record, self.runtime.dispatcher
        settled = dispatcher.submit(record)
        if not settled.done():
            # The body has been read, so the next message can only say that the client has gone.
            departure = asyncio.ensure_future(self._request.receive())
            departure.add_done_callback(lambda _: None if settled.done() else dispatcher.abandon(record))
            try:
                await settled
            finally:
                departure.cancel()
        if record.problem is not None:
            raise record.problem
        return record

    def _check_body_size(self, size: int) -> None:
        if size > self._limits.max_body_mb * MEGABYTE:
            raise RequestError(
                413,
                "body_too_large",
                f"The body is over the limit of {self._limits.max_body_mb:g} MB. "
                "Send a smaller image, or raise limits.max_body_mb.",
            )

    async def _inflate(self, body: bytes) -> bytes:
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
                self._check_body_size(size)
                self.hold(len(chunk))
                chunks.append(chunk)
                await asyncio.sleep(0)
        if not inflater.eof:
            raise RequestError(
                400, "bad_request", "The body is not what its Content-Encoding says. Send it uncompressed."
            )
        return b"".join(chunks)

    def _hold_decoded(self, payload: Payload) -> float | None:
        """Returns the image's megapixels."""
        if isinstance(payload, Tensors):
            self.hold(sum(array.nbytes for array in payload.arrays.values()))
            return None
        header = read_header(payload.data) if isinstance(payload, EncodedImage) else payload
        pixels, most = header.width * header.height, self._limits.max_megapixels
        if pixels > most * 1e6:
            raise RequestError(
                413,
                "image_too_large",
                f"The image is {header.width}x{header.height}, over the limit of {most:g} megapixels. "
                "Scale it down, or raise limits.max_megapixels.",
            )
        is_shallow = isinstance(header, RawFrame) or header.format == "jpeg"
        self.hold(pixels * (_DECODED_BYTES_PER_PIXEL if is_shallow else _DEEPEST_BYTES_PER_PIXEL))
        return pixels / 1e6
