"""Precision and recall on held-out scenes: python -m training.evaluate service/models/defaults/shapes.onnx"""

import argparse
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

from training.examples import make_example
from training.scenes import Floats, Scene

CONFIDENCE = 0.25
SUPPRESSION_IOU = 0.45
MATCH_IOU = 0.5


@dataclass(frozen=True)
class Accuracy:
    shapes: int
    precision: float
    recall: float
    mean_iou: float  # of the matches


def measure(model: Path, examples: Iterable[Scene]) -> Accuracy:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    shapes, detections, matches = 0, 0, []
    for example in examples:
        boxes, class_ids = _detect(session, example)
        shapes += len(example.boxes)
        detections += len(boxes)
        # True boxes never overlap, so no detection can match two of them.
        for box, class_id in zip(example.boxes, example.class_ids, strict=True):
            best = _iou(box, boxes[class_ids == class_id]).max(initial=0)
            if best > MATCH_IOU:
                matches.append(float(best))
    found = len(matches)
    return Accuracy(shapes, found / max(detections, 1), found / shapes, sum(matches) / max(found, 1))


def _detect(session: onnxruntime.InferenceSession, example: Scene) -> tuple[Floats, Floats]:
    rows = session.run(None, {"images": example.image.transpose(2, 0, 1)[None] / np.float32(255)})[0][0]
    rows = rows[rows[:, 4] > CONFIDENCE]
    scores, class_ids = rows[:, 4] * rows[:, 5:].max(axis=1), rows[:, 5:].argmax(axis=1)
    corners, sizes = rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]
    rectangles = np.hstack([corners, sizes]).tolist()
    kept = list(cv2.dnn.NMSBoxesBatched(rectangles, scores, class_ids, CONFIDENCE, SUPPRESSION_IOU))
    return np.hstack([corners, corners + sizes])[kept], class_ids[kept]


def _iou(box: Floats, others: Floats) -> Floats:
    common = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(axis=1)
    return np.asarray(common / ((box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - common))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--scenes", type=int, default=1000)
    options = parser.parse_args()
    print(measure(options.model, map(make_example, range(options.scenes))))


if __name__ == "__main__":
    main()
