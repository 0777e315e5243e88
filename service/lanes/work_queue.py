"""The jobs inside a lane, and which to work on next. The caller holds the lock."""

import bisect
from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from engines.core.engine import Slot
from engines.core.payloads import Options
from service.lanes.handles import unpack_options
from service.lanes.messages import SubmitJob
from service.lanes.models import LoadedModel

# Jobs of a model that are decoded before their grant, beyond one for each decoder. The rest of a deep queue stays
# encoded, and so stays small.
_DECODE_AHEAD = 4


@dataclass(eq=False, slots=True)
class WorkItem:
    job: SubmitJob
    model: LoadedModel
    options: Options
    urgency: tuple[int, float, int]
    granted: bool = False
    in_hand: bool = False  # a host thread is preparing or loading it
    dropped: bool = False
    prepared: Any = None
    slot: Slot | None = None
    prepare_s: float = 0.0
    started: float = 0.0


_by_urgency = attrgetter("urgency")


class WorkQueue:
    """Each priority has all the decoders that higher ones leave, whatever lower ones are decoding."""

    def __init__(self, decoders: int) -> None:
        self.waiting: dict[int, WorkItem] = {}  # not yet on the device
        self.ran: deque[WorkItem] = deque()  # off the device, with outputs to read
        self.decoding: list[int] = []  # the priorities of the jobs in the decoders, ascending
        self._by_model: dict[str, list[WorkItem]] = {}  # by urgency
        self._granted: list[WorkItem] = []
        self._unasked: list[WorkItem] = []  # prepared and without a grant, for which the front has not been asked
        self._decoders = decoders

    def add(self, job: SubmitJob, model: LoadedModel) -> None:
        urgency = job.priority, job.deadline, job.id
        item = self.waiting[job.id] = WorkItem(job, model, unpack_options(job.options), urgency)
        bisect.insort(self._by_model.setdefault(job.model, []), item, key=_by_urgency)

    def grant(self, item: WorkItem) -> None:
        item.granted = True
        self._granted.append(item)
        if item in self._unasked:
            self._unasked.remove(item)

    def remove(self, item: WorkItem) -> None:
        del self.waiting[item.job.id]
        self._by_model[item.job.model].remove(item)
        if item.granted:
            self._granted.remove(item)
        elif item in self._unasked:
            self._unasked.remove(item)

    def needing_grants(self) -> list[WorkItem]:
        """The prepared jobs, each only once, when the device has no granted one to go on with."""
        if not self._unasked or any(item.prepared is not None for item in self._granted):
            return []
        items, self._unasked = self._unasked, []
        return items

    def next_for_device(self) -> WorkItem | None:
        for item in self._granted:
            if item.slot is not None and not item.in_hand:
                return item
        return None

    def next_for_host(self) -> WorkItem | None:
        """The job to prepare or, where it is prepared, to load."""
        best = self._first_workable(self._granted)
        if best is None:
            for items in self._by_model.values():
                item = self._first_workable(items[: self._decoders + _DECODE_AHEAD])
                if item is not None and (best is None or item.urgency < best.urgency):
                    best = item
        return best

    def take(self, item: WorkItem) -> None:
        item.in_hand = True
        if item.prepared is None:
            bisect.insort(self.decoding, item.job.priority)
        else:
            item.slot = item.model.free_slots.pop()

    def put_back(self, item: WorkItem) -> None:
        item.in_hand = False
        if item.slot is None:
            self.decoding.remove(item.job.priority)
            if not (item.granted or item.dropped):
                self._unasked.append(item)

    def release_slot(self, item: WorkItem) -> None:
        if item.slot is not None:
            item.model.free_slots.append(item.slot)
            item.slot = None

    def _first_workable(self, items: list[WorkItem]) -> WorkItem | None:
        decoding, decoders = self.decoding, self._decoders
        for item in items:
            if item.in_hand or item.slot is not None:
                continue
            if item.prepared is None:
                if len(decoding) < decoders or item.job.priority < decoding[decoders - 1]:
                    return item
            # The last slot is kept for a granted job, which would otherwise wait behind held ones for ever.
            elif len(item.model.free_slots) > (0 if item.granted else 1):
                return item
        return None
