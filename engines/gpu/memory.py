"""Tensors in pinned host memory and on the device."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from engines.core.tensors import Array, TensorBuffer, round_up, size_bytes
from engines.gpu.manifest import Binding

ALIGNMENT = 256  # TensorRT's, for the address of a tensor


class Transfer(NamedTuple):
    """What one copy moves, in either direction."""

    host: Array
    device: int


class _Block:
    """Several tensors in one allocation. Each has `rows` copies end to end, as a batch has them."""

    def __init__(self, bindings: Sequence[Binding], rows: int) -> None:
        self._bindings = bindings
        self._sizes = [size_bytes(binding.spec) for binding in bindings]
        self._offsets = np.cumsum([0] + [round_up(size * rows, ALIGNMENT) for size in self._sizes]).tolist()
        self._total = max(self._offsets[-1], ALIGNMENT)


class DeviceBlock(_Block):
    def __init__(self, cuda: Any, bindings: Sequence[Binding], cleanup: ExitStack, rows: int = 1) -> None:
        super().__init__(bindings, rows)
        allocation = cuda.mem_alloc(self._total)
        cleanup.callback(allocation.free)
        self.start = int(allocation)
        self.addresses: list[int] = [self.start + offset for offset in self._offsets[:-1]]


class HostBlock(_Block):
    def __init__(self, cuda: Any, bindings: Sequence[Binding], cleanup: ExitStack, rows: int = 1) -> None:
        super().__init__(bindings, rows)
        self.memory = cuda.pagelocked_zeros(self._total, np.uint8)
        cleanup.callback(self.memory.base.free)
        self._cleanup = cleanup

    def rows(self, first: int, count: int = 1) -> list[Array]:
        """The bytes of each tensor."""
        return [
            self.memory[offset + first * size : offset + (first + count) * size]
            for offset, size in zip(self._offsets, self._sizes, strict=False)
        ]

    def buffers(self, row: int = 0) -> dict[str, TensorBuffer]:
        """Emptied when the block is freed."""
        pairs = zip(self._bindings, self.rows(row), strict=True)
        buffers = {binding.spec.name: TensorBuffer(binding.spec, memory) for binding, memory in pairs}
        self._cleanup.callback(buffers.clear)
        return buffers

    def transfers(self, first: int, count: int, device: DeviceBlock, device_row: int) -> list[Transfer]:
        """For adjacent rows, one for each tensor."""
        return [
            Transfer(memory, address + device_row * size)
            for memory, address, size in zip(self.rows(first, count), device.addresses, self._sizes, strict=True)
        ]
