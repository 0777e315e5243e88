"""From a detector's outputs to boxes in the caller's image."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from engines.core.engine import Shortlist, Slot
from engines.core.payloads import Detections, Options
from engines.core.plan import Plan
from engines.core.tensors import Array
from engines.images.fitting import FittedImage, Projection, points_in_source, projection_of
from engines.tasks.outputs import ModelOutputs
from engines.tasks.task import Postprocessor, ReplyShortcut
from engines.tasks.yolo.candidates import Candidates, from_head, from_rows
from engines.tasks.yolo.compiled_boxes import CompiledReply, detections_of
from engines.tasks.yolo.compiled_head import CompiledDecoder, CompiledGrid, CompiledHead, Query, Search
from engines.tasks.yolo.grid_reader import GridReader
from engines.tasks.yolo.head_reader import HeadReader, objectness_floor, over_floor
from engines.tasks.yolo.nms import corners, suppress
from engines.tasks.yolo.table_reader import TableReader, table_of

_NO_OVERLAP_REACHES = 2.0
_MOST_SIZES = 256


class Found(NamedTuple):
    detections: Detections
    positions: Array  # of each, for the reader
    tensors: Mapping[str, Any]  # the results in the form that the reader takes
    projection: Projection


class BoxPostprocessor(Postprocessor):
    """The compiled kernels take the heads that they cover, and NumPy the rest."""

    def __init__(self, plan: Plan, kernels: ctypes.CDLL | None) -> None:
        assert plan.image is not None
        self._plan, self._image, self._kernels = plan, plan.image, kernels
        self._whole_border = plan.decoding not in ("yolo_head", "yolo_rows")
        self._searches: dict[Slot | Shortlist, Search | None] = {}
        self._queries: dict[tuple[int, int], tuple[Options, Query]] = {}  # the latest for each size of picture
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

    def reply_shortcut(self, labels: Sequence[str]) -> ReplyShortcut | None:
        plan = self._plan
        is_from_device = not plan.tail_inputs and set(plan.results) <= set(plan.outputs)
        is_covered = plan.task == "detect" and is_from_device and len(labels) >= plan.class_count > 0
        if self._kernels is None or self._compiled is None or not is_covered:
            return None
        return partial(self._reply, self._compiled, CompiledReply(self._kernels, labels))

    def _reply(
        self, compiled: CompiledDecoder, reply: CompiledReply, fitted: FittedImage, slot: Slot, options: Options
    ) -> bytes | None:
        source = slot.shortlist or slot
        if source not in self._searches:
            self._searches[source] = compiled.bind(slot.outputs, slot.shortlist)
        if (search := self._searches[source]) is None:
            return None
        size = fitted.source_width, fitted.source_height
        options_used, query = self._queries.get(size) or (None, None)
        if query is None or options_used is not options:
            if len(self._queries) >= _MOST_SIZES:
                self._queries.clear()
            projection = projection_of(fitted, self._image, whole_border=self._whole_border)
            query = compiled.query(size, projection, options if self._plan.nms else _without_nms(options))
            self._queries[size] = options, query
        return reply.write(*search.boxes(query), *size)

    def _find(self, outputs: ModelOutputs, options: Options) -> Found:
        fitted, plan = outputs.image, self._plan
        projection = projection_of(fitted, self._image, whole_border=self._whole_border)
        size, tensors = (fitted.source_width, fitted.source_height), self._tensors(outputs)
        options = options if plan.nms else _without_nms(options)
        if self._compiled is not None and (search := self._compiled.bind(tensors, outputs.slot.shortlist)):
            positions = np.empty(self._compiled.most_boxes(options), np.int64)
            table, count = search.boxes(self._compiled.query(size, projection, options, positions))
            return Found(detections_of(table, count, *size), positions[:count], tensors, projection)
        candidates = self._candidates(outputs, tensors, options)
        kept = np.arange(min(len(candidates.scores), options.max_det))
        if plan.nms:
            kept = suppress(candidates, options.iou, options.max_det)
        boxes = points_in_source(corners(candidates.boxes[kept]), fitted, projection)
        visible = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])  # not wholly in the letterbox's border
        kept = kept[visible]
        detections = Detections(*size, boxes[visible], candidates.scores[kept], candidates.class_ids[kept])
        return Found(detections, candidates.positions[kept], tensors, projection)

    def _tensors(self, outputs: ModelOutputs) -> Mapping[str, Any]:
        return outputs.view(self._results) if isinstance(self._reader, TableReader) else outputs.buffers()

    def _candidates(self, outputs: ModelOutputs, tensors: Mapping[str, Any], options: Options) -> Candidates:
        if isinstance(self._reader, HeadReader):
            floor, picked = self.score_floor(options), outputs.slot.shortlist
            shortlist = self._reader.shortlist(tensors, floor) if picked is None else over_floor(picked, floor)
            return from_head(self._reader, shortlist, options)
        return from_rows(self._reader.rows(tensors, options.conf), options)


def _without_nms(options: Options) -> Options:
    """A model that needs none ranks every class of every box."""
    return replace(options, iou=_NO_OVERLAP_REACHES, multi_label=True)
