"""One GPU as two devices with one memory, by green contexts, and the work that runs on each."""

import ctypes
import subprocess
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.borrowed_stream import BorrowingEngine
from engines.core.errors import AbreastError
from engines.gpu.driver import call, import_bindings

GENERATOR_BYTES = 1 << 30  # far more than the L2 cache
WORD_BYTES = 16
BLOCK_THREADS, WARP_THREADS = 1024, 32
GENERATOR_CYCLES = 4_000_000  # about 2 ms a launch
PATTERN = 0x5EED5EED


class SplitGpu:
    """Makes the primary context current on this thread, for the life of the process."""

    def __init__(self, small_multiprocessors: int) -> None:
        self.driver = driver = import_bindings()
        call(driver.cuInit, 0)
        device = call(driver.cuDeviceGet, 0)
        call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, device))
        self.name: str = call(driver.cuDeviceGetName, 128, device).split(b"\0")[0].decode()
        whole = call(driver.cuDeviceGetDevResource, device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
        status, groups, _, rest = driver.cuDevSmResourceSplitByCount(1, whole, 0, small_multiprocessors)
        if int(status) != 0:
            raise AbreastError(f"This GPU cannot be split ({status.name}). It takes a driver for CUDA 12.4 or later.")
        self.small, self.large = (_Part(driver, device, resource) for resource in (groups[0], rest))
        self._module = call(driver.cuModuleLoadData, _compile())

    def kernel(self, name: str) -> Any:
        return call(self.driver.cuModuleGetFunction, self._module, name.encode())


class _Part:
    def __init__(self, driver: Any, device: Any, resource: Any) -> None:
        self._driver = driver
        self.multiprocessors: int = resource.sm.smCount
        description = call(driver.cuDevResourceGenerateDesc, [resource], 1)
        flag = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        self._context = call(driver.cuGreenCtxCreate, description, device, flag)

    def stream(self) -> int:
        flag = self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(call(self._driver.cuGreenCtxStreamCreate, self._context, flag, 0))


def _compile() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "load.cubin"
        try:
            subprocess.run(
                ["nvcc", "-cubin", "-arch=native", "-o", cubin, Path(__file__).with_name("gpu_load.cu")], check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            raise AbreastError(f"The load kernels need CUDA's nvcc on the PATH ({error}).") from error
        return cubin.read_bytes()


def _is_done(driver: Any, status: Any) -> bool:
    if status == driver.CUresult.CUDA_ERROR_NOT_READY:
        return False
    if int(status) != 0:
        raise AbreastError(f"The GPU failed: {status.name}.")
    return True


class EngineWork:
    """The product's engine, on a stream of the caller's, with its input already in the first slot."""

    depth = runs = 1

    def __init__(self, gpu: SplitGpu, engine: BorrowingEngine, stream: int) -> None:
        self._driver, self._engine, self._stream = gpu.driver, engine, gpu.driver.CUstream(stream)

    def submit(self) -> None:
        self._engine.runs = self.runs
        self._engine.submit(self._engine.slots[0])

    def collect(self) -> bool:
        done = _is_done(self._driver, self._driver.cuStreamQuery(self._stream)[0])
        if done:
            self._engine.wait(self._engine.slots[0])
        return done


class _CopyWork:
    depth, runs = 2, 1

    def __init__(self, gpu: SplitGpu, kernel: str, size: int) -> None:
        self._size, self._words = size, size // WORD_BYTES
        self._driver = driver = gpu.driver
        self._kernel, self._blocks = gpu.kernel(kernel), gpu.large.multiprocessors
        self._stream = driver.CUstream(gpu.large.stream())
        self._source, self._target = (int(call(driver.cuMemAlloc, self._size)) for _ in range(2))
        for buffer, value in ((self._source, PATTERN), (self._target, 0)):
            call(driver.cuMemsetD32Async, buffer, value, self._size // 4, self._stream)
        call(driver.cuStreamSynchronize, self._stream)
        untimed = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._spare = [call(driver.cuEventCreate, untimed) for _ in range(self.depth)]
        self._pending: deque[Any] = deque()

    def collect(self) -> bool:
        done = _is_done(self._driver, self._driver.cuEventQuery(self._pending[0])[0])
        if done:
            self._spare.append(self._pending.popleft())
        return done

    def _launch(self, values: tuple[int, ...] = (), types: tuple[type, ...] = ()) -> None:
        arguments = (
            (self._source, self._target, self._words, *values),
            (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, *types),
        )
        shape = (self._blocks, 1, 1, BLOCK_THREADS, 1, 1)
        for _ in range(self.runs):
            call(self._driver.cuLaunchKernel, self._kernel, *shape, 0, self._stream, arguments, 0)
        self._pending.append(self._spare.pop())
        call(self._driver.cuEventRecord, self._pending[-1], self._stream)


class FloodWork(_CopyWork):
    def __init__(self, gpu: SplitGpu, size: int) -> None:
        super().__init__(gpu, "flood", size)
        self.traffic_bytes = 2 * size

    def submit(self) -> None:
        self._launch()

    def has_copied_everything(self) -> bool:
        copy = np.empty(self._size // 4, np.uint32)
        call(self._driver.cuMemcpyDtoH, copy.ctypes.data, self._target, self._size)
        return bool((copy == PATTERN).all())


class GeneratorWork(_CopyWork):
    def __init__(self, gpu: SplitGpu) -> None:
        super().__init__(gpu, "generate", GENERATOR_BYTES)
        self.level = 0.0
        self._start = 0
        self._counter = int(call(self._driver.cuMemAlloc, 8))
        self.take_bytes()

    def submit(self) -> None:
        copiers = WARP_THREADS * round(self.level * BLOCK_THREADS / WARP_THREADS)
        self._start = (self._start + 3 * self._words // 8) % self._words  # away from what is in the cache
        self._launch((self._start, copiers, GENERATOR_CYCLES, self._counter), (*[ctypes.c_uint] * 3, ctypes.c_void_p))

    def take_bytes(self) -> int:
        words = np.zeros(1, np.uint64)
        call(self._driver.cuMemcpyDtoH, words.ctypes.data, self._counter, 8)
        call(self._driver.cuMemsetD32Async, self._counter, 0, 2, self._stream)
        return 2 * WORD_BYTES * int(words[0])
