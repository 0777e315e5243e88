"""The task `detect`: an image in, scored boxes out."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel, Field

from engines.core.payloads import Detections, Result
from engines.core.plan import BuildConfig, Decoding, Plan, TensorSpec
from engines.core.tensors import Array
from engines.tasks.classify import CLASS_OUTPUTS
from engines.tasks.task import Interpretation, Postprocessor, ScoredClass, Task, scored_classes

if TYPE_CHECKING:
    from engines.graph.calibration import Objective
    from engines.graph.network import Network
    from engines.graph.partition import Cut

_OUTPUTS = (TensorSpec(name="boxes", shape=(-1, 4), dtype="float32"), *CLASS_OUTPUTS)


class Detection(ScoredClass):
    box: tuple[float, float, float, float] = Field(
        description="x1, y1, x2, y2 in pixels of the upright image.", examples=[[12.5, 40.1, 220.0, 410.7]]
    )


class DetectorAnswer(BaseModel):
    detections: list[Detection] = Field(description="Best first.")


class Detect(Task):
    name = "detect"
    noun = "a detector"
    expected_outputs = "YOLO boxes in pixels with scores"
    own_settings = ("anchors",)
    reply_schema = DetectorAnswer

    def recognise(
        self, network: "Network", build_config: BuildConfig, names: tuple[str, ...] | None, asked: bool
    ) -> Interpretation | None:
        from engines.tasks.yolo.recognition import read_detector

        return read_detector(network, build_config, names, asked)

    def cut_for_dla(
        self, network: "Network", interpretation: Interpretation, cut: Callable[["Network"], "Cut"]
    ) -> tuple["Cut", Interpretation]:
        from engines.tasks.yolo.head_search import append_decoding

        parts = cut(network)
        if not (parts.tail and interpretation.head):
            return parts, interpretation
        # The fast decoding reads the device's own buffers, and here some of the head is computed on the CPU.
        append_decoding(network, interpretation.head.levels)
        return cut(network), replace(interpretation, decoding="yolo_rows", head=None)

    def calibration_objective(self, network: "Network", interpretation: Interpretation) -> "Objective":
        from engines.graph.calibration import Objective
        from engines.tasks.yolo.head_search import append_decoding

        decoded = network.copy()
        if interpretation.head:
            append_decoding(decoded, interpretation.head.levels)
        return Objective(decoded, interpretation.image, partial(_distance, interpretation.decoding))

    def postprocessor(self, plan: Plan, kernels: ctypes.CDLL | None) -> Postprocessor:
        from engines.tasks.yolo.postprocessing import BoxPostprocessor

        return BoxPostprocessor(plan, kernels)

    def reply(self, result: Result, labels: Sequence[str]) -> dict[str, object]:
        assert isinstance(result, Detections)
        found = scored_classes(result.class_ids, result.scores, labels)
        for entry, box in zip(found, result.boxes.astype(float).round(2).tolist(), strict=True):
            entry["box"] = box
        return {"detections": found}

    def output_specs(self, plan: Plan) -> Sequence[TensorSpec]:
        return _OUTPUTS


def _distance(decoding: Decoding, result: Array, exact: Array) -> float:
    """How far the scores have moved, and the likely boxes against their own size."""
    if decoding == "yolo_columns":
        rows, true_rows = result[0].T, exact[0].T
        scores, true_scores = rows[:, 4:], true_rows[:, 4:]
    else:
        likely = np.maximum(result[0, :, 4], exact[0, :, 4]) > 0.01
        rows, true_rows = result[0, likely], exact[0, likely]
        scores, true_scores = rows[:, 4:5] * rows[:, 5:], true_rows[:, 4:5] * true_rows[:, 5:]
    shifts = (rows[:, :4] - true_rows[:, :4]) / np.maximum(np.tile(true_rows[:, 2:4], 2), 1)
    return float(np.square(scores - true_scores).sum() + np.square(shifts * true_scores.max(1)[:, None]).sum())
