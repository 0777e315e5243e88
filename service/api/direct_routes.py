"""Calls the inference routes directly.

FastAPI's layers are a quarter of the front's time for a request, and these routes use none of them: they read their
own body and query, and return a finished response. FastAPI still documents them, and serves everything else.
"""

import asyncio
from collections.abc import Callable, Iterable

from fastapi import APIRouter, FastAPI
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send


class DirectRoutes:
    """Takes the POST routes of the routers, whose functions take `request` and, where the path has one, `name`."""

    def __init__(self, app: FastAPI, routers: Iterable[APIRouter], middleware: Callable[[ASGIApp], ASGIApp]) -> None:
        self._app = app
        routes = (route for router in routers for route in router.routes if isinstance(route, APIRoute))
        self._routes = [route for route in routes if route.methods == {"POST"}]
        self._with_middleware = middleware(self._answer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST":
            for route in self._routes:
                if match := route.path_regex.fullmatch(scope["path"]):
                    scope.update(app=self._app, endpoint=route.endpoint, path_params=match.groupdict())
                    return await self._with_middleware(scope, receive, send)
        await asyncio.sleep(0)  # a request starts outside a task, and FastAPI needs one
        return await self._app(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = {"name": scope["path_params"]["name"]} if scope["path_params"] else {}
        response = await scope["endpoint"](request=Request(scope, receive), **name)
        await response(scope, receive, send)
