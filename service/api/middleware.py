"""What every request passes: its id, the API key, the access log, and errors as JSON."""

import asyncio
import itertools
import logging
import re
import secrets
import time

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.api.connections import PROBES
from service.api.error_page import error_page, wants_page
from service.api.keys import ApiKey, challenge, unauthorized
from service.api.replies import error_body, error_headers, error_status, json_reply
from service.runtime.errors import RequestError

log = logging.getLogger("abreast")

DEEPSTACK_PREFIX = "/v1/vision/"
KEY_STILL_OWED = "abreast.key_still_owed"  # in the scope: DeepStack's clients send the key in the form

_SAFE_REQUEST_ID = re.compile(rb"[A-Za-z0-9._:-]{1,64}")


class RequestMiddleware:
    def __init__(self, app: ASGIApp, key: ApiKey | None, access_log: bool) -> None:
        self._app = app
        self._key = key
        self._access_log = access_log
        self._request_ids = map(f"{secrets.token_hex(4)}-%d".encode().__mod__, itertools.count(1))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), 0
        request_id = dict(scope["headers"]).get(b"x-request-id")
        if request_id is None or not _SAFE_REQUEST_ID.fullmatch(request_id):
            request_id = next(self._request_ids)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", request_id),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        try:
            if self._key is not None:
                _check_key(self._key, scope)
            # The routes see a GET, and the exchange leaves out the body.
            await self._app({**scope, "method": "GET"} if scope["method"] == "HEAD" else scope, receive, send_with_id)
        except RequestError as error:
            reply, hold_s = error_reply(error, scope), error.hold_s
            error.__traceback__ = None  # its frames hold the body, and lead back to the error
            if hold_s:
                await asyncio.sleep(hold_s)
            await reply(scope, receive, send_with_id)
        except asyncio.CancelledError:  # only by a server that will not wait, and has said so to the client
            return
        except Exception:
            log.exception("a request failed", extra={"fields": {"request_id": request_id.decode()}})
            if not status:
                message = f"The server failed on this request. Its log says why, under the id {request_id.decode()}."
                await error_reply(RequestError("internal", message), scope)(scope, receive, send_with_id)
        if self._access_log:
            fields = {
                "request_id": request_id.decode(),
                "method": scope["method"],
                "path": scope["path"][:200],  # never the query, where a key may have been put by mistake
                "status": status,
                "ms": round(1000 * (time.monotonic() - began), 2),
            }
            log.info("request", extra={"fields": fields})


def _check_key(key: ApiKey, scope: Scope) -> None:
    if scope["path"] in PROBES or key.is_in(scope["headers"]):
        return
    if scope["method"] != "POST" or not scope["path"].startswith(DEEPSTACK_PREFIX):
        raise unauthorized()
    scope[KEY_STILL_OWED] = key


def error_reply(error: RequestError, scope: Scope) -> Response:
    body, headers = error_body(error), error_headers(error)
    if scope["path"].startswith(DEEPSTACK_PREFIX):
        body = {"success": False, **body}
    if error.code == "unauthorized":
        headers["www-authenticate"] = challenge(scope["headers"])
    if wants_page(scope):
        return error_page(str(body["error"]), error_status(error), headers)
    return json_reply(body, error_status(error), headers)
