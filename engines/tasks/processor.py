"""Everything around an engine's run: from a request's payload to the slot, and from the slot to the result."""

import ctypes
from functools import cache, partial

import cv2
import numpy as np

from engines.core.engine import Engine, Slot
from engines.core.errors import InputError
from engines.core.payloads import EncodedImage, Options, Payload, Result, Tensors
from engines.core.plan import TAIL_GRAPH_FILE, Artifact, ImageInput, Plan, TensorSpec
from engines.core.tensors import Array
from engines.cpu.session import open_session, run_session
from engines.images import kernels
from engines.images.checks import check_payload
from engines.images.compiled import CompiledHead, CompiledPlaneWriter, CompiledWriter
from engines.images.fitting import FittedImage, fit_payload
from engines.images.inputs import InputWriter, float_input
from engines.tasks import results
from engines.tasks.yolo import candidates
from engines.tasks.yolo.head_reader import HeadReader, objectness_floor

PreparedInput = FittedImage | Tensors


class Processor:
    """Keeps no state between calls: any threads may use it at once, each with a slot of its own."""

    def __init__(self, artifact: Artifact, *, reduced_decode: bool = False, compiled: bool = True) -> None:
        """The compiled kernels take the cases that they cover. With `compiled` off, NumPy takes all."""
        plan = self.plan = artifact.plan
        library = kernels.library() if compiled else None
        self._reduced_decode = reduced_decode
        # By each buffer's own spec, which may differ from the plan's: the GPU takes bytes.
        self._writer = cache(partial(choose_writer, library, plan.image)) if plan.image else None
        self._tail = open_session(artifact.folder / TAIL_GRAPH_FILE) if plan.tail_inputs else None
        self._head = self._compiled_head = None
        if plan.decoding == "yolo_head" and plan.head is not None:
            self._head = HeadReader(plan.head, plan.class_count, {spec.name: spec.shape for spec in plan.outputs})
            if library is not None:
                self._compiled_head = CompiledHead(library, plan.head, plan.class_count, self._head)

    def prepare(self, payload: Payload) -> PreparedInput:
        """Decodes and resizes, and keeps only the resized image. Needs no slot. Raises InputError."""
        check_payload(payload, self.plan)
        if isinstance(payload, Tensors):
            return payload
        assert self.plan.image is not None
        return fit_payload(payload, self.plan.image, reduced_decode=self._reduced_decode)

    def load(self, prepared: PreparedInput, slot: Slot, options: Options) -> None:
        slot.objectness_floor = objectness_floor(options.conf)
        for name, buffer in slot.inputs.items():
            if isinstance(prepared, Tensors):
                with np.errstate(all="ignore"):  # a value may be too large for the device's type
                    buffer.write(prepared.arrays[name])
            else:
                assert self._writer is not None
                self._writer(buffer.spec).write(prepared, buffer)

    def finish(self, prepared: PreparedInput, slot: Slot, options: Options) -> Result:
        """Takes the options that `load` was given. The result shares no memory with the slot."""
        with np.errstate(all="ignore"):  # a sigmoid may overflow, and values that are not finite are dropped
            if isinstance(prepared, Tensors):
                return Tensors(self._read(prepared, slot, [spec.name for spec in self.plan.results]))
            if self.plan.task == "classify":
                values = self._first_result(prepared, slot)
                return results.classes(values, prepared, options, softmax=self.plan.decoding == "logits")
            assert self.plan.image is not None
            if self._compiled_head is not None and self._compiled_head.takes(slot):
                return self._compiled_head.detections(slot, prepared, self.plan.image, options)
            return results.detections(self._candidates(prepared, slot, options), prepared, self.plan.image, options)

    def run(self, engine: Engine, payload: Payload, options: Options) -> Result:
        """All the steps on the engine's first slot, for a caller that has the engine to itself."""
        prepared, slot = self.prepare(payload), engine.slots[0]
        self.load(prepared, slot, options)
        engine.run(slot)
        return self.finish(prepared, slot, options)

    def _candidates(self, fitted: FittedImage, slot: Slot, options: Options) -> candidates.Candidates:
        if self._head is not None:
            shortlist = slot.shortlist or self._head.shortlist(slot.outputs, objectness_floor(options.conf))
            return candidates.from_head(self._head, shortlist, options)
        table = self._first_result(fitted, slot)
        decode = candidates.from_rows if self.plan.decoding == "yolo_rows" else candidates.from_columns
        return decode(table.reshape(self.plan.results[0].shape[-2:]), options)

    def _first_result(self, fitted: FittedImage, slot: Slot) -> Array:
        """May be a view of the slot."""
        name = self.plan.results[0].name
        if self._tail is None:
            buffer = slot.outputs[name]
            if buffer.spec.layout == "linear" and buffer.spec.dtype == "float32" and not buffer.uncached:
                return buffer.memory.view(np.float32)
        return self._read(fitted, slot, [name])[name]

    def _read(self, prepared: PreparedInput, slot: Slot, names: list[str]) -> dict[str, Array]:
        if self._tail is None:
            return {name: slot.outputs[name].read() for name in names}
        feed = {name: self._tail_input(name, prepared, slot) for name in self.plan.tail_inputs}
        try:
            return run_session(self._tail, names, feed)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            # The tail ran at warm-up, so the values are at fault: an index out of range, for one.
            raise InputError(f"The model rejects these values ({error}). Check the inputs.", "bad_tensor") from error

    def _tail_input(self, name: str, prepared: PreparedInput, slot: Slot) -> Array:
        if name in slot.outputs:
            return slot.outputs[name].read()
        if isinstance(prepared, Tensors):
            array = prepared.arrays[name]
            return array.astype(np.float32) if array.dtype == np.float16 else array
        assert self.plan.image is not None
        return float_input(prepared, self.plan.image)


def choose_writer(
    library: ctypes.CDLL | None, image: ImageInput, spec: TensorSpec
) -> CompiledWriter | CompiledPlaneWriter | InputWriter:
    if library is None:
        return InputWriter(image, spec)
    compiled = CompiledWriter.matching(library, image, spec) or CompiledPlaneWriter.matching(library, image, spec)
    return compiled or InputWriter(image, spec)


def sample_payload(plan: Plan) -> Payload:
    """A payload of the usual cost that the model accepts, for warm-up."""
    if plan.image is None:
        # Ones are valid as a divisor, a size and nearly always an index.
        return Tensors({spec.name: np.ones(spec.shape, spec.dtype) for spec in plan.model_inputs})
    texture = np.random.default_rng(0).integers(0, 256, (120, 160, 3), dtype=np.uint8)
    return EncodedImage(
        cv2.imencode(".jpg", cv2.resize(texture, (640, 480)), [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
    )
