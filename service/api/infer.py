"""The native inference routes."""

import operator
import time
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import orjson
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, create_model
from starlette.datastructures import QueryParams

from engines.core.payloads import Bytes, EncodedImage, Options, PixelFormat, RawFrame
from engines.tasks.registry import TASKS
from service.api.bodies import read_body
from service.api.exchanges import EXCHANGE
from service.api.parameters import InferParameters, checked
from service.api.replies import documented_errors
from service.api.uploads import may_be_wrapped, unwrap
from service.models.registry import ServedModel
from service.runtime.errors import RequestError
from service.runtime.records import RequestRecord
from service.runtime.request import InferenceRequest
from service.runtime.runtime import Runtime

router = APIRouter(tags=["Inference"])

_WRAPPINGS = b"multipart/form-data", b"application/json"


class ImageSize(BaseModel):
    width: int
    height: int


class Timing(BaseModel):
    queue: float = Field(description="All that is not one of the three stages.")
    preprocess: float
    infer: float = Field(description="The engine call alone.")
    postprocess: float
    total: float


class Answer(BaseModel):
    model: str = Field(examples=["yolo"])
    device: str = Field(description="The lane that ran it.", examples=["dla:0"])
    image: ImageSize
    timing_ms: Timing


_ANSWERS: dict[str, Any] = {
    name: create_model(task.reply_schema.__name__, __base__=(task.reply_schema, Answer))
    for name, task in TASKS.items()
    if task.reply_schema
}


def _documented_request() -> dict[str, Any]:
    """By hand, since the route reads its own body and query: FastAPI's way would cost as much as the decode."""
    file = {"type": "string", "format": "binary"}
    text = {"type": "string", "description": "Base64, with or without a data URL.", "examples": ["/9j/4AAQ..."]}
    parameters = []
    for name, schema in InferParameters.model_json_schema()["properties"].items():
        plain = {**schema.pop("anyOf", [{}])[0], **{key: value for key, value in schema.items() if value is not None}}
        parameters.append({"name": name, "in": "query", "description": plain.pop("description"), "schema": plain})
    content = {
        "application/octet-stream": {"schema": file},
        "multipart/form-data": {"schema": {"type": "object", "properties": {"image": file}, "required": ["image"]}},
        "application/json": {"schema": {"type": "object", "properties": {"image": text}, "required": ["image"]}},
    }
    return {"parameters": parameters, "requestBody": {"required": True, "content": content}}


@router.post(
    "/v1/models/{name:path}/infer",
    summary="Run a model on an image",
    response_model=reduce(operator.or_, _ANSWERS.values()),
    responses=documented_errors(),
    openapi_extra=_documented_request(),
)
async def infer(name: str, request: Request) -> bytes:
    """Takes a JPEG, PNG, WebP, BMP, TIFF or GIF image, or a raw frame, whatever the content type says.

    `curl --data-binary @photo.jpg 'http://127.0.0.1:8000/v1/models/yolo/infer?conf=0.4'`
    """
    with InferenceRequest(request.app.state.runtime) as inference:
        model = inference.choose_model(name)
        deadline_ms, priority, frame, options = _settings(request.scope["query_string"], model, inference.runtime)
        inference.prefer(deadline_ms, priority)
        body = await read_body(request, inference)
        # A raw frame's content cannot tell whether it is wrapped: its first pixels may spell anything.
        if request.scope[EXCHANGE].head.content_type.startswith(_WRAPPINGS) if frame else may_be_wrapped(body):
            body = await _image_in(body)
        payload = RawFrame(body, *frame) if frame else EncodedImage(body)
        return _answer(await inference.run(payload, options, as_json=True))


@router.post(
    "/v1/detect",
    summary="Detect with the default detector",
    response_model=_ANSWERS["detect"],
    responses=documented_errors(),
    openapi_extra=_documented_request(),
)
async def detect(request: Request) -> bytes:
    """The same as `/v1/models/{name}/infer` for the detector that `/v1/vision/detection` uses: by default the first."""
    return await infer(request.app.state.runtime.default_detector(), request)


class _Settings(NamedTuple):
    deadline_ms: float | None
    priority: int | None
    frame: tuple[int, int, PixelFormat] | None
    options: Options


@lru_cache(maxsize=64)  # a client sends the same query with every frame
def _settings(query_string: bytes, model: ServedModel, runtime: Runtime) -> _Settings:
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
    assert record.prepare_s is not None and record.run_s is not None and record.finish_s is not None
    # Whole microseconds, since `round` goes through decimal text.
    prepare, run, finish = int(1e6 * record.prepare_s), int(1e6 * record.run_s), int(1e6 * record.finish_s)
    total = int(1e6 * (time.monotonic() - record.arrived))
    timing_ms = {
        "queue": max(0, total - prepare - run - finish) / 1000,
        "preprocess": prepare / 1000,
        "infer": run / 1000,
        "postprocess": finish / 1000,
        "total": total / 1000,
    }
    return b'%b%b,"timing_ms":%b}' % (_origin(record.model, record.device), record.json[1:-1], orjson.dumps(timing_ms))


@lru_cache(maxsize=64)
def _origin(model: str, device: str) -> bytes:
    return orjson.dumps({"model": model, "device": device})[:-1] + b","
