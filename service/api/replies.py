"""JSON replies, and how errors are written and documented."""

import math
from collections.abc import Mapping
from typing import Any

import orjson
from pydantic import BaseModel, Field
from starlette.responses import Response

from service.runtime.errors import RequestError


class Error(BaseModel):
    error: str = Field(description="What happened and what to do.")
    code: str = Field(description="A short name for programs.")
    retry_after_ms: float | None = Field(None, description="`Retry-After`, finer than whole seconds.")


_MEANINGS = {
    400: "The body is empty, damaged or malformed.",
    401: "The API key is missing or wrong.",
    404: "No such model or camera.",
    408: "The request took too long to send.",
    409: "The configuration or a model is faulty, and nothing was changed.",
    413: "The body or the image is past a limit.",
    415: "The file is of an unsupported kind.",
    422: "A parameter is wrong.",
    429: "Admission refused: `code` is queue, deadline, bandwidth, memory or connections. See `Retry-After`.",
    500: "The server or the model failed on this request. The log says why.",
    503: "The server is starting, stopping or out of memory, or the model's lanes are down.",
    504: "The request was admitted and could not be finished in time.",
}


_CODES = {
    401: "unauthorized",
    404: "unknown_model unknown_camera no_such_route",
    405: "wrong_method",
    408: "too_slow",
    409: "reload_failed",
    413: "body_too_large image_too_large request_too_large",
    415: "unsupported_image",
    422: "bad_parameter",
    429: "queue deadline bandwidth memory connections",
    499: "client_left",
    500: "internal failed",
    503: "starting stopping lane_down out_of_memory no_frame",
    504: "deadline_missed",
}
_STATUS_BY_CODE = {code: status for status, codes in _CODES.items() for code in codes.split()}


def error_status(error: RequestError) -> int:
    """Every other code is a fault of the body."""
    return _STATUS_BY_CODE.get(error.code, 400)


def error_headers(error: RequestError) -> dict[str, str]:
    return {} if error.retry_after_s is None else {"retry-after": str(max(1, math.ceil(error.retry_after_s)))}


def documented_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Those of an inference where none is named."""
    return {
        status: {"model": Error, "description": _MEANINGS[status], "content": _example(status)}
        for status in statuses or sorted(_MEANINGS.keys() - {409})
    }


def _example(status: int) -> dict[str, Any]:
    code = _CODES.get(status, "damaged_image").split()[0]
    return {"application/json": {"example": {"error": "What happened, and what to do.", "code": code}}}


def dump_json(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def json_reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dump_json(value), status, headers, "application/json")


def error_body(error: RequestError) -> dict[str, object]:
    # A message may quote a user's text, and a lone surrogate in that is not valid JSON.
    body: dict[str, object] = {"error": error.message.encode(errors="replace").decode(), "code": error.code}
    if error.retry_after_s is not None:
        body["retry_after_ms"] = round(1000 * error.retry_after_s, 1)
    return body
