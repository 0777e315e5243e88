"""The jobs inside a lane, and which to work on next. The caller holds the lock."""

import bisect
import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Final

from service.lanes.models import LoadedModel
from service.lanes.work_item import WorkItem

# Jobs of a model that are decoded before their grant, beyond one for each decoder and a batch. The rest of a deep queue
# stays encoded, and so stays small.
_DECODE_AHEAD: Final = 3


_by_urgency, _by_rank = attrgetter("urgency"), attrgetter("rank")


def _has_slots_for(item: WorkItem) -> bool:
    """The last run's slots are kept for a granted job, which would otherwise wait behind held ones for ever."""
    return len(item.model.free_slots) >= item.inputs + (0 if item.granted else item.model.max_batch)


def _first_of(one: WorkItem | None, other: WorkItem | None) -> WorkItem | None:
    return other if one is None or (other is not None and other.rank < one.rank) else one


def _take_slots(item: WorkItem) -> None:
    free = item.model.free_slots
    item.slots = free[-item.inputs :]
    del free[-item.inputs :]


@dataclass(slots=True)
class _ModelQueue:
    waiting: list[WorkItem] = field(default_factory=list)  # by urgency
    # Those of them that a host thread could take, by rank.
    to_decode: list[WorkItem] = field(default_factory=list)
    to_continue: list[WorkItem] = field(default_factory=list)  # crops and later segments
    to_load: list[WorkItem] = field(default_factory=list)

    def list_of(self, item: WorkItem) -> list[WorkItem] | None:
        if item.in_hand or item.is_loaded:
            return None
        return self.to_load if item.is_prepared else self.to_prepare(item)

    def to_prepare(self, item: WorkItem) -> list[WorkItem]:
        return self.to_continue if item.is_later_stage else self.to_decode


class WorkQueue:
    """Each priority has all the decoders that higher ones leave, whatever lower ones are decoding.

    A later stage waits only for other later stages, so that new images cannot make a request late once it has begun.
    """

    def __init__(self, decoders: int) -> None:
        self.waiting: dict[int, WorkItem] = {}  # not yet on the device
        self.ran: deque[list[WorkItem]] = deque()  # off the device, with outputs to read; those of a run together
        self.decoding: list[int] = []  # the priorities of the jobs in the decoders, ascending
        self._continuing: list[int] = []  # of the later stages among them
        self._queues: dict[LoadedModel, _ModelQueue] = {}
        self._granted: list[WorkItem] = []
        self._unasked: list[WorkItem] = []  # prepared and without a grant, for which the front has not been asked
        self._resumable: dict[int, WorkItem] = {}  # of models with segments, until they are resumed or dropped
        self._grant_numbers = itertools.count()
        self._decoders = decoders

    def add(self, item: WorkItem) -> bool:
        """False if the job that it resumes is not here."""
        job, model = item.job, item.model
        if model.last_segment:
            if job.route is not None and job.route.resumes:
                if (parked := self._resumable.pop(job.route.resumes, None)) is None:
                    return False
                item.resume(parked)
            self._resumable[job.id] = item
        self.waiting[job.id] = item
        queue = self._queues.get(model) or self._queues.setdefault(model, _ModelQueue())
        bisect.insort(queue.waiting, item, key=_by_urgency)
        bisect.insort(queue.to_prepare(item), item, key=_by_rank)
        return True

    def park(self, item: WorkItem) -> None:
        """It keeps its slot for the next segment's job, unless it has been dropped meanwhile."""
        item.is_parked = item.job.id in self._resumable
        if not item.is_parked:
            self.release_slots(item)

    def give_up(self, job: int) -> None:
        """No job will resume it."""
        if (item := self._resumable.pop(job, None)) is not None and item.is_parked:
            self.release_slots(item)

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
        if not self._unasked:
            return []
        if any(item.is_prepared for item in self._granted):
            self._grant_for_slotless()
            return []
        items = [item for item in self._unasked if not item.permitted]
        self._unasked = [item for item in self._unasked if item.permitted]
        if self._unasked:
            self.grant(min(self._unasked, key=_by_urgency))
        return items

    def _grant_for_slotless(self) -> None:
        """A granted job may be waiting for the slots of later segments, which must then run first, in its place."""
        if self._resumable and self.next_for_device() is None:
            stuck = [item.model.engine for item in self._granted if item.is_prepared and not item.model.free_slots]
            if resumed := [item for item in self._unasked if item.is_resumed and item.model.engine in stuck]:
                self.grant(min(resumed, key=_by_urgency))

    def revoke(self) -> None:
        for item in self.waiting.values():
            item.permitted = False

    def next_for_device(self) -> WorkItem | None:
        for item in self._granted:
            if item.is_loaded:
                return item
        return None

    def batch_candidates(self) -> list[WorkItem]:
        """The loaded jobs that may run, in their order."""
        permitted = sorted([item for item in self._unasked if item.permitted], key=_by_urgency)
        return [item for item in self._granted + permitted if item.is_loaded]

    def next_for_host(self) -> WorkItem | None:
        """The job to prepare or, where it is prepared, to load."""
        best = None
        for queue in self._queues.values():
            if queue.to_load and _has_slots_for(queue.to_load[0]):
                best = _first_of(best, queue.to_load[0])
            if queue.to_decode:
                best = _first_of(best, self._next_to_prepare(queue, queue.to_decode, self.decoding))
            if queue.to_continue:
                best = _first_of(best, self._next_to_prepare(queue, queue.to_continue, self._continuing))
        return best

    def take(self, item: WorkItem) -> None:
        item.in_hand = True
        if not item.is_prepared:
            self._queues[item.model].to_prepare(item).remove(item)
            bisect.insort(self.decoding, item.job.priority)
            if item.is_later_stage:
                bisect.insort(self._continuing, item.job.priority)
        else:
            self._queues[item.model].to_load.remove(item)
            _take_slots(item)

    def offer_slots(self, item: WorkItem) -> None:
        """To a job that has just been prepared, so that its thread loads the pixels while they are in its cache."""
        if not item.dropped and not item.slots and _has_slots_for(item):
            to_load = self._queues[item.model].to_load
            if not to_load or item.rank < to_load[0].rank:
                _take_slots(item)

    def put_back(self, item: WorkItem, *, from_decoder: bool) -> None:
        item.in_hand = False
        if from_decoder:
            self.decoding.remove(item.job.priority)
            if item.is_later_stage:
                self._continuing.remove(item.job.priority)
            if item.dropped:
                return
            item.is_prepared = True
            if not item.slots:
                bisect.insort(self._queues[item.model].to_load, item, key=_by_rank)
            if not item.granted:
                self._unasked.append(item)

    def release_slots(self, item: WorkItem) -> None:
        item.model.free_slots.extend(item.slots)
        if item.model.max_batch > 1:  # neighbours in a batch share one copy to the GPU
            item.model.free_slots.sort(key=item.model.place_of)
        item.slots = []
        if self._resumable:
            self._resumable.pop(item.job.id, None)

    def _next_to_prepare(self, queue: _ModelQueue, items: list[WorkItem], decoding: list[int]) -> WorkItem | None:
        item: WorkItem | None = items[0]
        if len(decoding) >= self._decoders:
            busy_with = decoding[self._decoders - 1]
            if queue.waiting[0].job.priority >= busy_with:
                return None
            item = next((each for each in items if each.job.priority < busy_with), None)
        if item is None or item.granted or item.is_resumed:
            return item
        ahead = self._decoders + item.model.max_batch + _DECODE_AHEAD
        return item if len(queue.waiting) <= ahead or item.urgency < queue.waiting[ahead].urgency else None
