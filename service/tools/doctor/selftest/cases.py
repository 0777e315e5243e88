"""What the self-test runs, and how a result is held against the CPU's."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from engines.core.payloads import Detections, Payload, Result, Tensors
from engines.core.plan import Artifact, Layout, Precision
from service.common.boxes import iou

# Rounding stays well inside these, and a misplaced value is off by about as much as the values are large.
VALUE_TOLERANCE = {"fp16": 0.01, "int8": 0.05}  # as a share of the largest value
SCORE_TOLERANCE = {"fp16": 0.05, "int8": 0.2}
LEAST_OVERLAP = 0.7
CONFIDENT = 0.5  # a weaker box may fall on either side of the threshold


@dataclass(frozen=True)
class Convolution:
    """One layer, of a shape for which the planner chooses these layouts, perhaps with more layers after it."""

    precision: Precision
    input_layout: Layout
    input_shape: tuple[int, int, int, int]
    output_layout: Layout
    output_channels: int
    then: Literal["constants", "SiLU", "two segments"] | None = None

    @property
    def name(self) -> str:
        shape = "x".join(map(str, self.input_shape))
        more = f" with {self.then}" if self.then else ""
        return f"{self.precision} {self.input_layout} {shape}{more} to {self.output_layout}"


def _convolutions(precision: Precision, blocked: Layout) -> tuple[Convolution, ...]:
    """No width fills its row and no channel count its block, so that all padding is put to the test."""
    return (
        Convolution(precision, "dla_hwc4", (1, 3, 7, 21), "chw16", 19),
        Convolution(precision, "dla_hwc4", (1, 1, 7, 37), "dla_linear", 3),
        Convolution(precision, "dla_hwc4", (2, 4, 7, 21), "chw16", 19),
        Convolution(precision, "dla_linear", (1, 5, 7, 21), "chw16", 19),
        Convolution(precision, blocked, (1, 45, 7, 21), "dla_linear", 3),
        Convolution(precision, blocked, (1, 45, 1, 1), "chw16", 19),  # as a classifier ends
    )


WITH_CONSTANTS = Convolution("fp16", "dla_hwc4", (1, 3, 7, 21), "chw16", 19, "constants")
WITH_SILU = Convolution("int8", "dla_hwc4", (1, 3, 7, 21), "chw16", 19, "SiLU")
# Large enough for the planner to find the return to the DLA worth its cost.
IN_SEGMENTS = (
    Convolution("fp16", "dla_hwc4", (1, 3, 23, 37), "chw16", 45, "two segments"),
    Convolution("int8", "dla_hwc4", (1, 3, 23, 37), "chw16", 45, "two segments"),
)
CONVOLUTIONS = (
    *_convolutions("fp16", "chw16"),
    *_convolutions("int8", "chw32"),
    WITH_CONSTANTS,
    WITH_SILU,
    *IN_SEGMENTS,
)


@dataclass(frozen=True)
class Case:
    """A built model, three inputs that give unlike results, and what the CPU makes of each in FP32."""

    name: str
    artifact: Artifact
    payloads: tuple[Payload, ...]
    expected: tuple[Result, ...]

    @property
    def is_detector(self) -> bool:
        return self.artifact.plan.task == "detect"

    @property
    def tolerance(self) -> float:
        return (SCORE_TOLERANCE if self.is_detector else VALUE_TOLERANCE)[self.artifact.plan.precision]


def distance(result: Result, expected: Result) -> float:
    """From 0 to 1, which is no likeness at all: the largest error of a value or of a box's score."""
    if isinstance(result, Detections) and isinstance(expected, Detections):
        return max(_score_error(result, expected), _score_error(expected, result))
    assert isinstance(result, Tensors) and isinstance(expected, Tensors)
    errors = [np.abs(result.arrays[name] - true).max() / np.abs(true).max() for name, true in expected.arrays.items()]
    worst = float(np.max(errors))
    return worst if worst < 1 else 1.0  # also for NaN


def _score_error(found: Detections, wanted: Detections) -> float:
    worst = 0.0
    for box, score, class_id in zip(wanted.boxes, wanted.scores, wanted.class_ids, strict=True):
        if score >= CONFIDENT:
            twins = (found.class_ids == class_id) & (iou(box[None], found.boxes)[0] >= LEAST_OVERLAP)
            worst = max(worst, float(np.abs(found.scores[twins] - score).min(initial=1.0)))
    return worst
