"""The one entry to the runtime: an inference request, from its first byte to its result, whoever sent it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from types import TracebackType

from engines.core.errors import InputError
from engines.core.payloads import EncodedImage, Options, Payload, RawFrame, Tensors
from engines.images.checks import check_payload
from engines.images.header import read_header
from service.models.registry import ServedModel
from service.runtime.errors import RequestError
from service.runtime.records import RequestRecord
from service.runtime.runtime import Runtime

_DECODED_BYTES_PER_PIXEL = 3
_DEEPEST_BYTES_PER_PIXEL = 8  # 16-bit RGBA, which the header's size does not rule out


class InferenceRequest:
    """Leave the `with` block once the result is passed on: that ends the deadline, frees the bytes and counts it.

    with InferenceRequest(runtime) as inference:
        inference.choose_model("yolo")
        record = await inference.run(EncodedImage(data), Options())
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.limits = runtime.config.limits
        self._held = 0
        self._arrived = time.monotonic()
        self._model: ServedModel | None = None
        self._record: RequestRecord | None = None

    def __enter__(self) -> "InferenceRequest":
        return self

    def __exit__(self, kind: object, raised: BaseException | None, trace: TracebackType | None) -> None:
        self.runtime.budget.give_back(self._held)
        error = RequestError.from_input(raised) if isinstance(raised, InputError) else raised
        now, model, record = time.monotonic(), self._model, self._record
        if record is not None:
            record.ended = now
            self.runtime.dispatcher.close(record)
            record.payload = None
        elif model is not None and isinstance(error, RequestError):
            record = RequestRecord(model.name, self._arrived, now, model.config.priority, ended=now, error=error)
        if record is not None:
            for listener in self.runtime.listeners:
                listener(record)
            # A raised error leads back here through its traceback; the cycle would keep the body until a collection.
            record.error = record.result = None
        if model is not None:
            self.runtime.models.release(model)
        if isinstance(raised, InputError):
            raise RequestError.from_input(raised) from None

    def choose_model(self, name: str) -> ServedModel:
        self._model = self.runtime.model(name)
        self.runtime.models.acquire(self._model)
        return self._model

    def hold(self, size: int) -> None:
        """Counts these bytes against the memory budget until the request ends."""
        self.runtime.budget.take(size, self._held)
        self._held += size

    def mark_arrival(self) -> None:
        """The deadline counts from now, and not from this object's making."""
        self._arrived = time.monotonic()

    async def run(
        self,
        payload: Payload,
        options: Options,
        deadline_ms: float | None = None,
        priority: int | None = None,
        sender_leaves: Callable[[], Awaitable[object]] | None = None,
    ) -> RequestRecord:
        """Returns a record that has its result. If `sender_leaves` returns first, the work is dropped."""
        model = self._model
        assert model is not None
        check_payload(payload, model.plan)
        deadline = self._arrived + (model.deadline_s if deadline_ms is None else deadline_ms / 1000)
        megapixels = self._hold_decoded(payload)
        record = RequestRecord(
            model.name, self._arrived, deadline, priority or model.config.priority, payload, options, megapixels
        )
        self._record, dispatcher = record, self.runtime.dispatcher
        settled = dispatcher.submit(record)
        if sender_leaves is not None and not settled.done():
            departure = asyncio.ensure_future(sender_leaves())
            departure.add_done_callback(lambda _: None if settled.done() else dispatcher.abandon(record))
            try:
                await settled
            finally:
                departure.cancel()
        await settled
        if record.error is not None:
            raise record.error
        return record

    def _hold_decoded(self, payload: Payload) -> float | None:
        """Returns the image's megapixels."""
        if isinstance(payload, Tensors):
            self.hold(sum(array.nbytes for array in payload.arrays.values()))
            return None
        header = read_header(payload.data) if isinstance(payload, EncodedImage) else payload
        pixels, most = header.width * header.height, self.limits.max_megapixels
        if pixels > most * 1e6:
            raise RequestError(
                "image_too_large",
                f"The image is {header.width}x{header.height}, over the limit of {most:g} megapixels. "
                "Scale it down, or raise limits.max_megapixels.",
            )
        is_shallow = isinstance(header, RawFrame) or header.format == "jpeg"
        self.hold(pixels * (_DECODED_BYTES_PER_PIXEL if is_shallow else _DEEPEST_BYTES_PER_PIXEL))
        return pixels / 1e6
