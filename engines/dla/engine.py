"""A DLA core as a device: cuDLA in standalone mode, with no CUDA context."""

import math
from collections import deque
from contextlib import ExitStack, suppress
from ctypes import addressof, c_uint8, c_void_p, pointer
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from engines.core.engine import Engine, Slot
from engines.core.errors import DeviceFault, DeviceUnavailable, ModelError
from engines.core.plan import Artifact, Plan, TensorSpec
from engines.core.tensors import TensorBuffer
from engines.dla import cudla, nvsci
from engines.dla.descriptors import Descriptor, Mismatch, match, read_descriptors
from engines.dla.library import DriverError
from engines.dla.probe import core_count
from engines.dla.remedies import REBUILD, REPORT, explain

LOADABLE_FILE = "loadable.bin"
TENSORRT_ENGINE_START = b"ftrt"
LONGEST_TASK_MS = 1_000_000
UNLOADABLE = ("cudlaErrorUmd", "cudlaErrorInvalidParam", "cudlaErrorInvalidModule")

# A DLA task cannot be cancelled, so all that a failed one may still touch stays until the process ends.
_faulted: list["DlaEngine"] = []


@dataclass(frozen=True)
class _Task:
    """All that a slot's submission needs, made once."""

    description: cudla.cudlaTask
    fence: nvsci.Fence


class DlaEngine(Engine):
    queue_depth = 2  # the core starts the second task while the CPU is still waking from the first

    def __init__(self, artifact: Artifact, *, core: int = 0, slots: int = 1, timeout_s: float = 2.0) -> None:
        cores = core_count()
        if not 0 <= core < cores:
            names = " or ".join(f'"dla:{index}"' for index in range(cores))
            raise DeviceUnavailable(f"This board has no DLA core {core}. Use {names}.")
        self.slots = []
        self._core = core
        self._timeout_s = min(timeout_s, LONGEST_TASK_MS / 1000)
        self._cudla, self._nvscisync = cudla.load(), nvsci.load_sync()
        self._tasks: dict[Slot, _Task] = {}
        self._in_flight: deque[Slot] = deque()
        self._fault: str | None = None
        path = artifact.folder / LOADABLE_FILE
        self._loadable = _read_loadable(path)  # cuDLA may read it for as long as the module is loaded
        try:
            with ExitStack() as self._owner:
                self._open(artifact.plan, slots)
                self._owner = self._owner.pop_all()
        except Mismatch as error:
            raise ModelError(f"{path} does not match its plan: {error}. {REBUILD} If it recurs: {REPORT}") from error
        except DriverError as error:
            if error.call == "cudlaModuleLoadFromMemory" and error.status_name in UNLOADABLE:
                cause = (
                    "a TensorRT engine, and cuDLA needs a loadable built for standalone use"
                    if self._loadable.startswith(TENSORRT_ENGINE_START)
                    else "cut short, damaged, not a loadable, or built for another board or JetPack"
                )
                raise ModelError(f"{path} cannot be loaded: {error}. The file is {cause}. {REBUILD}") from error
            raise DeviceUnavailable(f"DLA core {core} cannot be set up: {explain(error)}") from error

    def submit(self, slot: Slot) -> None:
        self._require_health()
        if slot not in self._tasks or slot in self._in_flight or len(self._in_flight) >= self.queue_depth:
            raise ValueError("The slot is not an idle one of this engine, or the queue is full")
        task = self._tasks[slot]
        try:
            self._cudla.cudlaSubmitTask(self._device, task.description, 1, None, 0)
        except DriverError as error:
            self._fail(explain(error))
        # A wait on an empty fence succeeds at once, which would pass off the last outputs as new.
        if not any(task.fence.payload):
            self._fail(f"cudlaSubmitTask gave no fence to wait on. {REPORT}")
        self._in_flight.append(slot)

    def wait(self, slot: Slot) -> None:
        self._require_health()
        if not self._in_flight or self._in_flight[0] is not slot:
            raise ValueError("The slot is not the oldest one submitted")
        fence = self._tasks[slot].fence
        try:
            self._nvscisync.NvSciSyncFenceWait(fence, self._wait_context, math.ceil(self._timeout_s * 1e6))
            self._cudla.cudlaGetLastError(self._device)  # a failed task signals its fence too
        except DriverError as error:
            if error.status == nvsci.TIMEOUT:
                self._fail(
                    f"{error}, as a task did not end within {self._timeout_s:g} s. If the model needs longer, raise "
                    "device_timeout_s; otherwise the core has hung, and `dmesg` may say why."
                )
            self._fail(explain(error))
        self._nvscisync.NvSciSyncFenceClear(fence)
        self._in_flight.popleft()

    def close(self) -> None:
        with suppress(DeviceFault):  # freeing what a task still uses can crash the process
            while self._in_flight:
                self.wait(self._in_flight[0])
        if self._fault is not None:
            return
        self.slots, self._tasks = [], {}
        try:
            self._owner.close()
        except DriverError as error:
            self._fail(explain(error))

    def _require_health(self) -> None:
        if self._fault is not None:
            raise DeviceFault(self._fault)

    def _fail(self, reason: str) -> NoReturn:
        self._fault = f"DLA core {self._core} failed: {reason}"
        _faulted.append(self)
        raise DeviceFault(self._fault)

    def _open(self, plan: Plan, slots: int) -> None:
        self._device, self._module = c_void_p(), c_void_p()
        self._cudla.cudlaCreateDevice(self._core, self._device, cudla.CUDLA_STANDALONE)
        self._owner.callback(self._cudla.cudlaDestroyDevice, self._device)
        self._cudla.cudlaModuleLoadFromMemory(self._device, self._loadable, len(self._loadable), self._module, 0)
        self._owner.callback(self._cudla.cudlaModuleUnload, self._module, 0)
        self.device_version = self._read_device_version()
        self.task_timeout_set = self._set_task_timeout()

        inputs = read_descriptors(self._module, cudla.CUDLA_NUM_INPUT_TENSORS, cudla.CUDLA_INPUT_TENSOR_DESCRIPTORS)
        outputs = read_descriptors(self._module, cudla.CUDLA_NUM_OUTPUT_TENSORS, cudla.CUDLA_OUTPUT_TENSOR_DESCRIPTORS)
        self._inputs = list(zip(inputs, match(inputs, plan.inputs), strict=True))
        self._outputs = list(zip(outputs, match(outputs, plan.outputs), strict=True))

        self._buffer_module = nvsci.open_buffer_module(self._owner)
        sync, self._wait_context = nvsci.allocate_sync(
            self._owner,
            lambda signaler: self._cudla.cudlaGetNvSciSyncAttributes(signaler, cudla.CUDLA_NVSCISYNC_ATTR_SIGNAL),
        )
        self._semaphore = c_void_p()
        description = cudla.cudlaExternalSemaphoreHandleDesc(sync)
        self._cudla.cudlaImportExternalSemaphore(self._device, description, self._semaphore, 0)
        self._owner.callback(self._cudla.cudlaMemUnregister, self._device, self._semaphore)
        for _ in range(slots):
            self._add_slot(plan)

    def _read_device_version(self) -> int | None:
        attribute = cudla.cudlaDevAttribute()
        try:
            self._cudla.cudlaDeviceGetAttribute(self._device, cudla.CUDLA_DEVICE_VERSION, attribute)
        except DriverError:
            return None
        return int(attribute.deviceVersion)

    def _set_task_timeout(self) -> bool:
        """Lets the driver, where it is new enough, free a hung core for the next process sooner than its own 30 s."""
        # The driver may count time spent behind another task, and the wait on the fence is the limit that matters.
        milliseconds = min(math.ceil(self._timeout_s * self.queue_depth * 1000), LONGEST_TASK_MS)
        try:
            self._cudla.cudlaSetTaskTimeoutInMs(self._device, milliseconds)
        except (AttributeError, DriverError):
            return False
        return True

    def _add_slot(self, plan: Plan) -> None:
        inputs, input_addresses = self._allocate(self._inputs)
        outputs, output_addresses = self._allocate(self._outputs)
        fence = nvsci.Fence()
        end = cudla.CudlaFence(addressof(fence), cudla.CUDLA_NVSCISYNC_FENCE)
        description = cudla.cudlaTask(
            moduleHandle=self._module,
            inputTensor=(c_void_p * len(inputs))(*input_addresses),
            numInputTensors=len(inputs),
            outputTensor=(c_void_p * len(outputs))(*output_addresses),
            numOutputTensors=len(outputs),
            signalEvents=pointer(cudla.cudlaSignalEvents(pointer(self._semaphore), pointer(end), 1)),
        )
        slot = Slot(
            {spec.name: inputs[spec.name] for spec in plan.inputs},
            {spec.name: outputs[spec.name] for spec in plan.outputs},
        )
        self._tasks[slot] = _Task(description, fence)
        self.slots.append(slot)

    def _allocate(self, tensors: list[tuple[Descriptor, TensorSpec]]) -> tuple[dict[str, TensorBuffer], list[c_void_p]]:
        """Zeroed buffers as the CPU sees them, and their addresses on the DLA."""
        buffers, addresses = {}, []
        for descriptor, spec in tensors:
            shared = nvsci.allocate_buffer(self._owner, self._buffer_module, descriptor.size)
            on_dla, on_cpu = c_void_p(), c_void_p()
            description = cudla.cudlaExternalMemoryHandleDesc(shared, descriptor.size)
            self._cudla.cudlaImportExternalMemory(self._device, description, on_dla, cudla.CUDLA_READ_WRITE_PERM)
            self._owner.callback(self._cudla.cudlaMemUnregister, self._device, on_dla)
            nvsci.load_buf().NvSciBufObjGetCpuPtr(shared, on_cpu)
            memory = np.ctypeslib.as_array((c_uint8 * descriptor.size).from_address(on_cpu.value or 0))
            memory.fill(0)
            buffers[spec.name] = TensorBuffer(spec, memory, descriptor.row_pitch, uncached=True)
            addresses.append(on_dla)
        return buffers, addresses


def _read_loadable(path: Path) -> bytes:
    try:
        loadable = path.read_bytes()
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error.strerror}). {REBUILD}") from error
    if not loadable:
        raise ModelError(f"{path} is empty. {REBUILD}")
    return loadable
