"""Why a request has no result."""

from engines.core.errors import InputError


class RequestError(Exception):
    """`code` is a short name for programs, and `message` names the cause and the remedy."""

    def __init__(self, code: str, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s

    @classmethod
    def from_input(cls, error: InputError) -> "RequestError":
        return cls(error.code, error.message)


def stopping() -> RequestError:
    return RequestError("stopping", "The server is stopping. Retry once it is back.", retry_after_s=1)
