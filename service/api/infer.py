"""The native inference routes."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from engines.core.payloads import Classes, Detections, EncodedImage, Payload, RawFrame
from service.api.parameters import InferParameters, checked
from service.api.replies import documented_errors, json_reply
from service.api.uploads import unwrap
from service.models.registry import ServedModel
from service.runtime.errors import RequestError
from service.runtime.records import RequestRecord
from service.runtime.request import InferenceRequest

router = APIRouter(tags=["Inference"])

_DEFAULTS = InferParameters()


class ImageSize(BaseModel):
    width: int
    height: int


class ScoredClass(BaseModel):
    class_id: int = Field(examples=[0])
    label: str = Field(examples=["person"])
    score: float = Field(examples=[0.91])


class Detection(ScoredClass):
    box: tuple[float, float, float, float] = Field(
        description="x1, y1, x2, y2 in pixels of the upright image.", examples=[[12.5, 40.1, 220.0, 410.7]]
    )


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


class DetectorAnswer(Answer):
    detections: list[Detection] = Field(description="Best first.")


class ClassifierAnswer(Answer):
    classes: list[ScoredClass] = Field(description="Best first.")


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
    summary="Detect or classify",
    response_model=DetectorAnswer | ClassifierAnswer,
    responses=documented_errors(),
    openapi_extra=_documented_request(),
)
async def infer(name: str, request: Request) -> Response:
    """Takes a JPEG, PNG, WebP, BMP, TIFF or GIF image, or a raw frame, whatever the content type says.

    `curl --data-binary @photo.jpg 'http://127.0.0.1:8000/v1/models/yolo/infer?conf=0.4'`
    """
    with InferenceRequest(request) as exchange:
        model = exchange.choose(name)
        if model.plan.image is None:
            raise RequestError(400, "bad_tensor", f"{name} takes tensors, not an image. Use /v2/models/{name}/infer.")
        query = _query(request)
        parameters = checked(InferParameters, query) if query else _DEFAULTS
        body = await exchange.body()
        if parameters.format is None or _is_wrapped(request):
            upload = unwrap(body)
            if misplaced := upload.fields.keys() & InferParameters.model_fields.keys():
                message = f"{min(misplaced)} is in the body, where it has no effect. Put it in the URL's query."
                raise RequestError(422, "bad_parameter", message)
            body = upload.require_image()
        options = parameters.options(model, exchange.runtime.config.limits)
        record = await exchange.infer(_payload(body, parameters), options, parameters.deadline_ms, parameters.priority)
        return json_reply(_answer(model, record))


@router.post(
    "/v1/detect",
    summary="Detect with the default detector",
    response_model=DetectorAnswer,
    responses=documented_errors(),
    openapi_extra=_documented_request(),
)
async def detect(request: Request) -> Response:
    """The same as `/v1/models/{name}/infer` for the detector that `/v1/vision/detection` uses: by default the first."""
    return await infer(request.app.state.runtime.default_detector(), request)


def _query(request: Request) -> dict[str, object]:
    if not request.scope["query_string"]:
        return {}
    query = request.query_params
    return {**query, "classes": query.getlist("classes")}


def _is_wrapped(request: Request) -> bool:
    """For a raw frame the content cannot tell: its first pixels may spell anything."""
    return request.headers.get("content-type", "").lower().startswith(("multipart/form-data", "application/json"))


def _payload(data: bytes, parameters: InferParameters) -> Payload:
    if parameters.format and parameters.width and parameters.height:
        return RawFrame(data, parameters.width, parameters.height, parameters.format)
    return EncodedImage(data)


def _answer(model: ServedModel, record: RequestRecord) -> dict[str, object]:
    result, labels = record.result, model.labels
    assert isinstance(result, Detections | Classes)
    # NumPy's own FP32 values: orjson writes them in their shortest form, with no pass to round them.
    found = [
        {"class_id": class_id, "label": labels[class_id], "score": score}
        for class_id, score in zip(result.class_ids.tolist(), result.scores, strict=True)
    ]
    if isinstance(result, Detections):
        for entry, box in zip(found, result.boxes.astype(float).round(2).tolist(), strict=True):
            entry["box"] = box
    return {
        "model": model.name,
        "device": record.device,
        "image": {"width": result.width, "height": result.height},
        "detections" if isinstance(result, Detections) else "classes": found,
        "timing_ms": record.timing_ms(time.monotonic()),
    }
