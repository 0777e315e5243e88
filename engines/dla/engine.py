"""A DLA core as a device: cuDLA in standalone mode, with no CUDA context."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from ctypes import c_uint8, c_void_p
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from engines.core.engine import Engine, Slot
from engines.core.errors import DeviceFault, DeviceUnavailable
from engines.core.plan import Artifact, Plan, TensorSpec
from engines.core.tensors import TensorBuffer
from engines.dla import cudla, nvsci
from engines.dla.descriptors import Descriptor, Mismatch
from engines.dla.library import DriverError
from engines.dla.loadables import LONGEST_TASK_MS, Loadable, loadable_file, mismatch_error, reserve_loadables
from engines.dla.probe import core_count
from engines.dla.remedies import REPORT, explain

# A DLA task cannot be cancelled, so all that a failed one may still touch stays until the process ends.
_faulted: list["DlaEngine"] = []


@dataclass(frozen=True)
class _Task:
    """All that the submission of one segment on one slot needs, made once."""

    loadable: Loadable
    description: cudla.cudlaTask
    fence: nvsci.Fence


class DlaEngine(Engine):
    """A slot's outputs are those of all DLA segments. A later segment that reads one takes it where it lies."""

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
        self._tasks: dict[tuple[Slot, int], _Task] = {}  # by slot and segment
        self._in_flight: dict[Slot, _Task] = {}  # the oldest first
        self._fault: str | None = None
        try:
            with ExitStack() as self._owner:
                self._open(artifact, slots)
                self._owner = self._owner.pop_all()
        except DriverError as error:
            raise DeviceUnavailable(f"DLA core {core} cannot be set up: {explain(error)}") from error

    def submit(self, slot: Slot) -> None:
        self._require_health()
        task = self._tasks.get((slot, slot.segment))
        if task is None or slot in self._in_flight or len(self._in_flight) >= self.queue_depth:
            raise ValueError("The slot is not an idle one of this engine at a DLA segment, or the queue is full")
        try:
            self._cudla.cudlaSubmitTask(task.loadable.device, task.description, 1, None, 0)
        except DriverError as error:
            self._fail(explain(error))
        # A wait on an empty fence succeeds at once, which would pass off the last outputs as new.
        if not any(task.fence.payload):
            self._fail(f"cudlaSubmitTask gave no fence to wait on. {REPORT}")
        self._in_flight[slot] = task

    def wait(self, slot: Slot) -> None:
        self._require_health()
        if next(iter(self._in_flight), None) is not slot:
            raise ValueError("The slot is not the oldest one submitted")
        task = self._in_flight[slot]
        try:
            self._nvscisync.NvSciSyncFenceWait(task.fence, task.loadable.wait_context, math.ceil(self._timeout_s * 1e6))
            self._cudla.cudlaGetLastError(task.loadable.device)  # a failed task signals its fence too
        except DriverError as error:
            if error.status == nvsci.TIMEOUT:
                self._fail(
                    f"{error}, as a task did not end within {self._timeout_s:g} s. If the model needs longer, raise "
                    "device_timeout_s; otherwise the core has hung, and `dmesg` may say why."
                )
            self._fail(explain(error))
        self._nvscisync.NvSciSyncFenceClear(task.fence)
        del self._in_flight[slot]

    def close(self) -> None:
        with suppress(DeviceFault):  # freeing what a task still uses can crash the process
            while self._in_flight:
                self.wait(next(iter(self._in_flight)))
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

    def _open(self, artifact: Artifact, slots: int) -> None:
        segments = artifact.plan.device_segments()
        reserve_loadables(self._owner, self._core, len(segments))
        # The driver may count time spent behind another task, and the wait on the fence is the limit that matters.
        task_timeout_s = self._timeout_s * self.queue_depth
        self.loadables = {
            index: Loadable(self._owner, artifact.folder / loadable_file(index), segment, self._core, task_timeout_s)
            for index, segment in segments.items()
        }
        tensors = _all_tensors(self.loadables.values())
        self._buffer_module = nvsci.open_buffer_module(self._owner)
        for _ in range(slots):
            self._add_slot(artifact.plan, tensors)

    def _add_slot(self, plan: Plan, tensors: Mapping[TensorSpec, Descriptor]) -> None:
        shared, buffers = {}, {}
        for spec, descriptor in tensors.items():
            shared[spec.name] = nvsci.allocate_buffer(self._owner, self._buffer_module, descriptor.size)
            on_cpu = c_void_p()
            nvsci.load_buf().NvSciBufObjGetCpuPtr(shared[spec.name], on_cpu)
            memory = np.ctypeslib.as_array((c_uint8 * descriptor.size).from_address(on_cpu.value or 0))
            memory.fill(0)
            buffers[spec.name] = TensorBuffer(spec, memory, descriptor.row_pitch, uncached=True)
        outputs = [spec for segment in plan.device_segments().values() for spec in segment.outputs]
        slot = Slot(
            {spec.name: buffers[spec.name] for spec in plan.inputs}, {spec.name: buffers[spec.name] for spec in outputs}
        )
        for index, loadable in self.loadables.items():
            fence = nvsci.Fence()
            self._tasks[slot, index] = _Task(loadable, loadable.describe_task(shared, fence), fence)
        self.slots.append(slot)


def _all_tensors(loadables: Iterable[Loadable]) -> dict[TensorSpec, Descriptor]:
    """Each once, however many segments have it."""
    tensors: dict[TensorSpec, Descriptor] = {}
    for loadable in loadables:
        for descriptor, spec in (*loadable.inputs, *loadable.outputs):
            if (size := tensors.setdefault(spec, descriptor).size) != descriptor.size:
                difference = f"{spec.name!r} has {descriptor.size} bytes here, and {size} in an earlier segment"
                raise mismatch_error(loadable.path, Mismatch(difference))
    return tensors
