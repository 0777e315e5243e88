"""The native inference routes."""

import operator
import time
from functools import lru_cache, reduce
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, create_model
from starlette.datastructures import QueryParams

from engines.core.payloads import Bytes, EncodedImage, Options, Payload, RawFrame
from engines.tasks.registry import TASKS
from service.api.bodies import read_body
from service.api.exchanges import EXCHANGE
from service.api.parameters import InferParameters, checked
from service.api.replies import JsonText, documented_errors, dump_json
from service.api.uploads import unwrap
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
async def infer(name: str, request: Request) -> Response:
    """Takes a JPEG, PNG, WebP, BMP, TIFF or GIF image, or a raw frame, whatever the content type says.

    `curl --data-binary @photo.jpg 'http://127.0.0.1:8000/v1/models/yolo/infer?conf=0.4'`
    """
    with InferenceRequest(request.app.state.runtime) as inference:
        model = inference.choose_model(name)
        if model.plan.image is None:
            remedy = model.plan.question or f"Use /v2/models/{name}/infer."
            raise RequestError("bad_tensor", f"{name} takes tensors, not an image. {remedy}")
        parameters, options = _settings(request.scope["query_string"], model, inference.runtime)
        inference.prefer(parameters.deadline_ms, parameters.priority)
        body = await read_body(request, inference)
        # A raw frame's content cannot tell whether it is wrapped: its first pixels may spell anything.
        if parameters.format is None or request.scope[EXCHANGE].head.content_type.startswith(_WRAPPINGS):
            body = await _image_in(body)
        return _answer(await inference.run(_payload(body, parameters), options, as_json=True))


@router.post(
    "/v1/detect",
    summary="Detect with the default detector",
    response_model=_ANSWERS["detect"],
    responses=documented_errors(),
    openapi_extra=_documented_request(),
)
async def detect(request: Request) -> Response:
    """The same as `/v1/models/{name}/infer` for the detector that `/v1/vision/detection` uses: by default the first."""
    return await infer(request.app.state.runtime.default_detector(), request)


@lru_cache(maxsize=64)  # a client sends the same query with every frame
def _settings(query_string: bytes, model: ServedModel, runtime: Runtime) -> tuple[InferParameters, Options]:
    query = QueryParams(query_string)
    parameters = checked(InferParameters, {**query, "classes": query.getlist("classes")})
    return parameters, parameters.options(model, runtime.config.limits)


async def _image_in(body: Bytes) -> Bytes:
    upload = await unwrap(body)
    if upload.fields and (misplaced := upload.fields.keys() & InferParameters.model_fields.keys()):
        message = f"{min(misplaced)} is in the body, where it has no effect. Put it in the URL's query."
        raise RequestError("bad_parameter", message)
    return upload.require_image()


def _payload(data: Bytes, parameters: InferParameters) -> Payload:
    if parameters.format and parameters.width and parameters.height:
        return RawFrame(data, parameters.width, parameters.height, parameters.format)
    return EncodedImage(data)


def _answer(record: RequestRecord) -> Response:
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
    origin = dump_json({"model": record.model, "device": record.device})
    return JsonText(b'%b,%b,"timing_ms":%b}' % (origin[:-1], record.json[1:-1], dump_json(timing_ms)))
