"""The calls into the kernels that decode a head. C trusts its arguments, so every size is checked here."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_double, c_float, c_int64, c_void_p
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from engines.core.engine import Shortlist
from engines.core.payloads import Options
from engines.core.plan import GridHead, YoloHead
from engines.core.tensors import Array, TensorBuffer
from engines.images.compiled import kernel_layout, out_of_scratch
from engines.images.fitting import Projection
from engines.images.kernels import keeping_gil
from engines.tasks.yolo.candidates import wanted_classes
from engines.tasks.yolo.compiled_boxes import COLUMNS, array_type
from engines.tasks.yolo.grid_reader import GridReader
from engines.tasks.yolo.head_reader import BOX_FIELDS, BYTES_PER_LONE_READ, HeadReader, objectness_floor

# As in heads.c.
_SEARCH_CHUNK = 4096
_NO_MEMORY = -1
_QUERY = struct.Struct("3P6q3f6d")
_SHORTLIST = struct.Struct("2P3q")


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


class Search(NamedTuple):
    """A kernel that is bound to checked buffers, for any number of runs. A call takes a query and a table to fill."""

    call: Callable[[bytes, Any], int]
    call_for_one_label: Callable[[bytes, Any], int]  # keeps the GIL if that bounds the work to some microseconds
    buffers: object  # kept alive

    def boxes(self, query: "Query") -> tuple[Any, int]:
        """A table, and how many rows it has."""
        table = query.table_type()
        count = (self.call if query.multi_label else self.call_for_one_label)(query.packed, table)
        if count == _NO_MEMORY:
            raise out_of_scratch()
        if count < 0:
            raise ValueError("The shortlist has a position outside the head.")
        return table, count


class Query(NamedTuple):
    packed: bytes
    table_type: Any
    multi_label: bool
    arrays: object  # that it points to, kept alive


class CompiledDecoder(ABC):
    """From a model's outputs to detections in one call, for heads in FP16 or FP32."""

    _geometry_address = 0

    def __init__(self, library: ctypes.CDLL, tensors: Sequence[str], positions: int, classes: int) -> None:
        self._library, self._tensors, self._positions, self._classes = library, tensors, positions, classes

    def bind(self, outputs: Mapping[str, TensorBuffer], shortlist: Shortlist | None) -> Search | None:
        """None for outputs that it leaves to NumPy."""
        floats = all(outputs[name].spec.dtype in ("float16", "float32") for name in self._tensors)
        # The kernel numbers its candidates in 32 bits, and returns classes as FP32.
        if floats and 0 < self._classes < 1 << 24 and self._positions * self._classes < 1 << 32:
            return self._bind(dict(outputs), shortlist)
        return None

    def most_boxes(self, options: Options) -> int:
        return max(min(options.max_det, options.max_candidates, self._positions * self._classes), 0)

    def query(
        self, size: tuple[int, int], projection: Projection, options: Options, positions: Array | None = None
    ) -> Query:
        """For pictures of that size. `positions`, of `most_boxes` 64-bit integers, will get that of each box."""
        most, conf = self.most_boxes(options), options.conf
        wanted = None if options.classes is None else wanted_classes(options.classes, self._classes)
        packed = _QUERY.pack(
            self._geometry_address,
            0 if positions is None else positions.ctypes.data,
            0 if wanted is None else wanted.ctypes.data,
            self._positions,
            self._classes,
            options.multi_label,
            min(options.max_candidates, 1 << 32),
            most,
            BYTES_PER_LONE_READ,
            objectness_floor(conf),
            conf,
            options.iou,
            *projection,
            *size,
        )
        return Query(packed, array_type(c_float, COLUMNS * most), options.multi_label, (positions, wanted))

    @abstractmethod
    def _bind(self, outputs: Mapping[str, TensorBuffer], shortlist: Shortlist | None) -> Search: ...

    def _search_of_levels(self, kernel: str, levels: "ctypes.Array[Any]", positions: int, buffers: object) -> Search:
        if positions != self._positions:
            raise ValueError(f"The outputs have {positions} positions, and the head has {self._positions}.")
        call = partial(self._library[kernel], levels, len(levels))
        return Search(call, call, buffers)


class CompiledGrid(CompiledDecoder):
    def __init__(self, library: ctypes.CDLL, grid: GridHead, class_count: int, reader: GridReader) -> None:
        tensors = [name for level in grid.levels for name in (level.boxes, level.scores, level.objectness) if name]
        super().__init__(library, tensors, reader.position_count, class_count)
        self._grid, self._bin_values = grid, np.array(grid.bins, np.float32)
        self._bins = (len(grid.bins) or 1) if grid.formula == "distances" else 0

    def _bind(self, outputs: Mapping[str, TensorBuffer], shortlist: Shortlist | None) -> Search:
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
        return self._search_of_levels("detect_on_grid", levels, positions, outputs)


def _grid_part(buffer: TensorBuffer, shape: tuple[int, ...]) -> _Level:
    level = _Level(*kernel_layout(buffer), 1, bool(buffer.uncached))
    pixel = level.lanes * level.item
    if buffer.spec.shape != shape or _SEARCH_CHUNK % pixel or level.pitch % pixel:
        raise ValueError(f"{buffer.spec} is not {shape} in rows of whole pixels.")
    return level


class CompiledHead(CompiledDecoder):
    def __init__(self, library: ctypes.CDLL, head: YoloHead, class_count: int, reader: HeadReader) -> None:
        super().__init__(library, [level.tensor for level in head.levels], reader.geometry.shape[1], class_count)
        self._levels = [(level.tensor, len(level.anchors)) for level in head.levels]
        self._geometry = np.ascontiguousarray(reader.geometry, np.float32)
        self._geometry_address = self._geometry.ctypes.data

    def _bind(self, outputs: Mapping[str, TensorBuffer], shortlist: Shortlist | None) -> Search:
        if shortlist is not None:
            return self._bind_rows(shortlist.positions, shortlist.logits)
        levels, positions = (_Level * len(self._levels))(), 0
        for index, (name, anchors) in enumerate(self._levels):
            buffer = outputs[name]
            _, channels, height, width = buffer.spec.shape
            if channels != anchors * (BOX_FIELDS + self._classes):
                raise ValueError(f"{buffer.spec} does not hold {anchors} anchors of {self._classes} classes.")
            levels[index] = _Level(*kernel_layout(buffer), anchors, bool(buffer.uncached))
            positions += anchors * height * width
        return self._search_of_levels("detect_in_levels", levels, positions, outputs)

    def _bind_rows(self, positions: Array, logits: Array) -> Search:
        """The positions change with each run, so C checks those."""
        is_packed = positions.flags.c_contiguous and logits.flags.c_contiguous
        has_types = positions.dtype in (np.int32, np.int64) and logits.dtype in (np.float16, np.float32)
        if not (is_packed and has_types and logits.shape == (positions.size, BOX_FIELDS + self._classes)):
            raise ValueError(f"A shortlist of {positions.shape} positions cannot have {logits.shape} logits.")
        addresses = positions.ctypes.data, logits.ctypes.data
        rows = _SHORTLIST.pack(*addresses, positions.size, positions.itemsize, logits.itemsize)
        libraries = self._library, keeping_gil(self._library)
        call, keeping = (partial(each["detect_in_shortlist"], rows) for each in libraries)
        return Search(call, keeping, (positions, logits))
