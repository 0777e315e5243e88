"""The application: its routes, and the middleware in front of them."""

from importlib.metadata import version
from types import SimpleNamespace
from typing import Any, cast

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from service.api import camera_events, cameras, dashboard, deepstack, infer, kserve, metrics, reload, status
from service.api.collector import Metrics
from service.api.connections import PROBES
from service.api.direct_routes import DirectRoutes
from service.api.history import History
from service.api.keys import ApiKey
from service.api.middleware import RequestMiddleware, error_reply
from service.runtime.errors import RequestError
from service.runtime.reloading import Reloader
from service.runtime.runtime import Runtime

_DESCRIPTION = (
    "Serves vision models abreast on a Jetson's DLA and GPU, and admits requests by the DRAM bandwidth that they "
    'share. Every error is JSON: `{"error": "what happened and what to do", "code": "short_name"}`.'
)


def create_app(runtime: Runtime, key: ApiKey | None, reloader: Reloader | None = None) -> FastAPI:
    # Swagger's files are served from here, since a robot's network often has no way out.
    app = FastAPIOffline(
        title="Abreast",
        version=version("abreast"),
        description=_DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state = cast(Any, SimpleNamespace(runtime=runtime, cameras=None))  # Starlette's own is slow to read
    app.state.metrics = Metrics(runtime)
    app.state.history = History(runtime, runtime.request_counts)
    runtime.ledger.listeners += [app.state.metrics.count, app.state.history.record]
    for module in (infer, deepstack, status, cameras, camera_events, kserve, metrics, dashboard):
        app.include_router(module.router)
    if reloader is not None:
        app.state.reloader = reloader
        app.include_router(reload.router)
    app.add_exception_handler(HTTPException, _no_such_route)
    if key is not None:
        _document_key(app)
    return app


def behind_middleware(app: FastAPI, key: ApiKey | None, access_log: bool) -> RequestMiddleware:
    return RequestMiddleware(DirectRoutes(app, (infer.router, deepstack.router, kserve.router)), key, access_log)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    code = "wrong_method" if error.status_code == 405 else "no_such_route"
    message = f"There is no route {request.method} {request.scope['path'][:200]}. The page /docs lists them."
    reply = error_reply(RequestError(code, message), request.scope)
    reply.headers.update(error.headers or {})
    return reply


def _document_key(app: FastAPI) -> None:
    describe = app.openapi

    def describe_with_key() -> dict[str, Any]:
        schema = describe()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in schema["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if path in PROBES else [{"key": []}]
        return schema

    app.openapi = describe_with_key  # type: ignore[method-assign]
