"""A built engine, loaded into TensorRT's runtime."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from engines.core.errors import BuildError
from engines.gpu.driver import CudaError
from engines.gpu.manifest import BatchManifest, Binding, Manifest
from engines.gpu.streams import Stream
from engines.tensorrt.library import (
    NUMPY_TYPES,
    create_runtime,
    import_tensorrt,
    summarize,
    take_messages,
    tensorrt_version,
)

_REBUILD = "Delete its folder to build it again."


class LoadedNetwork:
    """Its execution contexts share one block of scratch memory, so they must all run on one stream."""

    def __init__(self, cuda: Any, folder: Path, manifest: Manifest, cleanup: ExitStack) -> None:
        trt = import_tensorrt()
        self.manifest = manifest
        self.sizes = manifest.sizes if isinstance(manifest, BatchManifest) else ()
        self._path = path = folder / manifest.engine_file
        self._bindings = [binding for group in manifest.groups for binding in group]
        self._contexts = 0
        if manifest.tensorrt != trt.__version__:
            raise BuildError(
                f"{path} was built by TensorRT {manifest.tensorrt} and cannot run on {trt.__version__}. {_REBUILD}"
            )
        try:
            data = path.read_bytes()
        except OSError as error:
            raise BuildError(f"{path} cannot be read ({error.strerror}). {_REBUILD}") from error
        self._runtime = create_runtime()
        self._engine = self._runtime.deserialize_cuda_engine(data)
        cleanup.callback(self._close)
        if self._engine is None:
            raise BuildError(
                f"TensorRT cannot load {path} ({summarize(take_messages())}). "
                f"It is damaged or for another GPU, or memory is short. {_REBUILD}"
            )
        names = {self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)}
        if names != {binding.tensor for binding in self._bindings} or not all(map(self._has_type, self._bindings)):
            raise self._mismatch()
        size = self._engine.device_memory_size_v2 if tensorrt_version() >= (10, 3) else self._engine.device_memory_size
        self._scratch = cuda.mem_alloc(max(size, 1))
        cleanup.callback(self._scratch.free)

    def _has_type(self, binding: Binding) -> bool:
        return NUMPY_TYPES.get(self._engine.get_tensor_dtype(binding.tensor).name) == binding.spec.dtype

    def _mismatch(self) -> BuildError:
        return BuildError(f"{self._path} has other tensors than its manifest says. {_REBUILD}")

    def create_context(self, addresses: Sequence[int], stream: Stream, rows: int = 1) -> Any:
        """One for each set of buffers and size: a context must not change once a CUDA graph has been recorded from it.

        The addresses are in the order of the manifest.
        """
        if tensorrt_version() >= (10, 0):
            strategy = import_tensorrt().ExecutionContextAllocationStrategy.USER_MANAGED
            context = self._engine.create_execution_context(strategy)
        else:
            context = self._engine.create_execution_context_without_device_memory()
        pairs = zip(self._bindings, addresses, strict=True)
        if not (
            context is not None
            and self._set_batch(context, stream, rows)
            and all(context.set_tensor_address(binding.tensor, address) for binding, address in pairs)
        ):
            context = None  # the traceback must not keep it beyond its engine
            raise CudaError(f"TensorRT cannot set up a run: {summarize(take_messages())}")
        if any(tuple(context.get_tensor_shape(each.tensor)) != each.shape(rows) for each in self._bindings):
            context = None
            raise self._mismatch()
        context.device_memory = int(self._scratch)
        return context

    def _set_batch(self, context: Any, stream: Stream, rows: int) -> bool:
        if not self.sizes:
            return True
        profile = self._contexts % self._engine.num_optimization_profiles  # all share one, or each has its own
        self._contexts += 1
        if not context.set_optimization_profile_async(profile, stream.handle):
            return False
        return all(context.set_input_shape(binding.tensor, binding.shape(rows)) for binding in self.manifest.inputs)

    def _close(self) -> None:
        """After its contexts are gone. TensorRT's objects are freed with their last reference."""
        self._engine = None
        self._runtime = None
