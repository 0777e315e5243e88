"""The host's work between the DLA segments of a model."""

from collections.abc import Callable, Sequence

import numpy as np

from engines.core.engine import Slot
from engines.core.payloads import Tensors
from engines.core.plan import Artifact, TensorSpec
from engines.core.tensors import Array
from engines.cpu.engine import run_failure
from engines.cpu.session import open_session, run_session

Reader = Callable[[str], Array]  # a tensor that the request or an earlier segment has given, by name


class HostSegments:
    """Any threads may use it at once, each with a slot of its own."""

    def __init__(self, artifact: Artifact) -> None:
        plan = self._plan = artifact.plan
        self._sessions = {
            index: open_session(artifact.folder / plan.graph_file(index))
            for index, segment in enumerate(plan.segments[:-1])
            if segment.device == "cpu"
        }
        self._computed: dict[Slot, dict[str, Array]] = {}
        # By DLA segment, the inputs that it is the first to read: those from the host, and those from the DLA.
        self._written: dict[int, list[str]] = {}
        self._passed_on: dict[int, list[str]] = {}
        ready = {spec.name for spec in plan.model_inputs}
        from_host = {spec.name for spec in plan.inputs}
        for index, segment in enumerate(plan.segments):
            if segment.device == "dla":
                new = [spec for spec in segment.inputs if spec.name not in ready]
                self._written[index] = [spec.name for spec in new if spec.name in from_host]
                self._passed_on[index] = [spec.name for spec in new if spec.name not in from_host]
                ready.update(spec.name for spec in new)

    def computed(self, slot: Slot) -> dict[str, Array]:
        """What the CPU and GPU segments have given for the slot's request so far."""
        return self._computed.setdefault(slot, {})

    def advance(self, slot: Slot, read: Reader) -> None:
        index, computed = slot.segment + 1, self.computed(slot)
        if index in self._sessions:
            segment = self._plan.segments[index]
            feed = _read_all(segment.inputs, read)
            try:
                computed |= run_session(self._sessions[index], [spec.name for spec in segment.outputs], feed)
            except Exception as error:  # ONNX Runtime's exceptions share no base class
                raise run_failure(error, self._plan) from error
            index += 1
        if index not in self._written:
            raise ValueError(f"No DLA segment comes next after segment {slot.segment + 1}")
        with np.errstate(all="ignore"):  # a value may be too large for the device's type
            for name in self._written[index]:
                slot.inputs[name].write(computed[name])
        for name in self._passed_on[index]:
            slot.outputs[name].zero_padding()
        slot.segment = index

    def hand_over(self, slot: Slot, read: Reader) -> Tensors:
        return Tensors(_read_all(self._plan.segments[self._gpu_segment_after(slot)].inputs, read))

    def take_back(self, slot: Slot, outputs: Tensors) -> None:
        index = self._gpu_segment_after(slot)
        for spec in self._plan.segments[index].outputs:
            self.computed(slot)[spec.name] = np.array(outputs.arrays[spec.name], spec.dtype, order="C")
        slot.segment = index

    def _gpu_segment_after(self, slot: Slot) -> int:
        if [segment.device for segment in self._plan.segments[slot.segment + 1 :][:1]] != ["gpu"]:
            raise ValueError(f"No GPU segment comes next after segment {slot.segment + 1}")
        return slot.segment + 1


def _read_all(specs: Sequence[TensorSpec], read: Reader) -> dict[str, Array]:
    return {spec.name: read(spec.name) for spec in specs}
