"""From a detector's outputs to boxes in the caller's image."""

import ctypes
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from engines.core.payloads import Detections, Options
from engines.core.plan import Plan
from engines.core.tensors import Array
from engines.images.fitting import Projection, points_in_source, projection_of
from engines.tasks.outputs import ModelOutputs
from engines.tasks.task import Postprocessor
from engines.tasks.yolo.candidates import Candidates, from_head, from_rows
from engines.tasks.yolo.compiled_head import CompiledDecoder, CompiledGrid, CompiledHead
from engines.tasks.yolo.grid_reader import GridReader
from engines.tasks.yolo.head_reader import HeadReader, objectness_floor
from engines.tasks.yolo.nms import corners, suppress
from engines.tasks.yolo.table_reader import TableReader, table_of

_NO_OVERLAP_REACHES = 2.0


class Found(NamedTuple):
    detections: Detections
    positions: Array  # of each, for the reader
    tensors: Mapping[str, Any]  # the results in the form that the reader takes
    projection: Projection


class BoxPostprocessor(Postprocessor):
    """The compiled kernels take the heads that they cover, and NumPy the rest."""

    def __init__(self, plan: Plan, kernels: ctypes.CDLL | None) -> None:
        assert plan.image is not None
        self._plan, self._image = plan, plan.image
        self._reader: HeadReader | GridReader | TableReader
        self._compiled: CompiledDecoder | None = None
        shapes = {spec.name: spec.shape for spec in plan.results}
        self._results = list(shapes)
        if plan.head is not None:
            self._reader = HeadReader(plan.head, plan.class_count, shapes)
            if kernels is not None and plan.head.formula == "yolov5" and not plan.head.skipped:
                self._compiled = CompiledHead(kernels, plan.head, plan.class_count, self._reader)
        elif plan.grid is not None:
            self._reader = GridReader(plan.grid, shapes)
            if kernels is not None:
                self._compiled = CompiledGrid(kernels, plan.grid, plan.class_count, self._reader)
        else:
            self._reader = TableReader(table_of(plan), plan.class_count, plan.image)

    def score_floor(self, options: Options) -> float:
        return objectness_floor(options.conf)

    def finish(self, outputs: ModelOutputs, options: Options) -> Detections:
        return self._find(outputs, options).detections

    def _find(self, outputs: ModelOutputs, options: Options) -> Found:
        fitted, plan = outputs.image, self._plan
        projection = projection_of(fitted, self._image, whole_border=plan.decoding not in ("yolo_head", "yolo_rows"))
        if not plan.nms:  # such a model ranks every class of every box
            options = replace(options, iou=_NO_OVERLAP_REACHES, multi_label=True)
        tensors = self._tensors(outputs)
        if self._compiled is not None and self._compiled.takes(tensors):
            found = self._compiled.detections(tensors, outputs.slot.shortlist, fitted, projection, options)
            return Found(*found, tensors, projection)
        candidates = self._candidates(outputs, tensors, options)
        kept = np.arange(min(len(candidates.scores), options.max_det))
        if plan.nms:
            kept = suppress(candidates, options.iou, options.max_det)
        boxes = points_in_source(corners(candidates.boxes[kept]), fitted, projection)
        visible = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])  # not wholly in the letterbox's border
        kept = kept[visible]
        size = fitted.source_width, fitted.source_height
        detections = Detections(*size, boxes[visible], candidates.scores[kept], candidates.class_ids[kept])
        return Found(detections, candidates.positions[kept], tensors, projection)

    def _tensors(self, outputs: ModelOutputs) -> Mapping[str, Any]:
        return outputs.view(self._results) if isinstance(self._reader, TableReader) else outputs.buffers()

    def _candidates(self, outputs: ModelOutputs, tensors: Mapping[str, Any], options: Options) -> Candidates:
        if isinstance(self._reader, HeadReader):
            shortlist = outputs.slot.shortlist or self._reader.shortlist(tensors, self.score_floor(options))
            return from_head(self._reader, shortlist, options)
        return from_rows(self._reader.rows(tensors, options.conf), options)
