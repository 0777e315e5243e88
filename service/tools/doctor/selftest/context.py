"""Asks the CUDA driver whether this process has a context, without ever loading that driver."""

import ctypes
import os
import re
from dataclasses import dataclass
from pathlib import Path

CUDA_ERROR_NOT_INITIALIZED = 3


@dataclass(frozen=True)
class CudaState:
    has_context: bool | None  # None where the driver would not say
    evidence: str


def cuda_state() -> CudaState:
    """Sees each device's primary context, and any context that is current in this thread."""
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    mapped = re.search(r" (/.*/libcuda\.so[.0-9]*)( \(deleted\))?$", maps, re.MULTILINE)
    if mapped is None:
        return CudaState(False, "libcuda is not mapped")
    current, count = ctypes.c_void_p(), ctypes.c_int()
    try:
        driver = ctypes.CDLL(mapped[1], os.RTLD_NOLOAD)
        status = driver.cuCtxGetCurrent(ctypes.byref(current))
        if current:
            return CudaState(True, "cuCtxGetCurrent gives a context")
        status = status or driver.cuDeviceGetCount(ctypes.byref(count))
        if status == CUDA_ERROR_NOT_INITIALIZED:
            return CudaState(False, "libcuda is mapped, and says that it was never initialised")
        for ordinal in range(count.value):
            device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
            status = status or driver.cuDeviceGet(ctypes.byref(device), ordinal)
            status = status or driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
            if active:
                return CudaState(True, "cuDevicePrimaryCtxGetState shows an active primary context")
    except (OSError, AttributeError) as error:
        return CudaState(None, f"libcuda is mapped, but cannot be asked ({error})")
    if status:
        return CudaState(None, f"libcuda is mapped, and answers with the error {status}")
    return CudaState(False, "libcuda is initialised, with no current context and no active primary one")
