"""Calls the inference routes directly.

FastAPI's layers cost more than all else in a request, and these routes use none of them: they read their own body
and query, and return a finished response. FastAPI still documents them, and serves the routes that take no body.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache, partial
from typing import NoReturn

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Scope

from service.api.exchanges import EXCHANGE, Exchange

Route = Callable[[], Awaitable[Response | bytes | None]]  # bytes are the JSON of a 200; None, where it has replied


class DirectRoutes:
    """Takes the POST routes of the routers, whose functions take `name`, where the path has one, and `request`."""

    def __init__(self, app: FastAPI, routers: Iterable[APIRouter]) -> None:
        self._app = app
        routes = (route for router in routers for route in router.routes if isinstance(route, APIRoute))
        self._routes = [route for route in routes if route.methods == {"POST"}]
        self._route_of = lru_cache(maxsize=64)(self._match)
        app.add_exception_handler(Exception, _leave_unanswered)

    def find(self, scope: Scope) -> Route:
        """It may be called for each request that has this head."""
        if scope["method"] == "POST" and (route := self._route_of(scope["path"])):
            answer, scope["path_params"] = route
            scope["app"] = self._app
            return partial(answer, Request(scope))
        return partial(self._through_fastapi, scope)

    def _match(self, path: str) -> tuple[Callable[..., Awaitable[Response | bytes]], dict[str, str]] | None:
        for route in self._routes:
            if match := route.path_regex.fullmatch(path):
                found = match.groupdict()
                return partial(route.endpoint, found["name"]) if found else route.endpoint, found
        return None

    def _through_fastapi(self, scope: Scope) -> Awaitable[None]:
        """A request starts outside a task, and FastAPI needs one."""
        exchange: Exchange = scope[EXCHANGE]
        method = "GET" if scope["method"] == "HEAD" else scope["method"]  # the exchange leaves out the body
        return asyncio.create_task(self._app({**scope, "method": method}, exchange.receive, exchange.send))


async def _leave_unanswered(request: Request, error: Exception) -> NoReturn:
    """Our middleware answers, in JSON. FastAPI would get in first with plain text."""
    raise error
