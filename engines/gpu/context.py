"""The GPU's primary CUDA context, as a `with` block around an engine's calls."""

from types import TracebackType
from typing import Any

from engines.core.errors import DeviceFault, DeviceUnavailable
from engines.gpu.driver import CudaError


class Context:
    """It is current only within a block, so engines in one thread never depend on each other's order, and PyCUDA,
    which aborts a process that ends with a current context, has no cause to. An error of CUDA ends its use."""

    def __init__(self, cuda: Any) -> None:
        self.unusable: str | None = None
        self._errors = cuda.Error, CudaError
        try:
            self._primary = cuda.Device(0).retain_primary_context()
        except cuda.Error as error:
            raise DeviceUnavailable(f"CUDA cannot open the GPU ({error}). Free some of its memory.") from error

    def __enter__(self) -> None:
        if self.unusable is not None:
            raise DeviceFault(self.unusable)
        try:
            self._primary.push()
        except self._errors as error:
            raise self._fault(error) from error

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            self._primary.pop()
        except self._errors as failure:
            error = failure
        if error is not None and isinstance(error, self._errors):
            raise self._fault(error) from error

    def _fault(self, error: BaseException) -> DeviceFault:
        self.unusable = (
            f"The GPU failed ({error}). Its process must start again; "
            "if that repeats, check the free memory and the kernel's log (dmesg)."
        )
        return DeviceFault(self.unusable)
