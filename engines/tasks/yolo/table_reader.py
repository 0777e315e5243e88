"""The rows of a detector that decodes its boxes itself, in whatever columns it gives them."""

from collections.abc import Mapping

import numpy as np

from engines.core.plan import BoxTable, Columns, ImageInput, Plan
from engines.core.tensors import Array
from engines.tasks.yolo.candidates import Rows, centres


def table_of(plan: Plan) -> BoxTable:
    """Plans of release 0.1.0 have only the name of their decoding."""
    if plan.table is not None:
        return plan.table
    spec, transposed = plan.results[0], plan.decoding == "yolo_columns"
    rows, fields = spec.shape[-2:][:: -1 if transposed else 1]
    return plain_table(spec.name, rows, fields, transposed=transposed, objectness=not transposed)


def plain_table(tensor: str, rows: int, fields: int, *, transposed: bool, objectness: bool) -> BoxTable:
    def columns(start: int, stop: int) -> Columns:
        return Columns(tensor=tensor, rows=rows, start=start, stop=stop, transposed=transposed)

    return BoxTable(
        boxes=columns(0, 4), objectness=columns(4, 5) if objectness else None, scores=columns(4 + objectness, fields)
    )


def view(arrays: Mapping[str, Array], columns: Columns) -> Array:
    values = arrays[columns.tensor]
    whole = values.reshape(-1, columns.rows).T if columns.transposed else values.reshape(columns.rows, -1)
    return whole[:, columns.start : columns.stop]


class TableReader:
    def __init__(self, table: BoxTable, class_count: int, image: ImageInput) -> None:
        self._table, self._class_count = table, class_count
        parts = (table.boxes, table.objectness, table.scores, table.class_numbers, table.extras)
        self.tensors = list(dict.fromkeys(part.tensor for part in parts if part))
        self._unit = np.array(table.unit * 2, np.float32)
        cells = [
            np.column_stack([*np.indices(shape).reshape(2, -1)[::-1], np.full(shape[0] * shape[1], stride)])
            for stride in table.strides
            for shape in [(-(-image.height // stride), -(-image.width // stride))]
        ]
        self._cells = np.concatenate([np.empty((0, 3)), *cells]).astype(np.float32)  # x, y and stride

    def rows(self, arrays: Mapping[str, Array], conf: float) -> Rows:
        """At least those that score over `conf`."""
        return self.rows_at(arrays, self.passing(arrays, conf))

    def passing(self, arrays: Mapping[str, Array], conf: float) -> Array:
        positions: Array = (view(arrays, self._table.objectness or self._table.scores).max(axis=1) > conf).nonzero()[0]
        return positions

    def rows_at(self, arrays: Mapping[str, Array], positions: Array) -> Rows:
        table = self._table
        boxes, scores = (view(arrays, part)[positions].astype(np.float32) for part in (table.boxes, table.scores))
        if table.form == "offsets":
            cells = self._cells[positions]
            boxes = np.concatenate((boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:])), axis=1) * cells[:, 2:]
        elif table.form == "corners":
            boxes = centres(boxes)
        if table.class_numbers is not None:
            own_class = view(arrays, table.class_numbers)[positions] == np.arange(self._class_count)
            scores = np.where(own_class, scores, np.float32(-1))
        objectness = view(arrays, table.objectness)[positions, 0] if table.objectness else np.ones(len(positions))
        return Rows(boxes * self._unit, scores, objectness.astype(np.float32), positions)

    def extras(self, arrays: Mapping[str, Array], positions: Array) -> Array:
        assert self._table.extras is not None
        values: Array = view(arrays, self._table.extras)[positions].astype(np.float32)
        return values

    def keypoints(self, arrays: Mapping[str, Array], positions: Array, shape: tuple[int, int]) -> Array:
        points = self.extras(arrays, positions).reshape(-1, *shape)
        points[..., :2] *= self._unit[:2]
        return points
