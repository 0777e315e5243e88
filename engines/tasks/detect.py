"""The task `detect`: an image in, scored boxes out."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from pydantic import BaseModel, Field

from engines.core.devices import DeviceKind
from engines.core.payloads import Detections, Result
from engines.core.plan import Plan, TaskName, TensorSpec
from engines.tasks.classify import CLASS_OUTPUTS
from engines.tasks.task import Evidence, Interpretation, ModelFile, Postprocessor, ScoredClass, Task, scored_classes

if TYPE_CHECKING:
    from engines.graph.calibration import Objective
    from engines.graph.network import Network

_OUTPUTS = (TensorSpec(name="boxes", shape=(-1, 4), dtype="float32"), *CLASS_OUTPUTS)


class Detection(ScoredClass):
    box: tuple[float, float, float, float] = Field(
        description="x1, y1, x2, y2 in pixels of the upright image.", examples=[[12.5, 40.1, 220.0, 410.7]]
    )


class DetectorAnswer(BaseModel):
    detections: list[Detection] = Field(description="Best first.")


class Detect(Task):
    name: ClassVar[TaskName] = "detect"
    noun = "a detector"
    expected_outputs = "YOLO boxes with scores"
    own_settings = ("anchors", "output", "preprocess")
    reply_schema: ClassVar[type[BaseModel] | None] = DetectorAnswer
    describes_image_input = True

    def recognise(self, network: "Network", model: ModelFile, evidence: Evidence) -> Interpretation | None:
        """One search finds boxes with or without more, so tasks that add to this one search only when asked for."""
        from engines.tasks.yolo.recognition import read_detector

        asked = model.settings.task
        found = read_detector(network, model, evidence) if self.name in ("detect", asked) else None
        return found if found and asked in (None, found.task) else None

    def end_for(self, network: "Network", interpretation: Interpretation, target: DeviceKind) -> Interpretation:
        grid = interpretation.grid
        if grid is None or target == "gpu":  # it decodes every box in less time than the larger heads take to copy
            return replace(interpretation, grid=None)
        parts = ((level.boxes, level.objectness, level.scores, level.extras) for level in grid.levels)
        network.outputs = [name for names in (*parts, [interpretation.prototypes]) for name in names if name]
        network.prune()
        return replace(interpretation, decoding="grid_head")

    def calibration_objective(self, network: "Network", interpretation: Interpretation) -> "Objective":
        from engines.tasks.yolo.objective import detector_objective

        return detector_objective(network, interpretation)

    def postprocessor(self, plan: Plan, kernels: ctypes.CDLL | None) -> Postprocessor:
        from engines.tasks.yolo.postprocessing import BoxPostprocessor

        return BoxPostprocessor(plan, kernels)

    def reply(self, result: Result, labels: Sequence[str]) -> dict[str, object]:
        assert isinstance(result, Detections)
        found = scored_classes(result.class_ids, result.scores, labels)
        for entry, box in zip(found, result.boxes.astype(float).round(2).tolist(), strict=True):
            entry["box"] = box
        for key, values in self._more_fields(result).items():
            for entry, value in zip(found, values, strict=True):
                entry[key] = value
        return {"detections": found}

    def _more_fields(self, result: Result) -> dict[str, Sequence[object]]:
        """By key, a value for each detection."""
        return {}

    def output_specs(self, plan: Plan) -> Sequence[TensorSpec]:
        return _OUTPUTS
