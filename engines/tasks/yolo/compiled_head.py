"""The call into kernels.c that decodes a head. C trusts its arguments, so every size is checked here."""

import ctypes
from collections.abc import Mapping
from ctypes import c_double, c_float, c_int64, c_void_p

import numpy as np

from engines.core.engine import Shortlist, Slot
from engines.core.payloads import Detections, Options
from engines.core.plan import ImageInput, YoloHead
from engines.core.tensors import Array, TensorBuffer
from engines.images.compiled import checked_count, kernel_layout
from engines.images.fitting import FittedImage, letterbox_of
from engines.tasks.yolo.candidates import wanted_classes
from engines.tasks.yolo.head_reader import BOX_FIELDS, BYTES_PER_LONE_READ, HeadReader, objectness_floor


class _Level(ctypes.Structure):
    _fields_ = (
        ("memory", c_void_p),
        *((name, c_int64) for name in ("blocks", "height", "width", "lanes", "pitch", "item", "anchors", "uncached")),
    )


class _Query(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("geometry", "wanted")),
        *((name, c_int64) for name in ("positions", "classes", "multi_label", "max_candidates", "max_det")),
        ("bytes_per_lone_read", c_int64),
        *((name, c_float) for name in ("floor", "conf", "iou")),
        *((name, c_double) for name in ("scale", "border_x", "border_y", "source_width", "source_height")),
    )


class CompiledHead:
    """From a slot to detections in one call, for heads in FP16 or FP32."""

    def __init__(self, library: ctypes.CDLL, head: YoloHead, class_count: int, reader: HeadReader) -> None:
        self._call = library["detect"]
        self._call.argtypes = (c_void_p, c_void_p, c_int64, c_void_p, c_void_p, c_int64, c_void_p)
        self._call.restype = c_int64
        self._levels = [(level.tensor, len(level.anchors)) for level in head.levels]
        self._classes = class_count
        self._geometry = np.ascontiguousarray(reader.geometry, np.float32)
        self._geometry_address, self._positions = self._geometry.ctypes.data, self._geometry.shape[1]

    def takes(self, slot: Slot) -> bool:
        floats = all(slot.outputs[name].spec.dtype in ("float16", "float32") for name, _ in self._levels)
        # The kernel numbers its candidates in 32 bits, and returns classes as FP32.
        return floats and 0 < self._classes < 1 << 24 and self._positions * self._classes < 1 << 32

    def detections(self, slot: Slot, fitted: FittedImage, image: ImageInput, options: Options) -> Detections:
        """For a slot that it `takes`."""
        most = self._positions * self._classes
        max_candidates = max(min(options.max_candidates, most), 0)
        table = np.empty((max(min(options.max_det, max_candidates), 0), 6), np.float32)
        wanted = None if options.classes is None else wanted_classes(options.classes, self._classes)
        query = _Query(
            *(self._geometry_address, None if wanted is None else wanted.ctypes.data, self._positions, self._classes),
            *(options.multi_label, max_candidates, len(table), BYTES_PER_LONE_READ),
            *(objectness_floor(options.conf), options.conf, options.iou),
            *(*letterbox_of(fitted, image), fitted.source_width, fitted.source_height),
        )
        if slot.shortlist is None:
            levels = self._describe(slot.outputs)
            count = self._call(ctypes.byref(query), levels, len(levels), None, None, 0, table.ctypes.data)
        else:
            positions, logits = self._rows(slot.shortlist)
            rows = (positions.ctypes.data, logits.ctypes.data, len(positions))
            count = self._call(ctypes.byref(query), None, 0, *rows, table.ctypes.data)
        table = table[: checked_count(count)]
        boxes, scores, class_ids = table[:, :4].copy(), table[:, 4].copy(), table[:, 5].astype(np.intp)
        return Detections(fitted.source_width, fitted.source_height, boxes, scores, class_ids)

    def _describe(self, outputs: Mapping[str, TensorBuffer]) -> "ctypes.Array[_Level]":
        levels, positions = (_Level * len(self._levels))(), 0
        for index, (name, anchors) in enumerate(self._levels):
            buffer = outputs[name]
            _, channels, height, width = buffer.spec.shape
            if channels != anchors * (BOX_FIELDS + self._classes):
                raise ValueError(f"{buffer.spec} does not hold {anchors} anchors of {self._classes} classes.")
            levels[index] = _Level(*kernel_layout(buffer), anchors, bool(buffer.uncached))
            positions += anchors * height * width
        if positions != self._positions:
            raise ValueError(f"The outputs have {positions} positions, and the head has {self._positions}.")
        return levels

    def _rows(self, shortlist: Shortlist) -> tuple[Array, Array]:
        positions = np.array(shortlist.positions, np.int64)  # a copy, so that it stays as it was checked
        logits = np.require(shortlist.logits, np.float32, ("C", "A"))
        if positions.ndim != 1 or logits.shape != (len(positions), BOX_FIELDS + self._classes):
            raise ValueError(f"A shortlist of {positions.shape} positions cannot have {logits.shape} logits.")
        if positions.view(np.uint64).max(initial=0) >= self._positions:
            raise ValueError(f"The shortlist has a position outside the head's {self._positions}.")
        return positions, logits
