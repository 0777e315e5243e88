"""The rows of an anchor-free head whose scores pass a floor, read from the device's own layout."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from engines.core.plan import GridHead, GridLevel
from engines.core.tensors import Array, TensorBuffer
from engines.tasks.yolo.candidates import Rows, centres
from engines.tasks.yolo.head_reader import gather, objectness_floor, passing_cells, sigmoid

Buffers = Mapping[str, TensorBuffer]


class GridReader:
    def __init__(self, grid: GridHead, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._grid = grid
        self._starts = np.cumsum([0] + [math.prod(shapes[level.boxes][2:]) for level in grid.levels]).tolist()
        self.position_count: int = self._starts[-1]

    def rows(self, outputs: Buffers, conf: float) -> Rows:
        """At least those that score over `conf`."""
        parts = []
        for level, start in zip(self._grid.levels, self._starts, strict=False):
            cells = passing_cells(outputs[level.objectness or level.scores], objectness_floor(conf))
            places, values = _places(outputs[level.boxes], cells), _read(outputs[level.boxes], cells)
            if self._grid.formula == "offsets":
                boxes = np.concatenate((values[:, :2] + places, np.exp(values[:, 2:])), axis=1)
            else:
                boxes = centres(
                    np.tile(places + 0.5, 2)
                    + _distances(values, self._grid.bins) * np.array([-1, -1, 1, 1], np.float32)
                )
            objectness = np.ones(len(cells), np.float32)
            if level.objectness:
                objectness = _scores(outputs[level.objectness], cells)[:, 0]
            scores = _scores(outputs[level.scores], cells)
            parts.append((boxes * np.float32(level.stride), scores, objectness, cells + start))
        return Rows(*map(np.concatenate, zip(*parts, strict=True)))

    def extras(self, outputs: Buffers, positions: Array) -> Array:
        values = np.empty((len(positions), outputs[self._grid.levels[0].extras or ""].spec.shape[1]), np.float32)
        for level, own, cells in self._by_level(positions):
            values[own] = _read(outputs[level.extras or ""], cells)
        return values

    def keypoints(self, outputs: Buffers, positions: Array, shape: tuple[int, int]) -> Array:
        assert self._grid.keypoint_formula is not None
        gain, offset = self._grid.keypoint_formula
        points = self.extras(outputs, positions).reshape(-1, *shape)
        for level, own, cells in self._by_level(positions):
            places = _places(outputs[level.boxes], cells)[:, None]
            points[own, :, :2] = (gain * points[own, :, :2] + offset + places) * level.stride
        points[..., 2:] = sigmoid(points[..., 2:])
        return points

    def _by_level(self, positions: Array) -> Iterator[tuple[GridLevel, Array, Array]]:
        for level, start, stop in zip(self._grid.levels, self._starts, self._starts[1:], strict=False):
            own = ((start <= positions) & (positions < stop)).nonzero()[0]
            if len(own):
                yield level, own, positions[own] - start


def _read(buffer: TensorBuffer, cells: Array) -> Array:
    fields = buffer.spec.shape[1]
    return gather(buffer, fields, cells).astype(np.float32) if len(cells) else np.empty((0, fields), np.float32)


def _scores(buffer: TensorBuffer, cells: Array) -> Array:
    logits = _read(buffer, cells)
    return np.where(np.isfinite(logits), sigmoid(logits), np.float32(np.nan))  # an overflow is no certainty


def _places(buffer: TensorBuffer, cells: Array) -> Array:
    return np.column_stack(np.divmod(cells, buffer.spec.shape[3])[::-1]).astype(np.float32)


def _distances(values: Array, bins: tuple[float, ...]) -> Array:
    """Left, top, right and bottom: the values themselves, or the mean of each one's softmax over its bins."""
    if not bins:
        return values
    logits = values.reshape(-1, 4, len(bins))
    weights = np.exp(logits - logits.max(axis=2, keepdims=True))
    means: Array = weights @ np.array(bins, np.float32) / weights.sum(axis=2)
    return means
