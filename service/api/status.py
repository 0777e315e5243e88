"""The probes, and the routes that describe the server."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from service.api.model_views import Models, model_view, pipeline_view
from service.api.replies import documented_errors
from service.api.views import Contention, Lanes, contention_view, lane_views
from service.runtime.errors import RequestError
from service.runtime.runtime import Runtime

router = APIRouter(tags=["Status"])

_ERRORS = documented_errors(401, 503)


class Live(BaseModel):
    live: bool


class Ready(BaseModel):
    ready: bool
    lanes_down: list[str] = Field(description="Their models are served by other replicas meanwhile.")


def started_runtime(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    runtime.require_started()
    return runtime


@router.get("/v2/health/live")
async def live() -> Live:
    """Answers from the first second, also while engines are being built."""
    return Live(live=True)


@router.get("/v2/health/ready", responses=documented_errors(503))
async def ready(request: Request) -> Ready:
    """200 while every model has a warm lane."""
    runtime = started_runtime(request)
    down = [lane.device for lane in runtime.lanes.values() if lane.state != "ready"]
    if not all(map(runtime.is_ready, runtime.models.values())):
        raise RequestError("lane_down", f"{', '.join(down)} is down and starting again. See /v1/lanes.", 1)
    return Ready(ready=True, lanes_down=down)


@router.get("/v1/models", responses=_ERRORS)
async def models(request: Request) -> Models:
    runtime = started_runtime(request)
    return Models(
        models=[model_view(runtime, model) for model in runtime.models.values()],
        pipelines=[pipeline_view(runtime, pipeline) for pipeline in runtime.models.pipelines.values()],
    )


@router.get("/v1/lanes", responses=_ERRORS)
async def lanes(request: Request) -> Lanes:
    """A lane is one device and the process that drives it."""
    runtime = started_runtime(request)
    return Lanes(lanes=lane_views(runtime, runtime.snapshot()))


@router.get("/v1/contention", responses=_ERRORS)
async def contention(request: Request) -> Contention:
    """Live bandwidth, slowdowns and admission counts."""
    return contention_view(started_runtime(request))
