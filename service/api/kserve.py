"""The KServe v2 routes."""

import math
from collections.abc import Sequence
from importlib.metadata import version as installed_version
from typing import Any

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field

from engines.core.errors import InputError
from engines.core.payloads import Bytes, EncodedImage, Payload, Tensors
from engines.core.plan import TensorSpec
from engines.core.tensors import Array, size_bytes
from engines.images.checks import describe_tensors
from engines.tasks.task import own_output_specs
from service.api.aside import MOST_INLINE_BYTES, aside_if
from service.api.bodies import read_body
from service.api.crop_outputs import crop_arrays, image_outputs
from service.api.exchanges import EXCHANGE
from service.api.kserve_tensors import (
    DATATYPES,
    KServeRequest,
    RequestParameters,
    parse_request,
    read_inputs,
    write_output,
)
from service.api.replies import documented_errors, dump_json, json_reply
from service.api.triton_config import TritonConfig, described_tensors, triton_config
from service.api.uploads import MOST_JSON_VALUES, count_json_values
from service.config.validation import suggest
from service.models.served import Served
from service.runtime.errors import RequestError
from service.runtime.request import InferenceRequest
from service.runtime.runtime import Runtime

router = APIRouter(tags=["KServe v2"])

_HEADER_LENGTH = "inference-header-content-length"
_ONLY_VERSION = "1"
_ALL_IN_BINARY = KServeRequest.model_construct(inputs=[], parameters=RequestParameters(binary_data_output=True))
_END_BYTES = 4096
_PARSED_BYTES_PER_VALUE = 100  # a JSON value as a Python object, at worst
_MOST_INLINE_VALUES = 10_000  # about two milliseconds of parsing; writing is ten times as fast


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int] = Field(description="-1 is any length.")


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    image_outputs: list[TensorMetadata] = Field(description="What comes back for `image`, if the model takes one.")


class ModelReady(BaseModel):
    name: str
    ready: bool


class Output(TensorMetadata):
    data: list[float | bool | str | None] | None = Field(None, description="Absent where the output is binary.")
    parameters: dict[str, int] | None = None


class InferenceResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, str | int] = Field(description="The device, an image's upright size, and crops left out.")
    outputs: list[Output]


def _without_references(schema: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_without_references(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _without_references(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _without_references(value, definitions) for key, value in schema.items() if key != "$defs"}


_SCHEMA = KServeRequest.model_json_schema()
# Swagger would fill in every optional key, and binary_data_size rules `data` out.
_EXAMPLE = {"inputs": [{"name": "image", "shape": [1], "datatype": "BYTES", "data": ["AN IMAGE FILE IN BASE64"]}]}
_INFER: dict[str, Any] = {
    "response_model": InferenceResponse,
    "responses": {
        200: {"content": {"application/octet-stream": {}}, "description": "JSON, then any binary outputs."},
        **documented_errors(),
    },
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {"schema": _without_references(_SCHEMA, _SCHEMA["$defs"]), "example": _EXAMPLE}
            },
        }
    },
}
_ABOUT_A_MODEL = documented_errors(401, 404, 422, 503)


@router.get("/v2", responses=documented_errors(401))
async def server_metadata() -> ServerMetadata:
    extensions = ["binary_tensor_data", "model_configuration", "schedule_policy"]
    return ServerMetadata(name="abreast", version=installed_version("abreast"), extensions=extensions)


# The routes with a version come first, since a model's name may hold slashes.
@router.post("/v2/models/{name:path}/versions/{version}/infer", include_in_schema=False)
async def infer_version(name: str, request: Request) -> Response:
    return await infer(name, request)


@router.post("/v2/models/{name:path}/infer", **_INFER)
async def infer(name: str, request: Request) -> Response:
    """Every model takes its own tensors and gives its own outputs. An image model also takes `image` (BYTES, encoded).

    With Triton's binary tensors, `Inference-Header-Content-Length` gives the length of the JSON; with 0,
    the body is the one input.
    Each model also answers under `/versions/1`.
    """
    with InferenceRequest(request.app.state.runtime) as inference:
        _check_version(request)
        model = inference.choose_model(name)
        body = await read_body(request.scope[EXCHANGE], inference)
        json_end = _json_length(request, len(body))
        bare = _bare_payload(model, body) if not json_end and _HEADER_LENGTH in request.headers else None
        order = _ALL_IN_BINARY if bare else await _read_order(body[:json_end], model, inference)
        is_image = isinstance(bare, EncodedImage) or any(each.datatype == "BYTES" for each in order.inputs)
        specs = image_outputs(model) if is_image else own_output_specs(model.plan)
        parameters, offered = order.parameters, {spec.name: spec for spec in specs}
        wanted = {output.name: output.parameters.binary_data for output in order.outputs} or dict.fromkeys(offered)
        if unknown := wanted.keys() - offered.keys():
            message = f"{name} has no output {min(unknown)[:100]!r}. {suggest(min(unknown), offered)}."
            raise RequestError("bad_tensor", message)
        inference.prefer(parameters.timeout / 1000, parameters.priority)
        payload = bare or _payload(model, read_inputs(order.inputs, memoryview(body)[json_end:]))
        record = await inference.run(payload, parameters.options(model, inference.limits))
        result = record.result
        assert result is not None
        arrays = result.arrays if isinstance(result, Tensors) else model.task.output_arrays(result)
        if record.crops:
            arrays = arrays | crop_arrays(model, record.crops)
        written = [
            write_output(
                output,
                arrays[output].astype(offered[output].dtype, copy=False),
                parameters.binary_data_output if as_binary is None else as_binary,
            )
            for output, as_binary in wanted.items()
        ]
        size = {} if isinstance(result, Tensors) else {"width": result.width, "height": result.height}
        if record.crops:  # also for a client that asks for only some outputs
            size["crops_left_out"] = sum(crops.left_out for crops in record.crops)
        header = {
            "model_name": name,
            "model_version": _ONLY_VERSION,
            **({} if order.id is None else {"id": order.id}),
            "parameters": {"device": record.device, **size},
            "outputs": [entry for entry, _ in written],
        }
        values = sum(arrays[output].size for output, (entry, _) in zip(wanted, written, strict=True) if "data" in entry)
        text = await aside_if(values > 10 * _MOST_INLINE_VALUES, dump_json, header)
        if all("data" in entry for entry, _ in written):
            return Response(text, media_type="application/json")
        content = b"".join([text, *(binary for _, binary in written)])
        return Response(content, headers={_HEADER_LENGTH: str(len(text))}, media_type="application/octet-stream")


@router.get("/v2/models/{name:path}/ready", responses=_ABOUT_A_MODEL)
@router.get("/v2/models/{name:path}/versions/{version}/ready", include_in_schema=False)
async def model_ready(name: str, request: Request) -> ModelReady:
    runtime: Runtime = request.app.state.runtime
    _check_version(request)
    if not runtime.is_ready(runtime.model(name)):
        raise RequestError("lane_down", f"Every lane of {name} is down. See /v1/lanes.", retry_after_s=1)
    return ModelReady(name=name, ready=True)


@router.get("/v2/models/{name:path}/config", responses=_ABOUT_A_MODEL, response_model=TritonConfig)
@router.get("/v2/models/{name:path}/versions/{version}/config", include_in_schema=False)
async def model_config(name: str, request: Request) -> Response:
    """Triton's model configuration, which perf_analyzer and Ultralytics ask for. It lists the model's own tensors."""
    runtime: Runtime = request.app.state.runtime
    if "version" not in request.path_params and f"{name}/config" in runtime.models.served:
        return json_reply((await model_metadata(f"{name}/config", request)).model_dump())
    _check_version(request)
    reply = json_reply(triton_config(runtime.model(name), request.headers.get("user-agent", "")).model_dump())
    reply.headers["vary"] = "User-Agent"
    return reply


@router.get("/v2/models/{name:path}", responses=_ABOUT_A_MODEL)
@router.get("/v2/models/{name:path}/versions/{version}", include_in_schema=False)
async def model_metadata(name: str, request: Request) -> ModelMetadata:
    if name.endswith("/infer"):  # this route's name takes slashes, and so that route's path
        raise HTTPException(405, headers={"allow": "POST"})
    _check_version(request)
    model: Served = request.app.state.runtime.model(name)
    inputs, outputs = described_tensors(model)
    return ModelMetadata(
        name=name,
        versions=[_ONLY_VERSION],
        platform="abreast",
        inputs=_metadata(inputs),
        outputs=_metadata(outputs),
        image_outputs=_metadata(image_outputs(model)) if model.plan.image else [],
    )


async def _read_order(text: Bytes, model: Served, inference: InferenceRequest) -> KServeRequest:
    """Refuses more values than the model could take before any is parsed."""
    values, most = await count_json_values(text), MOST_JSON_VALUES + len(model.labels)
    if values > most and (model.plan.image is None or _states_own_shape(text, model)):
        # Nested data has up to a bracket for each side of each value.
        most += sum(math.prod(spec.shape) * (1 + len(spec.shape)) for spec in model.plan.model_inputs)
    if values > most:
        takes = "its own tensors" if model.plan.image is None else "`image` as BYTES [1], or its own tensor"
        message = f"The JSON has about {values} values, and {model.name} takes {takes}. See /v2/models/{model.name}."
        raise RequestError("bad_tensor", message)
    inference.memory.hold(_PARSED_BYTES_PER_VALUE * values)
    return await aside_if(len(text) > MOST_INLINE_BYTES or values > _MOST_INLINE_VALUES, parse_request, bytes(text))


def _states_own_shape(text: Bytes, model: Served) -> bool:
    """A tensor's shape stands before or after its data, and so near one end."""
    ends = b"".join((bytes(text[:_END_BYTES]) + bytes(text[-_END_BYTES:])).split())
    return b'"shape":' + dump_json(model.plan.model_inputs[0].shape) in ends


def _check_version(request: Request) -> None:
    if request.path_params.get("version", _ONLY_VERSION) != _ONLY_VERSION:
        raise RequestError("unknown_model", f"A model has only version {_ONLY_VERSION}. Ask for that, or for none.")


def _json_length(request: Request, body_length: int) -> int:
    stated = request.headers.get(_HEADER_LENGTH)
    if stated is None:
        return body_length
    if not (stated.isdecimal() and len(stated) < 16 and int(stated) <= body_length):
        message = (
            f"Inference-Header-Content-Length must be the length of the JSON, and the body has {body_length} bytes."
        )
        raise RequestError("bad_request", message)
    return int(stated)


def _metadata(specs: Sequence[TensorSpec]) -> list[TensorMetadata]:
    return [TensorMetadata(name=spec.name, datatype=DATATYPES[spec.dtype], shape=list(spec.shape)) for spec in specs]


def _payload(model: Served, inputs: dict[str, Array | Bytes]) -> Payload:
    arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
    own_names = {spec.name for spec in model.plan.model_inputs}
    if len(arrays) == len(inputs) and (model.plan.image is None or arrays.keys() == own_names):
        return Tensors(arrays)
    if model.plan.image is None:
        remedy = model.plan.question or f"See /v2/models/{model.name}."
        raise InputError(f"{model.name} takes numbers, not BYTES. {remedy}", "bad_tensor")
    image = inputs.get("image")
    if len(inputs) != 1 or not isinstance(image, bytes | memoryview):
        raise InputError(
            f"{model.name} takes one input. Send `image` as BYTES [1]: an encoded file. "
            f"Or send {describe_tensors(model.plan.model_inputs)}.",
            "bad_tensor",
        )
    return EncodedImage(image)


def _bare_payload(model: Served, body: Bytes) -> Payload:
    """A body with no JSON is the model's one tensor if it has that size, and else an image."""
    spec, *others = model.plan.model_inputs
    if not others and len(body) == size_bytes(spec):
        return Tensors({spec.name: np.frombuffer(body, spec.dtype).reshape(spec.shape)})
    if model.plan.image is None:
        raise InputError(
            f"With Inference-Header-Content-Length: 0 the body is a model's only input, and {len(body)} bytes came. "
            f"Send {describe_tensors(model.plan.model_inputs)}.",
            "bad_tensor",
        )
    return EncodedImage(body)
