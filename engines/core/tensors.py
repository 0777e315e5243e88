"""Tensors in a device's memory layout.

Every layout but "linear" is an array [N][block][H][W][lane], with channel c in block c // lanes at lane c % lanes.
They differ only in the number of lanes and in the padding of rows.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.core.plan import TensorSpec

Array = NDArray[Any]

ORIN_ROW_ALIGNMENT = 64


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def lane_count(spec: TensorSpec) -> int:
    """How many channels of one pixel lie side by side, padding included."""
    if spec.layout == "hwc":
        return spec.shape[1]
    if spec.layout == "dla_hwc4":
        return 1 if spec.shape[1] == 1 else 4
    return {"linear": 1, "dla_linear": 1, "chw16": 16, "chw32": 32}[spec.layout]


def block_count(spec: TensorSpec) -> int:
    return -(-spec.shape[1] // lane_count(spec))


def row_bytes(spec: TensorSpec, hwc4_alignment: int = ORIN_ROW_ALIGNMENT) -> int:
    """The pitch of a row. Only "dla_hwc4" differs between boards: Xavier aligns it to 32 bytes."""
    alignment = {"dla_linear": 64, "dla_hwc4": hwc4_alignment}.get(spec.layout, 1)
    return round_up(spec.shape[-1] * lane_count(spec) * np.dtype(spec.dtype).itemsize, alignment)


def size_bytes(spec: TensorSpec, row_pitch: int | None = None) -> int:
    if spec.layout == "linear":
        return math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
    return spec.shape[0] * block_count(spec) * spec.shape[2] * (row_pitch or row_bytes(spec))


@dataclass(eq=False)
class TensorBuffer:
    """A tensor in memory that an engine owns. Padding is zero in inputs and arbitrary in outputs."""

    spec: TensorSpec
    memory: NDArray[np.uint8]
    row_pitch: int | None = None  # where the driver gives one
    uncached: bool = False  # copy in bulk, and never compute on the memory itself
    # What the last to write an image knows of the contents. Whoever else writes to the memory must clear it.
    writers_note: Any = field(default=None, init=False, repr=False)

    @classmethod
    def allocate(cls, spec: TensorSpec) -> "TensorBuffer":
        return cls(spec, np.zeros(size_bytes(spec), np.uint8))

    def cached_twin(self) -> "TensorBuffer":
        """A zeroed buffer of the same layout in ordinary memory."""
        return TensorBuffer(self.spec, np.zeros(self.memory.size, np.uint8), self.row_pitch)

    @cached_property
    def blocks(self) -> Array:
        """A view [N][block][H][W][lane] of a 4-D tensor."""
        batch, _, height, width = self.spec.shape
        lanes, blocks = lane_count(self.spec), block_count(self.spec)
        item = np.dtype(self.spec.dtype).itemsize
        row = self.row_pitch or row_bytes(self.spec)
        strides = (blocks * height * row, height * row, row, lanes * item, item)
        return np.ndarray((batch, blocks, height, width, lanes), self.spec.dtype, self.memory, strides=strides)

    def zero_padding(self) -> None:
        """Makes an output of a device fit to be an input, in place."""
        if self.memory.size == math.prod(self.spec.shape) * self.blocks.itemsize:
            return
        _, _, _, width, lanes = self.blocks.shape
        self.blocks[:, -1, :, :, self.spec.shape[1] % lanes or lanes :] = 0
        rows = self.memory.reshape(-1, self.row_pitch or row_bytes(self.spec))
        rows[:, width * lanes * self.blocks.itemsize :] = 0

    def read(self) -> Array:
        """A copy in the logical shape, with FP16 and scaled INT8 as FP32."""
        spec = self.spec
        if spec.layout == "linear":
            stored = self.memory.view(spec.dtype).reshape(spec.shape)
        else:
            source = TensorBuffer(spec, self.memory.copy(), self.row_pitch) if self.uncached else self
            batch, channels, height, width = spec.shape
            stored = source.blocks.transpose(0, 1, 4, 2, 3).reshape(batch, -1, height, width)[:, :channels]
        if spec.scale is not None:
            real: Array = np.multiply(stored, np.float32(spec.scale), dtype=np.float32, order="C")
            return real
        return stored.astype(np.float32 if spec.dtype == "float16" else spec.dtype, order="C")

    def write(self, values: Array) -> None:
        """Stores real values of the logical shape."""
        spec, self.writers_note = self.spec, None
        if spec.scale is not None:
            values = np.clip(np.rint(values / np.float32(spec.scale)), -128, 127)
        if spec.layout == "linear":
            self.memory.view(spec.dtype).reshape(spec.shape)[...] = values
            return
        target = self.cached_twin() if self.uncached else self
        lanes = lane_count(spec)
        for block in range(block_count(spec)):
            channels = values[:, block * lanes : (block + 1) * lanes]
            target.blocks[:, block, :, :, : channels.shape[1]] = channels.transpose(0, 2, 3, 1)
        if target is not self:
            self.memory[:] = target.memory
