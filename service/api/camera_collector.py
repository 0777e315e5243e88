"""The Prometheus metrics of the cameras and the broker."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from service.api.cameras import cameras_view
from service.api.collector import Values, counter, gauge

if TYPE_CHECKING:
    from service.cameras.registry import CameraRegistry


class CameraMetrics(Collector):
    """Not thread-safe: collect on the event loop."""

    def __init__(self, registry: "CameraRegistry") -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        view = cameras_view(self._registry)
        cameras = {(each.name,): each for each in view.cameras}
        about: Values = {(each.name, each.model, each.decoder or ""): 1 for each in view.cameras}
        yield gauge("camera_info", "The model, and the decoder in use.", "camera model decoder", about)
        up: Values = {name: each.state == "streaming" for name, each in cameras.items()}
        yield gauge("camera_up", "1 while frames come.", "camera", up)
        frames: Values = {
            (each.name, outcome): count
            for each in view.cameras
            for outcome, count in {"analysed": each.frames.analysed, **each.frames.skipped}.items()
        }
        yield counter("camera_frames", "Analysed, or skipped for this reason.", "camera outcome", frames)
        ages: Values = {name: each.age_ms and each.age_ms / 1000 for name, each in cameras.items()}
        yield gauge("camera_event_age_seconds", "The median of the last 5 s.", "camera", ages)
        for key, meaning in (
            ("reconnections", "Of the source."),
            ("events_lost", "By subscribers that were too slow."),
        ):
            yield counter(
                f"camera_{key}", meaning, "camera", {name: getattr(each, key) for name, each in cameras.items()}
            )
        if broker := view.mqtt:
            yield gauge("mqtt_connected", "1 while the broker is connected.", "", {(): broker["connected"]})
            events: Values = {(outcome,): broker[outcome] for outcome in ("published", "lost")}
            yield counter("mqtt_events", "For the broker.", "outcome", events)
