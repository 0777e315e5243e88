"""The CPU as a device."""

from engines.core.engine import Engine, Slot
from engines.core.errors import InputError, ModelError
from engines.core.plan import DEVICE_GRAPH_FILE, Artifact, Plan
from engines.core.tensors import TensorBuffer
from engines.cpu.session import open_session


def run_failure(error: Exception, plan: Plan) -> Exception:
    """Whose fault it is that a graph which ran at warm-up has failed in ONNX Runtime."""
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("bad_alloc", "Failed to allocate")):
        return MemoryError(str(error))
    if plan.image is not None:  # any pixels are valid
        return ModelError(f"The model failed on an image ({error}). Check its export.")
    return InputError(f"The model rejects these values ({error}). Check the inputs.", "bad_tensor")  # an index, for one


class CpuEngine(Engine):
    queue_depth = 1

    def __init__(self, artifact: Artifact, *, slots: int = 1, threads: int = 1) -> None:
        plan = self._plan = artifact.plan
        self._session = open_session(artifact.folder / DEVICE_GRAPH_FILE, threads)
        self.slots = [
            Slot(
                {spec.name: TensorBuffer.allocate(spec) for spec in plan.inputs},
                {spec.name: TensorBuffer.allocate(spec) for spec in plan.outputs},
            )
            for _ in range(slots)
        ]
        self._bindings = {slot: self._bind(slot) for slot in self.slots}

    def _bind(self, slot: Slot) -> object:
        binding = self._session.io_binding()
        for bind, buffers in ((binding.bind_input, slot.inputs), (binding.bind_output, slot.outputs)):
            for name, buffer in buffers.items():
                element = buffer.memory.view(buffer.spec.dtype).dtype.type
                bind(name, "cpu", 0, element, buffer.spec.shape, buffer.memory.ctypes.data)
        return binding

    def submit(self, slot: Slot) -> None:
        """The work is done in `wait`, on the caller's thread."""

    def wait(self, slot: Slot) -> None:
        try:
            self._session.run_with_iobinding(self._bindings[slot])
        except RuntimeError as error:
            raise run_failure(error, self._plan) from error

    def close(self) -> None:
        self._bindings.clear()
        self._session = None
