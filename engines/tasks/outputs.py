"""A model's outputs after a run, as if the whole model had run on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from engines.core.engine import Slot
from engines.core.payloads import Tensors
from engines.core.plan import Plan
from engines.core.tensors import Array, TensorBuffer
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
    computed: Mapping[str, Array] = field(default_factory=dict)  # by the CPU and GPU segments before the tail

    @property
    def image(self) -> FittedImage:
        assert isinstance(self.prepared, FittedImage)
        return self.prepared

    def read_all(self) -> dict[str, Array]:
        return self._read([spec.name for spec in self.plan.results])

    def view(self, names: Sequence[str]) -> dict[str, Array]:
        """They may be flat, and share memory with the slot."""
        buffers = [self.slot.outputs[name] for name in names] if self.tail is None and not self.computed else []
        if buffers and all(_is_plain(buffer) for buffer in buffers):
            return {name: buffer.memory.view(np.float32) for name, buffer in zip(names, buffers, strict=True)}
        return self._read(list(names))

    def buffers(self) -> Mapping[str, TensorBuffer]:
        """Every result in the layout that it was computed in."""
        specs = [spec for spec in self.plan.results if spec.name not in self.slot.outputs]
        if not specs:
            return self.slot.outputs
        arrays = self._read([spec.name for spec in specs])
        computed = {spec.name: TensorBuffer(spec, arrays[spec.name].reshape(-1).view(np.uint8)) for spec in specs}
        return self.slot.outputs | computed

    def read_own(self, session: Any) -> dict[str, Array]:
        """The outputs that the model's file has, by the session that computes them from the results."""
        results = self.read_all()
        names = [each.name for each in session.get_inputs()]
        feed = {name: results[name] if name in results else self.tensor(name) for name in names}
        return self._run(session, [spec.name for spec in self.plan.own_outputs], feed)

    def _read(self, names: list[str]) -> dict[str, Array]:
        if self.tail is None:
            return {name: self.tensor(name) for name in names}
        return self._run(self.tail, names, {name: self.tensor(name) for name in self.plan.tail_inputs})

    def _run(self, session: Any, names: list[str], feed: dict[str, Array]) -> dict[str, Array]:
        try:
            return run_session(session, names, feed)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise run_failure(error, self.plan) from error

    def tensor(self, name: str) -> Array:
        """An output of a segment that has run, or an input of the model. It shares no memory with the slot."""
        if name in self.slot.outputs:
            return self.slot.outputs[name].read()
        if name in self.computed:
            return self.computed[name]
        if isinstance(self.prepared, Tensors):
            array = self.prepared.arrays[name]
            return array.astype(np.float32) if array.dtype == np.float16 else array
        assert self.plan.image is not None
        return float_input(self.prepared, self.plan.image)


def _is_plain(buffer: TensorBuffer) -> bool:
    return buffer.spec.layout == "linear" and buffer.spec.dtype == "float32" and not buffer.uncached
