"""The rows of a YOLO head whose objectness passes a floor, read from the device's own layout."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from engines.core.engine import Shortlist
from engines.core.plan import YoloHead, YoloLevel
from engines.core.tensors import Array, TensorBuffer
from engines.images.memory import scratch

OBJECTNESS = 4
BOX_FIELDS = 5

# An assumption, not yet measured on a Jetson: a lone uncached read takes as long as this many bytes of a bulk copy.
BYTES_PER_LONE_READ = 256


def objectness_floor(conf: float) -> float:
    """A logit a little under that of `conf`. A score is at most its objectness, so nothing at or under it can pass."""
    if not 0 < conf < 1:
        return -math.inf if conf <= 0 else math.inf
    return math.log(conf / (1 - conf)) - 1e-3


def over_floor(rows: Shortlist, floor: float) -> Shortlist:
    passing = rows.logits[:, OBJECTNESS].astype(np.float32) > floor
    return Shortlist(rows.positions[passing], rows.logits[passing])


def sigmoid(logits: Array) -> Array:
    values: Array = 1 / (1 + np.exp(-logits))
    return values


class HeadReader:
    def __init__(self, head: YoloHead, class_count: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._levels = head.levels
        self._darknet = head.formula == "darknet"
        self.classes = slice(BOX_FIELDS + head.skipped, BOX_FIELDS + head.skipped + class_count)
        self._fields = self.classes.stop
        tables = [_geometry(level, *shapes[level.tensor][2:]) for level in head.levels]
        self._starts = np.cumsum([0] + [len(table) for table in tables]).tolist()
        self.geometry = np.concatenate(tables).T.copy()

    def shortlist(self, outputs: Mapping[str, TensorBuffer], floor: float) -> Shortlist:
        positions, logits = [np.empty(0, np.intp)], [np.empty((0, self._fields), np.float32)]
        for level, start in zip(self._levels, self._starts, strict=False):
            buffer = outputs[level.tensor]
            found = _passing(buffer, self._fields, floor)
            if len(found):
                positions.append(found + start)
                logits.append(gather(buffer, self._fields, found))
        return Shortlist(np.concatenate(positions), np.concatenate(logits, dtype=np.float32))

    def boxes(self, positions: Array, logits: Array) -> Array:
        """Centre x, centre y, width and height in the model's input, from the first four logits of each row."""
        geometry = self.geometry.take(positions, axis=1)
        boxes = sigmoid(np.ascontiguousarray(logits.T))  # a field a row, since NumPy is slow on rows of two
        if self._darknet:  # (sigmoid + cell) * stride and exp * anchor, in the terms of YOLOv5's geometry
            boxes[:2] = boxes[:2] / 2 + 0.25
            boxes[2:] = np.exp(logits.T[2:]) / 4
        else:
            boxes[2:] *= boxes[2:]
        boxes *= geometry[:4]
        boxes[:2] += geometry[4:]
        return boxes.T


def passing_cells(buffer: TensorBuffer, floor: float) -> Array:
    """At least the cells in which any channel is over the floor."""
    spec = buffer.spec
    compare, bits, bound = _comparison(spec.dtype, floor / (spec.scale or 1))
    passing = np.zeros(spec.shape[2:], np.bool_)
    for index, block in enumerate(buffer.blocks[0].view(bits)):
        lanes = (block.copy() if buffer.uncached else block)[..., : spec.shape[1] - index * block.shape[2]]
        passing |= compare(lanes, bound).any(axis=2)
    return passing.ravel().nonzero()[0]


def _passing(buffer: TensorBuffer, fields: int, floor: float) -> Array:
    """Positions within one level. Only the blocks that hold objectness are read."""
    spec = buffer.spec
    compare, bits, bound = _comparison(spec.dtype, floor / (spec.scale or 1))
    blocks = buffer.blocks[0].view(bits)
    objectness = np.empty((spec.shape[1] // fields, *spec.shape[2:]), bits)
    for anchor in range(len(objectness)):
        index, lane = divmod(anchor * fields + OBJECTNESS, blocks.shape[3])
        objectness[anchor] = (blocks[index].copy() if buffer.uncached else blocks[index])[..., lane]
    positions: Array = compare(objectness.ravel(), bound).nonzero()[0]
    return positions


@lru_cache(maxsize=64)
def _comparison(dtype: str, floor: float) -> tuple[np.ufunc, str, float]:
    """An operator, a type to view stored values as, and a bound, which at least all values over the floor pass."""
    if dtype == "int8":
        return np.greater_equal, dtype, math.ceil(min(max(floor, -128), 127))
    if dtype == "float16":
        # NumPy compares FP16 slowly, but their bits are ordered too: rising if positive, falling if negative.
        bits = int(np.float16(floor).view(np.uint16))
        return (np.less_equal, "uint16", bits) if bits & 0x8000 else (np.greater_equal, "int16", bits)
    return np.greater, dtype, floor


def gather(buffer: TensorBuffer, fields: int, positions: Array) -> Array:
    """Real logits, a row for each position. The lanes of a pixel move together, as one vector."""
    blocks = buffer.blocks
    lanes, item = blocks.shape[-1], blocks.itemsize
    first_vectors, first_lanes, steps = _addresses(blocks.shape, blocks.strides, buffer.spec.shape[1], fields)
    wanted = first_vectors.take(positions)[:, None] + steps
    vector = f"V{lanes * item}"
    # Clipping only affects vectors past the end of the last anchor's fields.
    if buffer.uncached and wanted.size * BYTES_PER_LONE_READ > buffer.memory.size:
        with scratch(buffer.memory.shape) as copy:
            copy[...] = buffer.memory
            vectors = copy.view(vector).take(wanted, mode="clip")
    else:
        vectors = buffer.memory.view(vector).take(wanted, mode="clip")
    if lanes == 1:
        logits: Array = vectors.view(blocks.dtype)
    else:
        # Each row's fields start at its own lane, so pick from windows that start at every lane.
        shape = (len(positions), len(steps) * lanes - fields + 1, fields)
        windows = np.ndarray(shape, blocks.dtype, vectors, strides=(vectors.strides[0], item, item))
        logits = windows[np.arange(len(positions)), first_lanes.take(positions)]
    return logits if buffer.spec.scale is None else np.multiply(logits, buffer.spec.scale, dtype=np.float32)


@lru_cache(maxsize=64)
def _addresses(shape: tuple[int, ...], strides: tuple[int, ...], channels: int, fields: int) -> tuple[Array, ...]:
    """For each position its first vector and its first lane, and the steps from there to all its vectors."""
    _, _, height, width, lanes = shape
    block_step, row_step = (stride // strides[3] for stride in strides[1:3])
    anchor, y, x = np.indices((channels // fields, height, width)).reshape(3, -1)
    block, lane = np.divmod(anchor * fields, lanes)
    span = (int(lane.max()) + fields - 1) // lanes + 1
    return block * block_step + y * row_step + x, lane, np.arange(span) * block_step


def _geometry(level: YoloLevel, height: int, width: int) -> Array:
    """For each position: the factors of x, y, width and height, then the offsets of x and y."""
    table = np.empty((len(level.anchors), height, width, 6), np.float32)
    table[..., :2] = 2 * level.stride
    table[..., 2:4] = 4 * np.array(level.anchors)[:, None, None]
    table[..., 4] = (np.arange(width) - 0.5) * level.stride
    table[..., 5] = (np.arange(height)[:, None] - 0.5) * level.stride
    return table.reshape(-1, 6)
