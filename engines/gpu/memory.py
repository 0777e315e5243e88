"""Tensors that lie both in pinned host memory and on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from engines.core.tensors import TensorBuffer, round_up, size_bytes
from engines.gpu.manifest import Binding

ALIGNMENT = 256  # TensorRT's, for the address of a tensor


class Mirror:
    """Several tensors in one block on each side, so that one copy moves them all."""

    def __init__(self, cuda: Any, bindings: Sequence[Binding]) -> None:
        sizes = [size_bytes(binding.spec) for binding in bindings]
        offsets = np.cumsum([0] + [round_up(size, ALIGNMENT) for size in sizes]).tolist()
        total = max(offsets[-1], ALIGNMENT)
        self.host = cuda.pagelocked_zeros(total, np.uint8)
        self._allocation = cuda.mem_alloc(total)
        self.device = int(self._allocation)
        self.buffers: dict[str, TensorBuffer] = {}
        self.addresses: dict[str, int] = {}
        for binding, offset, size in zip(bindings, offsets, sizes, strict=False):
            self.buffers[binding.spec.name] = TensorBuffer(binding.spec, self.host[offset : offset + size])
            self.addresses[binding.tensor] = self.device + offset

    def free(self) -> None:
        self.buffers.clear()
        self._allocation.free()
        self.host.base.free()
