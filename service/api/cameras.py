"""The routes that describe the cameras. A server that has none never imports `service.cameras`."""

from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from service.api.replies import documented_errors
from service.api.status import started_runtime
from service.config.validation import suggest
from service.runtime.errors import RequestError

if TYPE_CHECKING:
    from service.cameras.camera import Camera
    from service.cameras.registry import CameraRegistry

router = APIRouter(tags=["Cameras"])


class FrameCounts(BaseModel):
    received: int = Field(description="Those analysed, those skipped, and the few that are on their way.")
    analysed: int = Field(description="Each gave an event.")
    skipped: dict[str, int] = Field(description="By reason.", examples=[{"fps": 150, "overload": 2}])


class CameraView(BaseModel):
    name: str
    url: str = Field(description="Without its login.")
    model: str
    state: str = Field(description="connecting, streaming, down, or ended for a file that has been played.")
    decoder: str | None = Field(description="The one in use.", examples=["gstreamer (nvv4l2decoder, h264)"])
    pid: int | None
    width: int | None
    height: int | None
    source_fps: float | None
    fps: float = Field(description="Events a second, over the last 5 s.")
    age_ms: float | None = Field(description="From a frame's arrival to its event: the median of the last 5 s.")
    deadline_ms: float
    priority: int
    track: bool
    frames: FrameCounts
    last_refusal: str | None = Field(description="Why the last frame that was offered has no event, if it has none.")
    events_lost: int = Field(description="By subscribers that were too slow.")
    reconnections: int
    last_error: str | None = Field(description="Why the source last went down.")
    last_error_code: str | None = Field(examples=["password"])
    last_error_at: float | None = Field(description="In seconds since the epoch.")


class Cameras(BaseModel):
    cameras: list[CameraView]
    mqtt: dict[str, Any] | None = Field(description="The broker's state and counts of events, if there is one.")


def cameras_view(registry: "CameraRegistry | None") -> Cameras:
    if registry is None:
        return Cameras(cameras=[], mqtt=None)
    views = [_camera_view(camera, registry.events.lost(name)) for name, camera in registry.items()]
    return Cameras(cameras=views, mqtt=registry.mqtt.status.model_dump() if registry.mqtt else None)


def _camera_view(camera: "Camera", events_lost: int) -> CameraView:
    feed, analysis, (fps, age_ms) = camera.feed, camera.analysis, camera.lately()
    width, height = camera.size or (None, None)
    return CameraView(
        name=camera.name,
        url=repr(analysis.config.address),
        model=analysis.served.name,
        state=feed.state,
        decoder=feed.decoder,
        pid=feed.pid,
        width=width,
        height=height,
        source_fps=camera.source_fps and round(camera.source_fps, 2),
        fps=round(fps, 2),
        age_ms=age_ms and round(age_ms, 3),
        deadline_ms=round(1000 * analysis.deadline_s, 3),
        priority=analysis.priority,
        track=analysis.config.track,
        frames=FrameCounts(received=camera.received, analysed=camera.analysed, skipped=camera.skipped),
        last_refusal=camera.last_refusal,
        events_lost=events_lost,
        reconnections=feed.reconnections,
        last_error=feed.last_error,
        last_error_code=feed.last_error_code,
        last_error_at=feed.last_error_at,
    )


def cameras_with(request: Request, name: str) -> "CameraRegistry":
    """Raises unless it has a camera of this name."""
    registry: CameraRegistry | None = request.app.state.cameras
    if registry is not None and name in registry:
        return registry
    if name in request.app.state.runtime.config.cameras:
        started_runtime(request)
    remedy = suggest(name, registry) if registry else "Add one to the configuration"
    raise RequestError("unknown_camera", f"No camera is named {name[:100]!r}. {remedy}.")


@router.get("/v1/cameras", summary="The cameras and their counts of frames", responses=documented_errors(401, 503))
async def cameras(request: Request) -> Cameras:
    started_runtime(request)
    return cameras_view(request.app.state.cameras)


@router.get(
    "/v1/cameras/{name}/frame.jpg",
    summary="A camera's latest analysed frame",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {}}}, **documented_errors(401, 404, 503)},
)
async def latest_frame(name: str, request: Request) -> Response:
    """The header `X-Frame` has the `frame` of its event."""
    if (snapshot := await cameras_with(request, name)[name].snapshot()) is None:
        raise RequestError("no_frame", f"No frame of {name} has been analysed yet. /v1/cameras says why.", 1)
    headers = {"x-frame": str(snapshot.frame), "cache-control": "no-store"}
    return Response(snapshot.jpeg, headers=headers, media_type="image/jpeg")
