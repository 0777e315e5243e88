"""A request to a native route, from its query and body to the JSON of its answer."""

import time
import weakref
from functools import lru_cache
from typing import Final, NamedTuple

import orjson
from starlette.datastructures import QueryParams

from engines.core.payloads import Bytes, EncodedImage, Options, PixelFormat, RawFrame
from service.api.bodies import read_body
from service.api.exchanges import Exchange
from service.api.parameters import InferParameters, checked
from service.api.uploads import may_be_wrapped, unwrap
from service.models.served import Served
from service.runtime.errors import RequestError
from service.runtime.records import RequestRecord
from service.runtime.request import InferenceRequest
from service.runtime.runtime import Runtime

_WRAPPINGS: Final = b"multipart/form-data", b"application/json"


async def answer_image(runtime: Runtime, name: str, exchange: Exchange) -> bytes:
    with InferenceRequest(runtime) as inference:
        model = weakref.ref(inference.choose_model(name))
        deadline_ms, priority, frame, options = _settings(exchange.head.scope["query_string"], model, runtime)
        inference.prefer(deadline_ms, priority)
        body = await read_body(exchange, inference)
        # A raw frame's content cannot tell whether it is wrapped: its first pixels may spell anything.
        if exchange.head.content_type.startswith(_WRAPPINGS) if frame else may_be_wrapped(body):
            body = await _image_in(body)
        payload = RawFrame(body, *frame) if frame else EncodedImage(body)
        return _answer(await inference.run(payload, options, as_json=True))


class _Settings(NamedTuple):
    deadline_ms: float | None
    priority: int | None
    frame: tuple[int, int, PixelFormat] | None
    options: Options


@lru_cache(maxsize=64)  # a client sends the same query with every frame
def _settings(query_string: bytes, chosen: "weakref.ref[Served]", runtime: Runtime) -> _Settings:
    """By a weak reference, or the cache would keep the models that reloads have replaced."""
    model = chosen()
    assert model is not None
    if model.plan.image is None:
        remedy = model.plan.question or f"Use /v2/models/{model.name}/infer."
        raise RequestError("bad_tensor", f"{model.name} takes tensors, not an image. {remedy}")
    query = QueryParams(query_string)
    given = checked(InferParameters, {**query, "classes": query.getlist("classes")})
    frame = (given.width, given.height, given.format) if given.format and given.width and given.height else None
    return _Settings(given.deadline_ms, given.priority, frame, given.options(model, runtime.config.limits))


async def _image_in(body: Bytes) -> Bytes:
    upload = await unwrap(body)
    if upload.fields and (misplaced := upload.fields.keys() & InferParameters.model_fields.keys()):
        message = f"{min(misplaced)} is in the body, where it has no effect. Put it in the URL's query."
        raise RequestError("bad_parameter", message)
    return upload.require_image()


def _answer(record: RequestRecord) -> bytes:
    timing_ms = record.timing_ms(time.monotonic())
    return b'%b%b,"timing_ms":%b}' % (_origin(record.model, record.device), record.json[1:-1], orjson.dumps(timing_ms))


@lru_cache(maxsize=64)
def _origin(model: str, device: str) -> bytes:
    return orjson.dumps({"model": model, "device": device})[:-1] + b","
