"""Why a request has no result."""

import logging

from engines.core.errors import InputError

log = logging.getLogger("abreast")


class RequestError(Exception):
    """`code` is a short name for programs, and `message` names the cause and the remedy."""

    def __init__(self, code: str, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(code, message, retry_after_s)  # all of them, so that it can be pickled
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s
        self.hold_s = 0.0  # how long to keep it from a sender that would try again at once

    @classmethod
    def from_input(cls, error: InputError) -> "RequestError":
        return cls(error.code, error.message)


def as_request_error(raised: Exception) -> RequestError:
    if isinstance(raised, RequestError):
        return raised
    if isinstance(raised, InputError):
        return RequestError.from_input(raised)
    if isinstance(raised, MemoryError):
        log.error("The front ran out of memory for a request.")
        return out_of_memory()
    return RequestError("internal", "The server failed on this request. Its log says why.")


def client_left() -> RequestError:
    return RequestError("client_left", "The client left before its answer.")


def out_of_memory() -> RequestError:
    message = "The server ran out of memory for this request. Retry shortly, or send a smaller image."
    return RequestError("out_of_memory", message, retry_after_s=1)


def stopping() -> RequestError:
    return RequestError("stopping", "The server is stopping. Retry once it is back.", retry_after_s=1)
