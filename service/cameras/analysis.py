"""What a camera asks of its model, and the event that it makes of the result."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import orjson

from engines.core.errors import AbreastError
from engines.core.payloads import Options
from engines.core.plan import Plan
from engines.tasks.detect import Detect
from engines.tasks.registry import TASKS
from service.cameras.crop_memory import CropMemory
from service.cameras.frames import CameraFrame
from service.cameras.tracking import ObjectTracker, detector_conf, without_strays
from service.config.cameras import CameraConfig
from service.config.labels import class_ids
from service.config.schema import Config
from service.models.served import Served
from service.runtime.request import InferenceRequest
from service.runtime.runtime import Labels, Runtime


def model_of(name: str, config: Config, plans: Mapping[str, Plan]) -> str:
    detectors = (model for model in config.models if _finds_boxes(plans[model]))
    if (model := config.cameras[name].model or next(detectors, None)) is None:
        raise AbreastError(f"cameras.{name}: there is no detector to feed. Add one, or name a model in its table.")
    return model


def check_models(config: Config, plans: Mapping[str, Plan], labels: Labels) -> None:
    """Raises unless each camera's model can do what its table asks, which shows only once the models are built."""
    for name, camera in config.cameras.items():
        model = model_of(name, config, plans)
        first = config.pipelines[model].detector if model in config.pipelines else model
        if plans[first].image is None:
            remedy = plans[first].question or "Name an image model."
            raise AbreastError(f"cameras.{name}.model: {model} takes tensors, not an image. {remedy}")
        if camera.track and not _finds_boxes(plans[first]):
            raise AbreastError(f"cameras.{name}.track: {model} finds no boxes to track. Name a detector.")
        _class_ids(name, camera, labels[first])


def _finds_boxes(plan: Plan) -> bool:
    return isinstance(TASKS[plan.task], Detect)


def _class_ids(name: str, camera: CameraConfig, labels: Sequence[str]) -> tuple[int, ...] | None:
    return tuple(sorted(class_ids(camera.classes, labels, f"cameras.{name}.classes: the model"))) or None


class Analysis:
    """For one camera's table and one version of its model."""

    def __init__(
        self, name: str, config: CameraConfig, served: Served, runtime: Runtime, tracker: ObjectTracker
    ) -> None:
        self.config, self.served = config, served
        self.deadline_s = config.deadline_ms / 1000 if config.deadline_ms else served.deadline_s
        self.priority = config.priority or served.priority
        self._name, self._runtime = name, runtime
        self._conf = Options.conf if config.conf is None else config.conf
        self._options = Options(
            detector_conf(self._conf) if config.track else self._conf,
            classes=_class_ids(name, config, served.labels),
            max_candidates=runtime.config.limits.max_candidates,
            class_conf=0.0 if served.crops else config.conf or 0.0,
        )
        self._tracker = tracker
        self._crops = CropMemory([each.model.name for each in served.crops], self._conf, config.reclassify_s)

    async def event_of(self, frame: CameraFrame) -> tuple[bytes, dict[str, float]]:
        """The event, and its `timing_ms`. Raises RequestError."""
        is_tracked = not self.config.track

        def track(detections: list[dict[str, Any]]) -> Mapping[int, Collection[str]]:
            nonlocal is_tracked
            is_tracked = True
            self._tracker.update(detections, frame.arrived, self._conf)
            return self._crops.skips(detections, frame.arrived) if self.served.crops else {}

        with InferenceRequest(self._runtime) as inference:
            inference.choose_model(self.served.name)
            inference.prefer(1000 * self.deadline_s, self.priority)
            inference.mark_arrival(time.monotonic() - frame.arrived)
            inference.source, inference.choose_crops = self._name, None if is_tracked else track
            inference.memory.borrow(frame.buffer, frame.lend())
            record = await inference.run(frame.pixels, self._options, as_json=True)
            result = record.json
            if self.config.track:
                reply = orjson.loads(result)
                if not is_tracked:
                    track(reply["detections"])
                reply["detections"] = without_strays(reply["detections"], self._conf)
                if self.served.crops:
                    self._crops.fill(reply["detections"], frame.arrived)
                result = orjson.dumps(reply)
            timing_ms = record.timing_ms(time.monotonic())
            origin = {
                "camera": self._name,
                "frame": frame.number,
                "time": round(time.time() - timing_ms["total"] / 1000, 6),
                "age_ms": timing_ms["total"],
                "model": record.model,
                "device": record.device,
            }
            event = b'%b,%b,"timing_ms":%b}' % (orjson.dumps(origin)[:-1], result[1:-1], orjson.dumps(timing_ms))
            return event, timing_ms
