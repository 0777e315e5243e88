"""A loadable on a DLA core. cuDLA takes one for each device handle, so each has a handle and a fence of its own."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from ctypes import addressof, c_void_p, pointer
from pathlib import Path

from engines.core.errors import DeviceUnavailable, ModelError
from engines.core.plan import Segment
from engines.dla import cudla, nvsci
from engines.dla.descriptors import Mismatch, match, read_descriptors
from engines.dla.library import DriverError
from engines.dla.remedies import REBUILD, REPORT

LOADABLE_FILE = "loadable.bin"
LOADABLE_FILES = "loadable*.bin"
LOADABLES_A_CORE = 16
LONGEST_TASK_MS = 1_000_000
TENSORRT_ENGINE_START = b"ftrt"
UNLOADABLE = ("cudlaErrorUmd", "cudlaErrorInvalidParam", "cudlaErrorInvalidModule")

_held: Counter[int] = Counter()  # by core, in this process


def loadable_file(segment: int) -> str:
    return LOADABLE_FILES.replace("*", f"-{segment + 1}") if segment else LOADABLE_FILE


def reserve_loadables(owner: ExitStack, core: int, count: int) -> None:
    """Of this process's alone. Where another has taken some, the driver refuses."""
    if _held[core] + count > LOADABLES_A_CORE:
        raise DeviceUnavailable(
            f"DLA core {core} holds at most {LOADABLES_A_CORE} loadables, one for each DLA segment of a model. "
            f"{_held[core]} are taken, and this model needs {count}. Lower max_dla_segments, or put fewer models on "
            "this core. A reload holds both versions of a changed model, so a restart may do where it does not."
        )
    _held[core] += count
    owner.callback(_held.subtract, {core: count})


def mismatch_error(path: Path, mismatch: Mismatch) -> ModelError:
    return ModelError(f"{path} does not match its plan: {mismatch}. {REBUILD} If it recurs: {REPORT}")


class Loadable:
    """`owner` frees it."""

    def __init__(self, owner: ExitStack, path: Path, segment: Segment, core: int, task_timeout_s: float) -> None:
        self.path, self._owner, self._cudla = path, owner, cudla.load()
        self._content = _read(path)  # cuDLA may read it for as long as the module is loaded
        self.device, self._module = c_void_p(), c_void_p()
        self._cudla.cudlaCreateDevice(core, self.device, cudla.CUDLA_STANDALONE)
        owner.callback(self._cudla.cudlaDestroyDevice, self.device)
        self._load()
        self.device_version = self._read_device_version()
        self.task_timeout_set = self._set_task_timeout(task_timeout_s)

        inputs = read_descriptors(self._module, cudla.CUDLA_NUM_INPUT_TENSORS, cudla.CUDLA_INPUT_TENSOR_DESCRIPTORS)
        outputs = read_descriptors(self._module, cudla.CUDLA_NUM_OUTPUT_TENSORS, cudla.CUDLA_OUTPUT_TENSOR_DESCRIPTORS)
        try:
            self.inputs = list(zip(inputs, match(inputs, segment.inputs), strict=True))
            self.outputs = list(zip(outputs, match(outputs, segment.outputs), strict=True))
        except Mismatch as error:
            raise mismatch_error(path, error) from error

        sync, self.wait_context = nvsci.allocate_sync(
            owner, lambda signaler: self._cudla.cudlaGetNvSciSyncAttributes(signaler, cudla.CUDLA_NVSCISYNC_ATTR_SIGNAL)
        )
        self._semaphore = c_void_p()
        description = cudla.cudlaExternalSemaphoreHandleDesc(sync)
        self._cudla.cudlaImportExternalSemaphore(self.device, description, self._semaphore, 0)
        owner.callback(self._cudla.cudlaMemUnregister, self.device, self._semaphore)

    def describe_task(self, buffers: Mapping[str, c_void_p], fence: nvsci.Fence) -> cudla.cudlaTask:
        """A run on these NvSci buffers, given by tensor name. The fence must outlive it."""
        inputs, outputs = (
            (c_void_p * len(side))(*(self._import(buffers[spec.name], descriptor.size) for descriptor, spec in side))
            for side in (self.inputs, self.outputs)
        )
        end = cudla.CudlaFence(addressof(fence), cudla.CUDLA_NVSCISYNC_FENCE)
        return cudla.cudlaTask(
            moduleHandle=self._module,
            inputTensor=inputs,
            numInputTensors=len(inputs),
            outputTensor=outputs,
            numOutputTensors=len(outputs),
            signalEvents=pointer(cudla.cudlaSignalEvents(pointer(self._semaphore), pointer(end), 1)),
        )

    def _load(self) -> None:
        try:
            self._cudla.cudlaModuleLoadFromMemory(self.device, self._content, len(self._content), self._module, 0)
        except DriverError as error:
            if error.status_name not in UNLOADABLE:
                raise
            cause = (
                "a TensorRT engine, and cuDLA needs a loadable built for standalone use"
                if self._content.startswith(TENSORRT_ENGINE_START)
                else "cut short, damaged, not a loadable, or built for another board or JetPack"
            )
            raise ModelError(f"{self.path} cannot be loaded: {error}. The file is {cause}. {REBUILD}") from error
        self._owner.callback(self._cudla.cudlaModuleUnload, self._module, 0)

    def _import(self, buffer: c_void_p, size: int) -> c_void_p:
        address, description = c_void_p(), cudla.cudlaExternalMemoryHandleDesc(buffer, size)
        self._cudla.cudlaImportExternalMemory(self.device, description, address, cudla.CUDLA_READ_WRITE_PERM)
        self._owner.callback(self._cudla.cudlaMemUnregister, self.device, address)
        return address

    def _read_device_version(self) -> int | None:
        attribute = cudla.cudlaDevAttribute()
        try:
            self._cudla.cudlaDeviceGetAttribute(self.device, cudla.CUDLA_DEVICE_VERSION, attribute)
        except DriverError:
            return None
        return int(attribute.deviceVersion)

    def _set_task_timeout(self, seconds: float) -> bool:
        """Lets the driver, where it is new enough, free a hung core for the next process sooner than its own 30 s."""
        try:
            self._cudla.cudlaSetTaskTimeoutInMs(self.device, min(math.ceil(seconds * 1000), LONGEST_TASK_MS))
        except (AttributeError, DriverError):
            return False
        return True


def _read(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error.strerror}). {REBUILD}") from error
    if not content:
        raise ModelError(f"{path} is empty. {REBUILD}")
    return content
