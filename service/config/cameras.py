"""A camera's table."""

from collections.abc import Collection, Mapping

from engines.core.plan import Positive, Record
from service.config.fields import DeadlineMs, Priority, UserPath
from service.config.validation import suggest


class CameraConfig(Record):
    url: str
    user: str | None = None
    password: str | None = None
    password_file: UserPath | None = None
    model: str | None = None  # by default the first detector
    fps: Positive | None = None
    deadline_ms: DeadlineMs | None = None
    priority: Priority | None = None
    track: bool = False
    loop: bool = False


def check_cameras(cameras: Mapping[str, CameraConfig], served: Collection[str]) -> None:
    for name, camera in cameras.items():
        if camera.model is not None and camera.model not in served:
            raise ValueError(f"cameras.{name}: no model is named {camera.model!r}. {suggest(camera.model, served)}")
