"""Everything around an engine's run: from a request's payload to the slot, and from the slot to the result."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from types import MappingProxyType
from typing import Any, cast

import numpy as np
import orjson

from engines.core.engine import Engine, Slot
from engines.core.payloads import ImageResult, Options, Payload, Result, Tensors
from engines.core.plan import OWN_OUTPUTS_GRAPH_FILE, TAIL_GRAPH_FILE, Artifact, ImageInput
from engines.cpu.session import open_session
from engines.images import kernels
from engines.images.checks import check_payload
from engines.images.compiled import choose_writer
from engines.images.fitting import FittedImage, fit_payload
from engines.images.inputs import pixels_of
from engines.tasks.host_segments import HostSegments
from engines.tasks.outputs import ModelOutputs, PreparedInput
from engines.tasks.registry import TASKS

PartRunners = Mapping[int, Callable[[Tensors], Tensors]]  # by index in the plan's segments, for each on the GPU
NO_PARTS: PartRunners = MappingProxyType({})


class Processor:
    """Any threads may use it at once, each with a slot of its own."""

    def __init__(self, artifact: Artifact, *, reduced_decode: bool = False) -> None:
        plan = self.plan = artifact.plan
        library = kernels.library()
        self._folder, self._reduced_decode = artifact.folder, reduced_decode
        # By each buffer's own spec, which may differ from the plan's: the GPU takes bytes.
        writer_for = cache(partial(choose_writer, library, cast(ImageInput, plan.image)))
        self._writer_of = cache(lambda buffer: writer_for(buffer.spec))  # a spec is slow to hash
        self._tail = open_session(artifact.folder / TAIL_GRAPH_FILE) if plan.tail_inputs else None
        self._host = HostSegments(artifact)
        self._later_inputs = {spec.name for spec in plan.inputs} - {spec.name for spec in plan.model_inputs}
        self._postprocessor = TASKS[plan.task].postprocessor(plan, library)

    def prepare(self, payload: Payload) -> PreparedInput:
        """Decodes and resizes, and keeps only the resized image. Needs no slot. Raises InputError."""
        check_payload(payload, self.plan)
        if isinstance(payload, Tensors):
            return payload if self.plan.image is None else self._as_planes(payload)
        assert self.plan.image is not None
        return fit_payload(payload, self.plan.image, reduced_decode=self._reduced_decode)

    def load(self, prepared: PreparedInput, slot: Slot, options: Options) -> None:
        inputs = slot.inputs
        if self.plan.segments:
            slot.segment = 0
            self._host.computed(slot).clear()
            inputs = {name: buffer for name, buffer in inputs.items() if name not in self._later_inputs}
        if isinstance(prepared, FittedImage):
            slot.score_floor = self._postprocessor.score_floor(options)
            for buffer in inputs.values():
                self._writer_of(buffer).write(prepared, buffer)
            return
        slot.score_floor, image = -math.inf, self.plan.image
        with np.errstate(all="ignore"):  # a value may be too large for the device's type
            for name, buffer in inputs.items():
                values = prepared.arrays[name]
                buffer.write(pixels_of(values, image) if image and buffer.spec.dtype == "uint8" else values)

    def advance(self, prepared: PreparedInput, slot: Slot) -> None:
        """After a wait or `take_back`: runs the CPU segment that follows, if any, and readies the next DLA segment."""
        self._host.advance(slot, self._outputs(prepared, slot).tensor)

    def hand_over(self, prepared: PreparedInput, slot: Slot) -> Tensors:
        """After a wait, where a GPU segment follows: that part's inputs. They share no memory with the slot."""
        return self._host.hand_over(slot, self._outputs(prepared, slot).tensor)

    def take_back(self, prepared: PreparedInput, slot: Slot, outputs: Tensors) -> None:
        """Copies that part's results. The slot is then at its segment."""
        self._host.take_back(slot, outputs)

    def _outputs(self, prepared: PreparedInput, slot: Slot) -> ModelOutputs:
        computed = self._host.computed(slot) if self.plan.segments else {}
        return ModelOutputs(self.plan, self._tail, prepared, slot, computed)

    def finish(self, prepared: PreparedInput, slot: Slot, options: Options) -> Result:
        """Takes the options that `load` was given. The result shares no memory with the slot."""
        with np.errstate(all="ignore"):  # a sigmoid may overflow, and values that are not finite are dropped
            outputs = self._outputs(prepared, slot)
            if not isinstance(prepared, Tensors):
                return self._postprocessor.finish(outputs, options)
            return Tensors(outputs.read_own(self._own_tail) if self.plan.own_outputs else outputs.read_all())

    def replier(self, labels: Sequence[str]) -> Callable[[FittedImage, Slot, Options], bytes]:
        """A `finish` for images that gives the result as the native reply's JSON object."""
        task, shortcut = TASKS[self.plan.task], self._postprocessor.reply_shortcut(labels)

        def reply(fitted: FittedImage, slot: Slot, options: Options) -> bytes:
            if shortcut is not None and (written := shortcut(fitted, slot, options)):
                return written
            result = self.finish(fitted, slot, options)
            assert isinstance(result, ImageResult)
            fields = {"image": {"width": result.width, "height": result.height}, **task.reply(result, labels)}
            return orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY)

        return reply

    @cached_property
    def _own_tail(self) -> Any:
        """Opened on first use, since few image models are ever sent tensors."""
        return open_session(self._folder / OWN_OUTPUTS_GRAPH_FILE)

    def _as_planes(self, tensors: Tensors) -> Tensors:
        """A plan's graphs take an image as FP32 planes, whatever the model's file takes."""
        ((name, array),) = tensors.arrays.items()
        planes = array.transpose(0, 3, 1, 2) if self.plan.channels_last else array
        return Tensors({name: np.ascontiguousarray(planes, np.float32)})

    def run(self, engine: Engine, payload: Payload, options: Options, parts: PartRunners = NO_PARTS) -> Result:
        """All the steps on the engine's first slot, for a caller that has the engine to itself."""
        prepared, slot = self.prepare(payload), engine.slots[0]
        self.load(prepared, slot, options)
        engine.run(slot)
        while self.run_between(prepared, slot, parts):
            engine.run(slot)
        return self.finish(prepared, slot, options)

    def run_between(self, prepared: PreparedInput, slot: Slot, parts: PartRunners) -> bool:
        """After a wait: all that comes before the next DLA segment. False where none is left, and `finish` is next."""
        left = [segment.device for segment in self.plan.segments[slot.segment + 1 :]]
        if left[:1] == ["gpu"]:
            self.take_back(prepared, slot, parts[slot.segment + 1](self.hand_over(prepared, slot)))
        if "dla" in left:
            self.advance(prepared, slot)
        return "dla" in left
