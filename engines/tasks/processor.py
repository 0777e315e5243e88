"""Everything around an engine's run: from a request's payload to the slot, and from the slot to the result."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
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
from engines.tasks.outputs import ModelOutputs, PreparedInput
from engines.tasks.registry import TASKS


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
        self._postprocessor = TASKS[plan.task].postprocessor(plan, library)

    def prepare(self, payload: Payload) -> PreparedInput:
        """Decodes and resizes, and keeps only the resized image. Needs no slot. Raises InputError."""
        check_payload(payload, self.plan)
        if isinstance(payload, Tensors):
            return payload if self.plan.image is None else self._as_planes(payload)
        assert self.plan.image is not None
        return fit_payload(payload, self.plan.image, reduced_decode=self._reduced_decode)

    def load(self, prepared: PreparedInput, slot: Slot, options: Options) -> None:
        if isinstance(prepared, FittedImage):
            slot.score_floor = self._postprocessor.score_floor(options)
            for buffer in slot.inputs.values():
                self._writer_of(buffer).write(prepared, buffer)
            return
        slot.score_floor, image = -math.inf, self.plan.image
        with np.errstate(all="ignore"):  # a value may be too large for the device's type
            for name, buffer in slot.inputs.items():
                values = prepared.arrays[name]
                buffer.write(pixels_of(values, image) if image and buffer.spec.dtype == "uint8" else values)

    def finish(self, prepared: PreparedInput, slot: Slot, options: Options) -> Result:
        """Takes the options that `load` was given. The result shares no memory with the slot."""
        with np.errstate(all="ignore"):  # a sigmoid may overflow, and values that are not finite are dropped
            outputs = ModelOutputs(self.plan, self._tail, prepared, slot)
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

    def run(self, engine: Engine, payload: Payload, options: Options) -> Result:
        """All the steps on the engine's first slot, for a caller that has the engine to itself."""
        prepared, slot = self.prepare(payload), engine.slots[0]
        self.load(prepared, slot, options)
        engine.run(slot)
        return self.finish(prepared, slot, options)
