"""The one entry to the runtime: an inference request, from its first byte to its result, whoever sent it."""

import asyncio
import time
from collections.abc import Awaitable
from types import TracebackType
from typing import Protocol

from engines.core.errors import InputError
from engines.core.payloads import EncodedImage, Options, Payload, RawFrame, Tensors
from engines.images.checks import check_payload
from engines.images.header import decoded_bytes, read_header
from service.config.fields import LOWEST_PRIORITY
from service.lanes.handles import handle_of, pack_options
from service.models.served import Served
from service.runtime.budget import MemoryClaim
from service.runtime.errors import RequestError, as_request_error, client_left
from service.runtime.records import REFUSAL_CODES, JobRecord, RequestRecord
from service.runtime.runtime import Runtime
from service.runtime.stages import CropChooser, StageRunner


class Signal(Protocol):
    """As much of `asyncio.Event` as a request uses."""

    def set(self) -> None: ...
    def wait(self) -> Awaitable[object]: ...


class InferenceRequest:
    """Leave the `with` block once the result is passed on: that ends the deadline, frees the bytes and counts it.

    with InferenceRequest(runtime) as inference:
        inference.choose_model("yolo")
        record = await inference.run(EncodedImage(data), Options())

    A payload is copied once into shared memory, unless it was written into `memory.new_buffer` to begin with.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.limits = runtime.config.limits
        self.memory = MemoryClaim(runtime.budget, LOWEST_PRIORITY)
        self.signal: Signal | None = None  # for a sender that has a quicker way to wait for the result
        self.source = ""  # the camera that sends it
        self.choose_crops: CropChooser | None = None  # for a pipeline, `as_json`
        self._staged: StageRunner | None = None
        self._arrived = time.monotonic()
        self._waited_s = 0.0
        self._deadline_s = self.limits.body_timeout_s
        self._model: Served | None = None
        self._record: RequestRecord | None = None
        self._abandoned = False

    def __enter__(self) -> "InferenceRequest":
        return self

    def __exit__(self, kind: object, raised: BaseException | None, trace: TracebackType | None) -> None:
        runtime, model, record = self.runtime, self._model, self._record
        # Any other exception is converted only for the count: whoever sent the request gets it as it is.
        error = as_request_error(raised) if isinstance(raised, Exception) else None
        if record is not None:
            if not record.is_settled:
                self.abandon()
            record.error = record.error or error
        elif model is not None and error is not None:
            record = RequestRecord(model.name, self._arrived, time.monotonic(), self.memory.priority)
            record.error = error
        self.memory.on_give_way = None
        self.memory.release()
        if record is not None:
            record.ended = time.monotonic() if self._record else record.deadline
            runtime.ledger.add(record)
            # A raised error leads back here through its traceback; the cycle would keep the body until a collection.
            record.error = record.result = record.on_settled = None
        if model is not None:
            runtime.models.release(model)
        if error is not None:
            if self._record is not None:
                error.message = runtime.models.with_names(error.message)
            if error.code in REFUSAL_CODES:
                error.hold_s = runtime.refusal_pacer.hold_s(self.memory.priority, time.monotonic())
            if isinstance(raised, InputError | MemoryError):
                raise error from None

    def choose_model(self, name: str) -> Served:
        """Or a pipeline. The request has its deadline and priority, unless `prefer` then gives others."""
        model = self._model = self.runtime.models.acquire(name) or self.runtime.refuse_model(name)
        self._deadline_s = model.deadline_s
        self.memory.change_priority(model.priority)
        return model

    def prefer(self, deadline_ms: float | None, priority: int | None) -> None:
        if deadline_ms:
            self._deadline_s = deadline_ms / 1000
        if priority:
            self.memory.change_priority(priority)

    def take_turn(self) -> Awaitable[None] | None:
        """Before the work of receiving a payload. None where it may go on at once."""
        turn = self.runtime.intake.enter(self.memory.priority, self._deadline_s)
        return None if turn is None else self._wait_for(turn)

    async def _wait_for(self, turn: Awaitable[None]) -> None:
        """The wait counts against the deadline."""
        await turn
        self._waited_s = time.monotonic() - self._arrived

    def mark_arrival(self, waited_s: float = 0.0) -> None:
        """The deadline counts from now, less the time for which the payload is known to have waited for the server."""
        self._arrived = time.monotonic() - max(waited_s, self._waited_s)

    def abandon(self) -> None:
        """The sender has left, so the work is dropped unless it is already running."""
        self._abandoned = True
        if self._staged is not None:
            self._staged.end(client_left())
        elif self._record is not None:
            self.runtime.dispatcher.abandon(self._record)

    async def run(self, payload: Payload, options: Options, *, as_json: bool = False) -> RequestRecord:
        """Returns a record that has its `result` or, for an image and if asked, its `json`."""
        model, memory = self._model, self.memory
        assert model is not None
        if self._abandoned:
            raise client_left()
        check_payload(payload, model.plan)
        deadline, pixels = self._arrived + self._deadline_s, 0
        record = RequestRecord(model.name, self._arrived, deadline, memory.priority, model.first.key)
        if not isinstance(payload, Tensors):
            pixels = self._expect_image(payload, model, record)
        elif model.crops:
            raise InputError(f"{model.name} is a pipeline, and cuts its crops from an image. Send one.", "bad_tensor")
        record.handle, record.memory = handle_of(payload, memory.share), memory
        record.options, record.as_json, record.source = pack_options(options), as_json, self.source
        dispatcher = self.runtime.dispatcher
        staged = StageRunner(dispatcher, model, record, pixels, self.choose_crops) if model.stages else None
        self._record, self._staged = record, staged
        first: JobRecord = record if staged is None else staged.first
        memory.on_give_way = lambda _: dispatcher.drop_unless_started(first)
        if staged is None:
            dispatcher.submit(record)
        else:
            staged.start()
        if not record.is_settled:
            signal = self.signal or asyncio.Event()
            record.on_settled = signal.set
            await signal.wait()
        if record.error is not None:
            raise record.error
        return record

    def _expect_image(self, image: EncodedImage | RawFrame, model: Served, record: RequestRecord) -> int:
        """Returns its number of pixels."""
        header = read_header(image.data) if isinstance(image, EncodedImage) else image
        pixels: int = header.width * header.height
        record.megapixels, most = pixels / 1e6, self.limits.max_megapixels
        if record.megapixels > most:
            raise RequestError(
                "image_too_large",
                f"The image is {header.width}x{header.height}, over the limit of {most:g} megapixels. "
                "Scale it down, or raise limits.max_megapixels.",
            )
        record.image_format = header.pixel_format if isinstance(header, RawFrame) else header.format
        devices = model.first.devices
        self.memory.hold_decoded(decoded_bytes(header), devices, self.runtime.decoders * len(devices))
        return pixels
