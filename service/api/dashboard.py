"""The pages at `/` and `/docs`: their files, and the routes that the first polls, which are no public interface."""

import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path

import orjson
import pybase64
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from service.api.cameras import cameras_view
from service.api.history import History
from service.api.model_views import model_view, pipeline_view
from service.api.parameters import checked
from service.api.replies import json_reply
from service.api.views import contention_view
from service.config.schema import MEGABYTE
from service.runtime.runtime import Runtime

_FILES = Path(__file__).with_name("dashboard_files")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILE_HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "referrer-policy": "no-referrer",
}
_PAGES = {"index.html": "/", "docs.html": "/docs"}
_SWAGGER_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:"
_SMALL_WIDTH, _LARGE_WIDTH = 640, 1280  # only two, so that all who watch share a picture's encoding
_SERVER_ID = secrets.token_hex(8)


class _Seen(BaseModel):
    """What the page already has. Counts from another server, or from before a restart, mean nothing here."""

    server: str = ""
    runs: int = Field(0, ge=0)
    seconds: int = Field(0, ge=0)


async def _news(request: Request) -> Response:
    runtime: Runtime = request.app.state.runtime
    history: History = request.app.state.history
    seen = checked(_Seen, dict(request.query_params))
    news: dict[str, object] = {"started": runtime.started}
    if runtime.started:
        runtime.ledger.flush()
        history.follow()
        if seen.server != _SERVER_ID:
            seen = _Seen()
        news |= {
            "seen": {"server": _SERVER_ID, "runs": history.runs.count, "seconds": history.seconds.count},
            "now_s": history.now_s(),
            "runs": history.runs.since(seen.runs),
            "seconds": history.seconds.since(seen.seconds),
            "models": [model_view(runtime, each).model_dump(exclude={"labels"}) for each in runtime.models.values()],
            "pipelines": [pipeline_view(runtime, each).model_dump() for each in runtime.models.pipelines.values()],
            "limits": {"max_body_bytes": MEGABYTE * runtime.config.limits.max_body_mb},
            "contention": contention_view(runtime).model_dump(mode="json"),
            **cameras_view(request.app.state.cameras).model_dump(),
        }
    return json_reply(news, headers={"cache-control": "no-store"})


async def _pictures(request: Request) -> Response:
    """For each `camera=NAME:FRAME`, its latest frame with that frame's event, unless that is the one named."""
    query, cameras = request.query_params, request.app.state.cameras or {}
    width = _LARGE_WIDTH if query.get("size") == "large" else _SMALL_WIDTH
    pictures = []
    for name, shown in dict(each.partition(":")[::2] for each in query.getlist("camera")).items():
        # One after another, so that a page takes at most one core from the cameras.
        snapshot = await cameras[name].snapshot(width) if name in cameras else None
        if snapshot is not None and str(snapshot.frame) != shown:
            jpeg = b'"%b"' % pybase64.b64encode(snapshot.jpeg)
            pictures.append({"event": orjson.Fragment(snapshot.event), "jpeg": orjson.Fragment(jpeg)})
    return json_reply({"pictures": pictures}, headers={"cache-control": "no-store"})


def _file_route(path: Path) -> Callable[[Request], Awaitable[Response]]:
    content = path.read_bytes()
    headers = _FILE_HEADERS | ({"content-security-policy": _SWAGGER_POLICY} if path.name == "docs.html" else {})

    async def send(request: Request) -> Response:
        return Response(content, headers=headers, media_type=_MEDIA_TYPES[path.suffix])

    return send


router = APIRouter(include_in_schema=False)
router.add_api_route("/dashboard/news", _news)
router.add_api_route("/dashboard/pictures", _pictures)
for _path in sorted(_FILES.iterdir()):
    if _path.suffix in _MEDIA_TYPES:
        router.add_api_route(_PAGES.get(_path.name, f"/dashboard/{_path.name}"), _file_route(_path))
