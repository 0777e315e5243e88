"""A model's outputs after a run, as if the whole model had run on the device."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from engines.core.engine import Slot
from engines.core.payloads import Tensors
from engines.core.plan import Plan
from engines.core.tensors import Array
from engines.cpu.engine import run_failure
from engines.cpu.session import run_session
from engines.images.fitting import FittedImage
from engines.images.inputs import float_input

PreparedInput = FittedImage | Tensors


@dataclass(slots=True)
class ModelOutputs:
    plan: Plan
    tail: Any  # the session that runs the layers after the cut, or None
    prepared: PreparedInput
    slot: Slot

    @property
    def image(self) -> FittedImage:
        assert isinstance(self.prepared, FittedImage)
        return self.prepared

    def read_all(self) -> dict[str, Array]:
        return self._read([spec.name for spec in self.plan.results])

    def view_first(self) -> Array:
        """May be flat, and share memory with the slot."""
        name = self.plan.results[0].name
        if self.tail is None:
            buffer = self.slot.outputs[name]
            if buffer.spec.layout == "linear" and buffer.spec.dtype == "float32" and not buffer.uncached:
                return buffer.memory.view(np.float32)
        return self._read([name])[name]

    def _read(self, names: list[str]) -> dict[str, Array]:
        if self.tail is None:
            return {name: self.slot.outputs[name].read() for name in names}
        feed = {name: self._tail_input(name) for name in self.plan.tail_inputs}
        try:
            return run_session(self.tail, names, feed)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise run_failure(error, self.plan) from error

    def _tail_input(self, name: str) -> Array:
        if name in self.slot.outputs:
            return self.slot.outputs[name].read()
        if isinstance(self.prepared, Tensors):
            array = self.prepared.arrays[name]
            return array.astype(np.float32) if array.dtype == np.float16 else array
        assert self.plan.image is not None
        return float_input(self.prepared, self.plan.image)
