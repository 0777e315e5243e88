"""Results in the terms of the caller's image."""

import numpy as np

from engines.core.payloads import Classes, Detections, Options
from engines.core.plan import ImageInput
from engines.core.tensors import Array
from engines.images.fitting import FittedImage, boxes_in_source
from engines.tasks.yolo.candidates import Candidates, best_first
from engines.tasks.yolo.nms import corners, suppress


def detections(candidates: Candidates, fitted: FittedImage, image: ImageInput, options: Options) -> Detections:
    kept = suppress(candidates, options.iou, options.max_det)
    boxes = boxes_in_source(corners(candidates.boxes[kept]), fitted, image)
    visible = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])  # not wholly in the letterbox's border
    kept = kept[visible]
    return Detections(
        fitted.source_width, fitted.source_height, boxes[visible], candidates.scores[kept], candidates.class_ids[kept]
    )


def classes(values: Array, fitted: FittedImage, options: Options, *, softmax: bool) -> Classes:
    """Classes whose value is not finite are left out."""
    values = values.ravel().astype(np.float32)
    class_ids = np.isfinite(values).nonzero()[0]
    scores = values[class_ids]
    if softmax and len(scores):
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    if options.classes is not None:
        wanted = np.isin(class_ids, options.classes)
        scores, class_ids = scores[wanted], class_ids[wanted]
    order = best_first(scores, options.top_k)
    return Classes(fitted.source_width, fitted.source_height, scores[order], class_ids[order])
