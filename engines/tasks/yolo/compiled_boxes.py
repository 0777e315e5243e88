"""The boxes that the kernels find, as arrays or as a reply's JSON."""

import ctypes
from collections.abc import Sequence
from ctypes import c_char, c_char_p
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from engines.core.payloads import Detections
from engines.images.kernels import keeping_gil

COLUMNS = 6  # x1, y1, x2, y2, score, class

_BYTES_AFTER_OPENING = 160  # as replies.c asks


@lru_cache(maxsize=256)
def array_type(item: Any, length: int) -> Any:
    """ctypes forgets the types that it makes."""
    return item * length


def detections_of(table: Any, count: int, width: int, height: int) -> Detections:
    rows = np.frombuffer(table, np.float32, COLUMNS * count).reshape(count, COLUMNS)
    return Detections(width, height, rows[:, :4].copy(), rows[:, 4].copy(), rows[:, 5].astype(np.intp))


class CompiledReply:
    """Writes what `Detect.reply` gives. There must be a label for every class."""

    def __init__(self, library: ctypes.CDLL, labels: Sequence[str]) -> None:
        self._call = keeping_gil(library)["describe_boxes"]
        openings = [b'{"class_id":%d,"label":%b,"score":' % (id, orjson.dumps(each)) for id, each in enumerate(labels)]
        self._openings = (c_char_p * len(openings))(*openings)
        self._row_bytes = max(map(len, openings)) + _BYTES_AFTER_OPENING

    def write(self, table: Any, count: int, width: int, height: int) -> bytes:
        text = array_type(c_char, self._row_bytes << count.bit_length())()
        self._call(table, count, self._openings, text)
        return b'{"image":{"width":%d,"height":%d},"detections":[%b]}' % (width, height, text.value)
