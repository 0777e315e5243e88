"""The CUDA driver: PyCUDA for contexts, memory and streams, and cuda-bindings for the calls that PyCUDA lacks."""

from typing import Any

from engines.core.errors import DeviceUnavailable

INSTALL_EXTRA = 'Install it with: pip install "abreast[gpu]"'


class CudaError(RuntimeError):
    """A call failed outside PyCUDA, which has errors of its own."""


def import_pycuda() -> Any:
    """`pycuda.driver`, initialised, on a machine with a GPU."""
    try:
        import pycuda.driver as cuda
    except ModuleNotFoundError as error:
        raise DeviceUnavailable(f"The GPU needs PyCUDA ({error}). {INSTALL_EXTRA}") from error
    except ImportError as error:
        raise DeviceUnavailable(
            f"PyCUDA cannot be loaded ({error}). Check the NVIDIA driver, and start containers with --runtime nvidia."
        ) from error
    try:
        cuda.init()
        cuda.Device(0)
    except cuda.Error as error:
        raise DeviceUnavailable(
            f"CUDA finds no GPU ({error}). Check the NVIDIA driver, that this user is in the group video, "
            "and that containers start with --runtime nvidia."
        ) from error
    return cuda


def import_bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceUnavailable(f"cuda-bindings cannot be loaded ({error}). {INSTALL_EXTRA}") from error
    return driver


def call(function: Any, *arguments: Any) -> Any:
    """Calls a function of cuda-bindings, and returns its result where it has one."""
    status, *results = function(*arguments)
    if int(status) != 0:
        raise CudaError(f"{function.__name__} failed: {status.name}")
    return results[0] if results else None
