"""The calls into kernels.c that decode a head. C trusts its arguments, so every size is checked here."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from ctypes import c_double, c_float, c_int64, c_void_p

import numpy as np

from engines.core.engine import Shortlist
from engines.core.payloads import Detections, Options
from engines.core.plan import GridHead, YoloHead
from engines.core.tensors import Array, TensorBuffer
from engines.images.compiled import checked_count, kernel_layout
from engines.images.fitting import FittedImage, Projection
from engines.tasks.yolo.candidates import wanted_classes
from engines.tasks.yolo.grid_reader import GridReader
from engines.tasks.yolo.head_reader import BOX_FIELDS, BYTES_PER_LONE_READ, HeadReader, objectness_floor

_SEARCH_CHUNK = 4096  # CHUNK in kernels.c


class _Level(ctypes.Structure):
    _fields_ = (
        ("memory", c_void_p),
        *((name, c_int64) for name in ("blocks", "height", "width", "lanes", "pitch", "item", "anchors", "uncached")),
    )


class _GridLevel(ctypes.Structure):
    _fields_ = (
        *((name, _Level) for name in ("boxes", "scores", "objectness")),
        ("bin_values", c_void_p),
        ("bins", c_int64),
        ("stride", c_double),
    )


class _Query(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("geometry", "kept_positions", "wanted")),
        *((name, c_int64) for name in ("positions", "classes", "multi_label", "max_candidates", "max_det")),
        ("bytes_per_lone_read", c_int64),
        *((name, c_float) for name in ("floor", "conf", "iou")),
        *((name, c_double) for name in (*Projection._fields, "source_width", "source_height")),
    )


class CompiledDecoder(ABC):
    """From a model's outputs to detections in one call, for heads in FP16 or FP32."""

    _geometry_address: int | None = None

    def __init__(self, tensors: Sequence[str], positions: int, classes: int) -> None:
        self._tensors, self._positions, self._classes = tensors, positions, classes

    def takes(self, outputs: Mapping[str, TensorBuffer]) -> bool:
        floats = all(outputs[name].spec.dtype in ("float16", "float32") for name in self._tensors)
        # The kernel numbers its candidates in 32 bits, and returns classes as FP32.
        return floats and 0 < self._classes < 1 << 24 and self._positions * self._classes < 1 << 32

    def detections(
        self,
        outputs: Mapping[str, TensorBuffer],
        shortlist: Shortlist | None,
        fitted: FittedImage,
        projection: Projection,
        options: Options,
    ) -> tuple[Detections, Array]:
        """For outputs that it `takes`. Also gives the position of each box."""
        most = self._positions * self._classes
        max_candidates = max(min(options.max_candidates, most), 0)
        table = np.empty((max(min(options.max_det, max_candidates), 0), 6), np.float32)
        positions = np.empty(len(table), np.int64)
        wanted = None if options.classes is None else wanted_classes(options.classes, self._classes)
        query = _Query(
            *(self._geometry_address, positions.ctypes.data, None if wanted is None else wanted.ctypes.data),
            *(self._positions, self._classes, options.multi_label, max_candidates, len(table), BYTES_PER_LONE_READ),
            *(objectness_floor(options.conf), options.conf, options.iou),
            *(*projection, fitted.source_width, fitted.source_height),
        )
        table = table[: checked_count(self._search(query, outputs, shortlist, table))]
        boxes, scores, class_ids = table[:, :4].copy(), table[:, 4].copy(), table[:, 5].astype(np.intp)
        return Detections(fitted.source_width, fitted.source_height, boxes, scores, class_ids), positions[: len(table)]

    @abstractmethod
    def _search(
        self, query: _Query, outputs: Mapping[str, TensorBuffer], shortlist: Shortlist | None, table: Array
    ) -> int: ...


class CompiledGrid(CompiledDecoder):
    def __init__(self, library: ctypes.CDLL, grid: GridHead, class_count: int, reader: GridReader) -> None:
        tensors = [name for level in grid.levels for name in (level.boxes, level.scores, level.objectness) if name]
        super().__init__(tensors, reader.position_count, class_count)
        self._call = library["detect_on_grid"]
        self._call.argtypes = (c_void_p, c_void_p, c_int64, c_void_p)
        self._call.restype = c_int64
        self._grid, self._bin_values = grid, np.array(grid.bins, np.float32)
        self._bins = (len(grid.bins) or 1) if grid.formula == "distances" else 0

    def _search(
        self, query: _Query, outputs: Mapping[str, TensorBuffer], shortlist: Shortlist | None, table: Array
    ) -> int:
        levels, positions = (_GridLevel * len(self._grid.levels))(), 0
        for index, level in enumerate(self._grid.levels):
            bins, (_, _, height, width) = self._bins, outputs[level.boxes].spec.shape
            parts = [
                _grid_part(outputs[name], (1, channels, height, width)) if name else _Level()
                for name, channels in (
                    (level.boxes, 4 * bins or 4),
                    (level.scores, self._classes),
                    (level.objectness, 1),
                )
            ]
            levels[index] = _GridLevel(*parts, self._bin_values.ctypes.data, bins, level.stride)
            positions += height * width
        if positions != self._positions:
            raise ValueError(f"The outputs have {positions} positions, and the head has {self._positions}.")
        return int(self._call(ctypes.byref(query), levels, len(levels), table.ctypes.data))


def _grid_part(buffer: TensorBuffer, shape: tuple[int, ...]) -> _Level:
    level = _Level(*kernel_layout(buffer), 1, bool(buffer.uncached))
    pixel = level.lanes * level.item
    if buffer.spec.shape != shape or _SEARCH_CHUNK % pixel or level.pitch % pixel:
        raise ValueError(f"{buffer.spec} is not {shape} in rows of whole pixels.")
    return level


class CompiledHead(CompiledDecoder):
    def __init__(self, library: ctypes.CDLL, head: YoloHead, class_count: int, reader: HeadReader) -> None:
        super().__init__([level.tensor for level in head.levels], reader.geometry.shape[1], class_count)
        self._call = library["detect"]
        self._call.argtypes = (c_void_p, c_void_p, c_int64, c_void_p, c_void_p, c_int64, c_int64, c_void_p)
        self._call.restype = c_int64
        self._levels = [(level.tensor, len(level.anchors)) for level in head.levels]
        self._geometry = np.ascontiguousarray(reader.geometry, np.float32)
        self._geometry_address = self._geometry.ctypes.data

    def _search(
        self, query: _Query, outputs: Mapping[str, TensorBuffer], shortlist: Shortlist | None, table: Array
    ) -> int:
        if shortlist is None:
            levels = self._describe(outputs)
            return int(self._call(ctypes.byref(query), levels, len(levels), None, None, 0, 0, table.ctypes.data))
        return int(self._call(ctypes.byref(query), None, 0, *self._rows(shortlist), table.ctypes.data))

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

    def _rows(self, shortlist: Shortlist) -> tuple[bytes, bytes, int, int]:
        """Copies, which stay as they were checked. For so few rows, they cost less than asking for an address."""
        positions, logits = shortlist.positions.astype(np.int64), shortlist.logits
        if positions.ndim != 1 or logits.shape != (len(positions), BOX_FIELDS + self._classes):
            raise ValueError(f"A shortlist of {positions.shape} positions cannot have {logits.shape} logits.")
        if max(positions.view(np.uint64).tolist(), default=0) >= self._positions:
            raise ValueError(f"The shortlist has a position outside the head's {self._positions}.")
        logits = logits if logits.dtype == np.float16 else logits.astype(np.float32, copy=False)
        return positions.tobytes(), logits.tobytes(), logits.itemsize, len(positions)
