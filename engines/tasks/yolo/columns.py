"""Tensors seen as one table with a row for each box, and what the probes show of each column."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from engines.core.plan import Columns
from engines.core.tensors import Array
from engines.graph.network import Network
from engines.tasks.yolo.probes import TailProbes
from engines.tasks.yolo.table_reader import view

BOX = 4  # columns
_SLACK = 1e-3


def table_sides(network: Network, name: str) -> tuple[int, ...]:
    """The sides above 1 of a tensor for one image, if it has two."""
    shape = network.shapes.get(name, ())
    sides = tuple(side for side in shape if side > 1)
    return sides if len(sides) == 2 and network.dtypes[name] == np.float32 else ()


def arrangements(network: Network, names: Sequence[str]) -> Iterator[list[Columns]]:
    """Each way in which the tensors could form a table: one alone, or boxes with their scores beside them."""
    for name in names:
        if sides := table_sides(network, name):
            for transposed in (sides[0] < sides[1], sides[0] >= sides[1]):  # most tables are longer than wide
                rows, fields = sides[::-1] if transposed else sides
                first = Columns(tensor=name, rows=rows, start=0, stop=fields, transposed=transposed)
                others = [part for other in names if other != name and (part := _beside(network, other, rows))]
                if fields in (BOX, BOX + 1) and 0 < len(others) == len(names) - 1 <= 2:
                    yield [first, *others]
                if fields > BOX:
                    yield [first]


def _beside(network: Network, name: str, rows: int) -> Columns | None:
    sides = [side for side in network.shapes.get(name, ()) if side > 1]
    if rows not in sides or len(sides) > 2:
        return None
    return Columns(tensor=name, rows=rows, start=0, stop=network.size(name) // rows, transposed=sides[0] != rows)


def _within_unit(values: Array) -> Array:
    return np.asarray((values.min(axis=0) >= -_SLACK) & (values.max(axis=0) <= 1 + _SLACK))


class ProbedTable:
    def __init__(self, parts: Sequence[Columns], probes: TailProbes) -> None:
        # After the boxes come the objectness, the scores and the class numbers, in that order.
        rest = sorted(parts[1:], key=lambda part: (_is_whole(view(probes.wild, part)).all(), part.stop))
        self.parts, self.probes, self.rows = [parts[0], *rest], probes, parts[0].rows
        self.calm, self.wild = self._joined(probes.calm), self._joined(probes.wild)
        self.fields: int = self.wild.shape[1]

    def _joined(self, arrays: Mapping[str, Array]) -> Array:
        return np.hstack([view(arrays, part) for part in self.parts])

    @cached_property
    def natural(self) -> Array:
        return self._joined(self.probes.natural)

    @cached_property
    def is_score(self) -> Array:
        """For each column: whether it stays from 0 to 1. Logits never all do, so those that do need no sigmoid."""
        squashed = _within_unit(self.wild)
        if not squashed[BOX:].all() and _within_unit(self.natural)[BOX:].all():
            squashed[BOX:] |= np.ptp(self.calm[:, BOX:], axis=0) == 0  # key points from 0 to 1 follow the grid
        return squashed

    @cached_property
    def is_whole(self) -> Array:
        return _is_whole(self.wild)

    @cached_property
    def is_constant(self) -> Array:
        return np.asarray((self.wild == self.calm).all(axis=0))

    @cached_property
    def reach(self) -> dict[str, tuple[Array, Array]]:
        """For each source that has any effect, the rows and the columns that it moves."""
        masks = {name: self._joined(moved) for name, moved in self.probes.reach.items()}
        return {
            name: (np.flatnonzero(m.any(axis=1)), np.flatnonzero(m.any(axis=0))) for name, m in masks.items() if m.any()
        }

    def sources_of(self, column: int) -> set[str]:
        return {name for name, (_, columns) in self.reach.items() if column in columns}

    def columns(self, start: int, stop: int) -> Columns | None:
        """None where they are none, or do not lie in one tensor."""
        for part in self.parts:
            if 0 <= start < stop <= part.stop:
                return part.model_copy(update={"start": start, "stop": stop})
            start, stop = start - part.stop, stop - part.stop
        return None


def _is_whole(values: Array) -> Array:
    return np.asarray(((values == np.rint(values.astype(np.float64))) & (values >= 0)).all(axis=0))
