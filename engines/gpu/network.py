"""A built engine, loaded into TensorRT's runtime."""

from pathlib import Path
from typing import Any

from engines.core.errors import BuildError
from engines.gpu.driver import CudaError
from engines.gpu.manifest import ENGINE_FILE, Binding, Manifest
from engines.tensorrt.library import (
    NUMPY_TYPES,
    create_runtime,
    import_tensorrt,
    summarize,
    take_messages,
    tensorrt_version,
)


class LoadedNetwork:
    """Its execution contexts share one block of scratch memory, so they must all run on one stream."""

    def __init__(self, cuda: Any, folder: Path, manifest: Manifest) -> None:
        trt = import_tensorrt()
        path = folder / ENGINE_FILE
        rebuild = "Delete its folder to build it again."
        if manifest.tensorrt != trt.__version__:
            raise BuildError(
                f"{path} was built by TensorRT {manifest.tensorrt} and cannot run on {trt.__version__}. {rebuild}"
            )
        try:
            data = path.read_bytes()
        except OSError as error:
            raise BuildError(f"{path} cannot be read ({error.strerror}). {rebuild}") from error
        self._runtime = create_runtime()
        self._engine = self._runtime.deserialize_cuda_engine(data)
        if self._engine is None:
            raise BuildError(
                f"TensorRT cannot load {path} ({summarize(take_messages())}). "
                f"It is damaged or for another GPU, or memory is short. {rebuild}"
            )
        names = {self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)}
        bindings = manifest.inputs + manifest.outputs + manifest.shortlist
        if names != {binding.tensor for binding in bindings} or not all(map(self._has, bindings)):
            self._engine = None
            raise BuildError(f"{path} has other tensors than its manifest says. {rebuild}")
        size = self._engine.device_memory_size_v2 if tensorrt_version() >= (10, 3) else self._engine.device_memory_size
        self._scratch = cuda.mem_alloc(max(size, 1))

    def _has(self, binding: Binding) -> bool:
        spec = binding.spec
        shape = (spec.shape[0], *spec.shape[2:], spec.shape[1]) if spec.layout == "hwc" else spec.shape
        dtype = NUMPY_TYPES.get(self._engine.get_tensor_dtype(binding.tensor).name)
        return dtype == spec.dtype and tuple(self._engine.get_tensor_shape(binding.tensor)) == shape

    def create_context(self, addresses: dict[str, int]) -> Any:
        """One for each set of buffers: a context must not change once a CUDA graph has been recorded from it."""
        if tensorrt_version() >= (10, 0):
            strategy = import_tensorrt().ExecutionContextAllocationStrategy.USER_MANAGED
            context = self._engine.create_execution_context(strategy)
        else:
            context = self._engine.create_execution_context_without_device_memory()
        if context is None or not all(context.set_tensor_address(*item) for item in addresses.items()):
            raise CudaError(f"TensorRT cannot set up a run: {summarize(take_messages())}")
        context.device_memory = int(self._scratch)
        return context

    def close(self) -> None:
        """After its contexts are gone. TensorRT's objects are freed with their last reference."""
        self._engine = None
        self._runtime = None
        self._scratch.free()
