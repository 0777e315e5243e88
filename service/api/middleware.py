"""What every request passes: its id, the API key, the access log, and errors as JSON."""

import asyncio
import itertools
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final, NoReturn

from starlette.responses import Response
from starlette.types import Scope

from service.api.connections import PROBES
from service.api.direct_routes import DirectRoutes, Route
from service.api.error_page import error_page, wants_page
from service.api.exchanges import EXCHANGE, Exchange
from service.api.keys import ApiKey, challenge, unauthorized
from service.api.replies import error_body, error_headers, error_status, json_reply
from service.runtime.errors import RequestError

log = logging.getLogger("abreast")

DEEPSTACK_PREFIX: Final = "/v1/vision/"
KEY_STILL_OWED: Final = "abreast.key_still_owed"  # in the scope: DeepStack's clients send the key in the form

_SAFE_REQUEST_ID: Final = re.compile(rb"[A-Za-z0-9._:-]{1,64}")


class RequestMiddleware:
    def __init__(self, routes: DirectRoutes, key: ApiKey | None, access_log: bool) -> None:
        self._routes = routes
        self._key = key
        self._access_log = access_log
        self._request_ids = map(f"{secrets.token_hex(4)}-%d".encode().__mod__, itertools.count(1))

    def responder(self, exchange: Exchange) -> Callable[[], Awaitable[None]]:
        """What answers each request with this head. All that depends on the head alone is done here, once."""
        scope = {**exchange.head.scope, EXCHANGE: exchange}
        given_id = dict(scope["headers"]).get(b"x-request-id", b"")
        is_allowed = self._key is None or _check_key(self._key, scope)
        route = self._routes.find(scope) if is_allowed else _refuse_stranger
        return partial(self._respond, exchange, route, given_id if _SAFE_REQUEST_ID.fullmatch(given_id) else b"")

    async def _respond(self, exchange: Exchange, route: Route, given_id: bytes) -> None:
        began = time.monotonic() if self._access_log else 0.0
        exchange.request_id = given_id or next(self._request_ids)
        try:
            reply = await route()
        except RequestError as error:
            reply, hold_s = error_reply(error, exchange.head.scope), error.hold_s
            error.__traceback__ = None  # its frames hold the body, and lead back to the error
            if hold_s:
                await asyncio.sleep(hold_s)
        except asyncio.CancelledError:  # only by a server that will not wait, and has said so to the client
            return
        except Exception:
            request_id = exchange.request_id.decode()
            log.exception("a request failed", extra={"fields": {"request_id": request_id}})
            message = f"The server failed on this request. Its log says why, under the id {request_id}."
            reply = error_reply(RequestError("internal", message), exchange.head.scope)
        if reply is not None and not exchange.status:
            exchange.reply(reply)
        if self._access_log:
            _log_request(exchange, time.monotonic() - began)


def _log_request(exchange: Exchange, seconds: float) -> None:
    fields = {
        "request_id": exchange.request_id.decode(),
        "method": exchange.head.scope["method"],
        "path": exchange.head.scope["path"][:200],  # never the query, where a key may have been put by mistake
        "status": exchange.status,
        "ms": round(1000 * seconds, 2),
    }
    log.info("request", extra={"fields": fields})


def _check_key(key: ApiKey, scope: Scope) -> bool:
    """Whether the request may go on to its route."""
    if scope["path"] in PROBES or key.is_in(scope["headers"]):
        return True
    scope[KEY_STILL_OWED] = key
    return bool(scope["method"] == "POST" and scope["path"].startswith(DEEPSTACK_PREFIX))


def _refuse_stranger() -> NoReturn:
    raise unauthorized()


def error_reply(error: RequestError, scope: Scope) -> Response:
    body, headers = error_body(error), error_headers(error)
    if scope["path"].startswith(DEEPSTACK_PREFIX):
        body = {"success": False, **body}
    if error.code == "unauthorized":
        headers["www-authenticate"] = challenge(scope["headers"])
    if wants_page(scope):
        return error_page(str(body["error"]), error_status(error), headers)
    return json_reply(body, error_status(error), headers)
