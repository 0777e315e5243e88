"""The native inference routes, as FastAPI documents them. `DirectRoutes` awaits what they return."""

import operator
from collections.abc import Awaitable
from functools import reduce
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, create_model

from engines.tasks.detect import Detection
from engines.tasks.registry import TASKS
from service.api.exchanges import EXCHANGE
from service.api.image_requests import answer_image
from service.api.parameters import InferParameters
from service.api.replies import documented_errors

router = APIRouter(tags=["Inference"])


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


class CroppedDetection(Detection):
    crops: dict[str, dict[str, Any]] | None = Field(
        None,
        description="By model, what it gives for this box as an image of its own.",
        examples=[{"resnet": {"classes": [{"class_id": 817, "label": "sports car", "score": 0.62}]}}],
    )


class PipelineAnswer(Answer):
    detections: list[CroppedDetection] = Field(description="Best first.")
    crops_left_out: dict[str, int] = Field(description="By model, the crops for which the deadline left no time.")
    crops_over_max_count: dict[str, int] = Field(description="By model, the crops beyond its `max_count`.")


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
    summary="Run a model or a pipeline on an image",
    response_model=reduce(operator.or_, [*_ANSWERS.values(), PipelineAnswer]),
    responses=documented_errors(),
    openapi_extra=_documented_request(),
)
def infer(name: str, request: Request) -> Awaitable[bytes]:
    """Takes a JPEG, PNG, WebP, BMP, TIFF or GIF image, or a raw frame, whatever the content type says.

    `curl --data-binary @photo.jpg 'http://127.0.0.1:8000/v1/models/yolo/infer?conf=0.4'`
    """
    return answer_image(request.app.state.runtime, name, request.scope[EXCHANGE])


@router.post(
    "/v1/detect",
    summary="Detect with the default detector",
    response_model=_ANSWERS["detect"],
    responses=documented_errors(),
    openapi_extra=_documented_request(),
)
def detect(request: Request) -> Awaitable[bytes]:
    """The same as `/v1/models/{name}/infer` for the detector that `/v1/vision/detection` uses: by default the first."""
    return infer(request.app.state.runtime.default_detector(), request)
