"""Why a request has no result."""

import math

from engines.core.errors import InputError

_STATUS_BY_INPUT_CODE = {"unsupported_image": 415, "image_too_large": 413}


class RequestError(Exception):
    """Becomes the reply {"error": message, "code": code}."""

    def __init__(self, status: int, code: str, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s

    @classmethod
    def from_input(cls, error: InputError) -> "RequestError":
        return cls(_STATUS_BY_INPUT_CODE.get(error.code, 400), error.code, error.message)

    @property
    def headers(self) -> dict[str, str]:
        if self.retry_after_s is None:
            return {}
        return {"retry-after": str(max(1, math.ceil(self.retry_after_s)))}


def stopping() -> RequestError:
    return RequestError(503, "stopping", "The server is stopping. Retry once it is back.", retry_after_s=1)
