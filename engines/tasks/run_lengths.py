"""COCO's compressed run lengths: a mask column by column, as runs of background and object in turn."""

import numpy as np

from engines.core.tensors import Array

_FIRST_CHARACTER = 48
_BITS = 5  # of a number in each character; the next one says that more follow
_SHIFTS = _BITS * np.arange(8)


def encode_mask(by_column: Array, left: int, top: int, width: int, height: int) -> str:
    """The mask of a whole image that is empty but for this part, which is indexed by x and then y."""
    framed = np.zeros((by_column.shape[0], by_column.shape[1] + 2), np.bool_)
    framed[:, 1:-1] = by_column
    flat = framed.ravel()
    x, y = np.divmod((flat[1:] != flat[:-1]).nonzero()[0], framed.shape[1])
    edges = (x + left) * height + y + top
    joined = (edges[1:] == edges[:-1]).nonzero()[0]  # a run that goes on in the next column
    edges = np.delete(edges, np.concatenate((joined, joined + 1)))
    runs = np.diff(np.concatenate(([0], edges[edges < width * height], [width * height])))
    runs[3:] = runs[3:] - runs[1:-2]  # from the fourth on, each is given against the last of its kind
    groups = runs[:, None] >> _SHIFTS
    more = (groups >> _BITS - 1 != 0) & (groups >> _BITS - 1 != -1)
    used = np.column_stack((np.ones(len(runs), np.bool_), more[:, :-1]))
    characters = (groups & (1 << _BITS) - 1 | more << _BITS) + _FIRST_CHARACTER
    return str(characters[used].astype(np.uint8).tobytes().decode("ascii"))


def decode_mask(counts: str, width: int, height: int) -> Array:
    """Height x width."""
    runs: list[int] = []
    value = shift = 0
    for code in (ord(character) - _FIRST_CHARACTER for character in counts):
        value, shift = value | (code & (1 << _BITS) - 1) << shift, shift + _BITS
        if not code >> _BITS:
            runs.append(value - ((code >> _BITS - 1) << shift) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    by_column: Array = (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(width, height)
    return by_column.T
