"""The DeepStack detection API, which Frigate and other recorders call."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, field_validator

from engines.core.payloads import Bytes, Detections, EncodedImage, ImageResult, Options
from engines.tasks.detect import Detect
from service.api.bodies import read_body
from service.api.exchanges import EXCHANGE
from service.api.keys import ApiKey, unauthorized
from service.api.middleware import KEY_STILL_OWED
from service.api.parameters import Share, checked
from service.api.replies import documented_errors, json_reply
from service.api.uploads import Upload, unwrap
from service.models.served import Served
from service.runtime.crops import counts_of_missing
from service.runtime.errors import RequestError
from service.runtime.request import InferenceRequest

router = APIRouter(tags=["DeepStack"], responses=documented_errors())

_DEFAULT_CONFIDENCE = 0.4  # Frigate reads no further than this


class Form(BaseModel):
    min_confidence: Share = _DEFAULT_CONFIDENCE

    @field_validator("min_confidence", mode="before")
    @classmethod
    def _as_text(cls, value: object) -> object:
        """Windows clients write numbers as their locale does, many with a decimal comma."""
        text = value[:100].decode(errors="replace") if isinstance(value, bytes) else value
        return text.replace(",", ".") if isinstance(text, str) else text


class Prediction(BaseModel):
    label: str = Field(examples=["person"])
    confidence: float = Field(examples=[0.91])
    x_min: int
    y_min: int
    x_max: int
    y_max: int
    crops: dict[str, dict[str, Any]] | None = Field(None, description="A pipeline's results for this box, by model.")


class Predictions(BaseModel):
    success: bool
    predictions: list[Prediction] = Field(description="Best first.")
    count: int
    inferenceMs: int = Field(description="On the device.")
    processMs: int = Field(description="With decoding and post-processing.")
    model: str
    device: str
    crops_left_out: dict[str, int] | None = Field(None, description="A pipeline's: by model, those it had no time for.")
    crops_over_max_count: dict[str, int] | None = None


class DetectorList(BaseModel):
    success: bool = True
    models: list[str]


class UpdateStatus(BaseModel):
    success: bool = True
    message: str = "Abreast does not look for updates."
    updateAvailable: bool = False


_FORM_SCHEMA = {
    "type": "object",
    "required": ["image"],
    "properties": {
        "image": {"type": "string", "format": "binary"},
        "min_confidence": Form.model_json_schema()["properties"]["min_confidence"],
        "api_key": {"type": "string"},
    },
}
_REQUEST = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}}}}


@router.post("/v1/vision/detection", response_model=Predictions, openapi_extra=_REQUEST)
async def detect(request: Request) -> Response:
    """Runs the model that `deepstack.model` names, else the first detector."""
    return await _detect(request, None)


@router.post("/v1/vision/custom/list", response_model=DetectorList)
async def list_detectors(request: Request) -> Response:
    """The names that `/v1/vision/custom/{name}` takes, as CodeProject.AI's clients ask for them."""
    runtime = request.app.state.runtime
    if "list" in runtime.models.served:
        return await _detect(request, "list")
    if key := request.scope.get(KEY_STILL_OWED):
        with InferenceRequest(runtime) as inference:
            await _unwrap_with_key(await read_body(request.scope[EXCHANGE], inference), key)
    names = [name for name, model in runtime.models.served.items() if isinstance(model.task, Detect)]
    return json_reply(DetectorList(models=names).model_dump())


@router.get("/v1/status/updateavailable")
async def update_available() -> UpdateStatus:
    """Blue Iris asks this to see that its server is there."""
    return UpdateStatus()


@router.post("/v1/vision/custom/{name:path}", response_model=Predictions, openapi_extra=_REQUEST)
async def detect_with(name: str, request: Request) -> Response:
    """Runs the named detector."""
    return await _detect(request, name)


async def _detect(request: Request, name: str | None) -> Response:
    with InferenceRequest(request.app.state.runtime) as inference:
        config, key = inference.runtime.config, request.scope.get(KEY_STILL_OWED)
        # Until its key is known, a request has the lowest priority and learns nothing of the models.
        model = None if key else _choose_detector(inference, name)
        upload = await _unwrap_with_key(await read_body(request.scope[EXCHANGE], inference), key)
        model = model or _choose_detector(inference, name)
        form = checked(Form, {key: value for key, value in upload.fields.items() if value != b""})
        options = Options(
            conf=form.min_confidence,
            max_det=config.deepstack.max_predictions,
            max_candidates=config.limits.max_candidates,
        )
        record = await inference.run(EncodedImage(upload.require_image()), options)
        found = record.result
        assert isinstance(found, Detections)
        corners = found.boxes.round().astype(int).tolist()
        predictions: list[dict[str, Any]] = [
            {"label": model.labels[number], "confidence": score, "x_min": x1, "y_min": y1, "x_max": x2, "y_max": y2}
            for number, score, (x1, y1, x2, y2) in zip(found.class_ids.tolist(), found.scores, corners, strict=True)
        ]
        for cropper, crops in zip(model.models[1:], record.crops, strict=True):
            for index, result in crops.answers.items():
                assert isinstance(result, ImageResult)
                predictions[index].setdefault("crops", {})[cropper.name] = cropper.task.reply(result, cropper.labels)
        stages_ms = [1000 * (each or 0) for each in (record.run_s, record.prepare_s, record.finish_s)]
        times = {"inferenceMs": round(stages_ms[0]), "processMs": round(sum(stages_ms))}
        origin = {"model": model.name, "device": record.device, **counts_of_missing(record.crops)}
        return json_reply({"success": True, "predictions": predictions, "count": len(predictions), **times, **origin})


def _choose_detector(inference: InferenceRequest, name: str | None) -> Served:
    model = inference.choose_model(inference.runtime.default_detector() if name is None else name)
    if not isinstance(model.task, Detect):
        remedy = model.plan.question or f"Use /v1/models/{model.name}/infer."
        raise RequestError("not_a_detector", f"{model.name} is no detector. {remedy}")
    return model


async def _unwrap_with_key(body: Bytes, key: ApiKey | None) -> Upload:
    if key is None:
        return await unwrap(body)
    try:
        upload = await unwrap(body)
    except RequestError:
        raise unauthorized() from None
    given = upload.fields.get("api_key")
    if not isinstance(given, bytes) or not key.matches(given):
        raise unauthorized()
    return upload
