"""The jobs inside a lane, and which to work on next. The caller holds the lock."""

import bisect
import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Final

from engines.core.engine import Slot
from engines.core.payloads import Options
from service.lanes.handles import unpack_options
from service.lanes.messages import SubmitJob
from service.lanes.models import LoadedModel

# Jobs of a model that are decoded before their grant, beyond one for each decoder. The rest of a deep queue stays
# encoded, and so stays small.
_DECODE_AHEAD: Final = 4


class WorkItem:
    granted: bool = False
    in_hand: bool = False  # a host thread is preparing or loading it
    dropped: bool = False
    prepared: Any = None
    slot: Slot | None = None
    prepare_s: float = 0.0
    started: float = 0.0

    def __init__(self, job: SubmitJob, model: LoadedModel) -> None:
        self.job, self.model = job, model
        self.options: Options = unpack_options(job.options)
        self.permitted: bool = job.is_permitted
        self.urgency: tuple[float, ...] = job.priority, job.deadline, job.id
        self.rank: tuple[float, ...] = self.urgency  # granted jobs first, in the order of their grants


_by_urgency, _by_rank = attrgetter("urgency"), attrgetter("rank")


def _has_slot_for(item: WorkItem) -> bool:
    """The last slot is kept for a granted job, which would otherwise wait behind held ones for ever."""
    return len(item.model.free_slots) > (not item.granted)


@dataclass(slots=True)
class _ModelQueue:
    waiting: list[WorkItem] = field(default_factory=list)  # by urgency
    # Those of them that a host thread could take, by rank.
    to_prepare: list[WorkItem] = field(default_factory=list)
    to_load: list[WorkItem] = field(default_factory=list)

    def list_of(self, item: WorkItem) -> list[WorkItem] | None:
        if item.in_hand or item.slot is not None:
            return None
        return self.to_prepare if item.prepared is None else self.to_load


class WorkQueue:
    """Each priority has all the decoders that higher ones leave, whatever lower ones are decoding."""

    def __init__(self, decoders: int) -> None:
        self.waiting: dict[int, WorkItem] = {}  # not yet on the device
        self.ran: deque[WorkItem] = deque()  # off the device, with outputs to read
        self.decoding: list[int] = []  # the priorities of the jobs in the decoders, ascending
        self._queues: dict[LoadedModel, _ModelQueue] = {}
        self._granted: list[WorkItem] = []
        self._unasked: list[WorkItem] = []  # prepared and without a grant, for which the front has not been asked
        self._grant_numbers = itertools.count()
        self._decoders = decoders

    def add(self, job: SubmitJob, model: LoadedModel) -> None:
        item = self.waiting[job.id] = WorkItem(job, model)
        queue = self._queues.get(model) or self._queues.setdefault(model, _ModelQueue())
        bisect.insort(queue.waiting, item, key=_by_urgency)
        bisect.insort(queue.to_prepare, item, key=_by_rank)

    def grant(self, item: WorkItem) -> None:
        if item.granted:  # by the lane itself
            return
        item.granted, item.rank = True, (-math.inf, next(self._grant_numbers))
        self._granted.append(item)
        if items := self._queues[item.model].list_of(item):
            items.remove(item)
            bisect.insort(items, item, key=_by_rank)
        if item in self._unasked:
            self._unasked.remove(item)

    def remove(self, item: WorkItem) -> None:
        del self.waiting[item.job.id]
        queue = self._queues[item.model]
        queue.waiting.remove(item)
        if items := queue.list_of(item):
            items.remove(item)
        if item.granted:
            self._granted.remove(item)
        elif item in self._unasked:
            self._unasked.remove(item)

    def forget(self, model: LoadedModel) -> None:
        """None of its jobs is waiting."""
        self._queues.pop(model, None)

    def needing_grants(self) -> list[WorkItem]:
        """When the device has no granted job to go on with: the prepared ones that are not permitted, each only once.

        The most urgent of those that are permitted gets its grant here.
        """
        if not self._unasked or any(item.prepared is not None for item in self._granted):
            return []
        items = [item for item in self._unasked if not item.permitted]
        self._unasked = [item for item in self._unasked if item.permitted]
        if self._unasked:
            self.grant(min(self._unasked, key=_by_urgency))
        return items

    def revoke(self) -> None:
        for item in self.waiting.values():
            item.permitted = False

    def next_for_device(self) -> WorkItem | None:
        for item in self._granted:
            if item.slot is not None and not item.in_hand:
                return item
        return None

    def next_for_host(self) -> WorkItem | None:
        """The job to prepare or, where it is prepared, to load."""
        best = None
        for queue in self._queues.values():
            if queue.to_load:
                item = queue.to_load[0]
                if _has_slot_for(item) and (best is None or item.rank < best.rank):
                    best = item
            if queue.to_prepare and (first := self._next_to_prepare(queue)):
                best = first if best is None or first.rank < best.rank else best
        return best

    def take(self, item: WorkItem) -> None:
        item.in_hand = True
        if item.prepared is None:
            self._queues[item.model].to_prepare.remove(item)
            bisect.insort(self.decoding, item.job.priority)
        else:
            self._queues[item.model].to_load.remove(item)
            item.slot = item.model.free_slots.pop()

    def offer_slot(self, item: WorkItem) -> None:
        """To a job that has just been prepared, so that its thread loads the pixels while they are in its cache."""
        if not item.dropped and _has_slot_for(item):
            to_load = self._queues[item.model].to_load
            if not to_load or item.rank < to_load[0].rank:
                item.slot = item.model.free_slots.pop()

    def put_back(self, item: WorkItem, *, from_decoder: bool) -> None:
        item.in_hand = False
        if from_decoder:
            self.decoding.remove(item.job.priority)
            if item.dropped:
                return
            if item.slot is None:
                bisect.insort(self._queues[item.model].to_load, item, key=_by_rank)
            if not item.granted:
                self._unasked.append(item)

    def release_slot(self, item: WorkItem) -> None:
        if item.slot is not None:
            item.model.free_slots.append(item.slot)
            item.slot = None

    def _next_to_prepare(self, queue: _ModelQueue) -> WorkItem | None:
        item: WorkItem | None = queue.to_prepare[0]
        if len(self.decoding) >= self._decoders:
            busy_with = self.decoding[self._decoders - 1]
            if queue.waiting[0].job.priority >= busy_with:
                return None
            item = next((each for each in queue.to_prepare if each.job.priority < busy_with), None)
        ahead = self._decoders + _DECODE_AHEAD
        if item is None or item.granted or len(queue.waiting) <= ahead or item.urgency < queue.waiting[ahead].urgency:
            return item
        return None
