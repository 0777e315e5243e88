"""From a YOLO's outputs to boxes in the caller's image."""

import ctypes

from engines.core.payloads import Detections, Options
from engines.core.plan import Plan
from engines.images.fitting import boxes_in_source
from engines.tasks.outputs import ModelOutputs
from engines.tasks.task import Postprocessor
from engines.tasks.yolo.candidates import Candidates, from_columns, from_head, from_rows
from engines.tasks.yolo.compiled_head import CompiledHead
from engines.tasks.yolo.head_reader import HeadReader, objectness_floor
from engines.tasks.yolo.nms import corners, suppress


class BoxPostprocessor(Postprocessor):
    """The compiled kernel takes the heads that it covers, and NumPy the rest."""

    def __init__(self, plan: Plan, kernels: ctypes.CDLL | None) -> None:
        assert plan.image is not None
        self._plan, self._image = plan, plan.image
        self._head = self._compiled_head = None
        if plan.decoding == "yolo_head" and plan.head is not None:
            self._head = HeadReader(plan.head, plan.class_count, {spec.name: spec.shape for spec in plan.outputs})
            if kernels is not None:
                self._compiled_head = CompiledHead(kernels, plan.head, plan.class_count, self._head)

    def score_floor(self, options: Options) -> float:
        return objectness_floor(options.conf)

    def finish(self, outputs: ModelOutputs, options: Options) -> Detections:
        fitted = outputs.image
        if self._compiled_head is not None and self._compiled_head.takes(outputs.slot):
            return self._compiled_head.detections(outputs.slot, fitted, self._image, options)
        candidates = self._candidates(outputs, options)
        kept = suppress(candidates, options.iou, options.max_det)
        boxes = boxes_in_source(corners(candidates.boxes[kept]), fitted, self._image)
        visible = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])  # not wholly in the letterbox's border
        kept = kept[visible]
        size = fitted.source_width, fitted.source_height
        return Detections(*size, boxes[visible], candidates.scores[kept], candidates.class_ids[kept])

    def _candidates(self, outputs: ModelOutputs, options: Options) -> Candidates:
        if self._head is not None:
            slot = outputs.slot
            shortlist = slot.shortlist or self._head.shortlist(slot.outputs, self.score_floor(options))
            return from_head(self._head, shortlist, options)
        decode = from_rows if self._plan.decoding == "yolo_rows" else from_columns
        return decode(outputs.view_first().reshape(self._plan.results[0].shape[-2:]), options)
