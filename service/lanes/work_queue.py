"""The jobs inside a lane, and which to work on next. The caller holds the lock."""

import bisect
import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any

from engines.core.engine import Slot
from service.lanes.messages import Prepared, SubmitJob
from service.lanes.models import LoadedModel

# Jobs of a model that are decoded before their grant. The rest of a deep queue stays encoded, and so stays small.
DECODE_AHEAD = 6


@dataclass(eq=False, slots=True)
class WorkItem:
    job: SubmitJob
    model: LoadedModel
    granted: bool = False
    in_hand: bool = False  # a host thread is preparing or loading it
    dropped: bool = False
    prepared: Any = None
    slot: Slot | None = None
    unsent: Prepared | None = None  # goes out with the next message, to spare the front a wake-up
    prepare_s: float = 0.0
    started: float = 0.0

    @property
    def loaded(self) -> bool:
        return self.slot is not None and not self.in_hand

    def with_unsent(self, message: object) -> list[object]:
        return [message] if self.unsent is None else [self.unsent, message]


def _urgency(item: WorkItem) -> tuple[int, float, int]:
    return item.job.priority, item.job.deadline, item.job.id


class WorkQueue:
    def __init__(self, prepare_workers: int) -> None:
        self.waiting: dict[int, WorkItem] = {}  # not yet on the device
        self.ran: deque[WorkItem] = deque()  # off the device, with outputs to read
        self._by_urgency: dict[str, list[WorkItem]] = {}
        self._granted: list[WorkItem] = []
        self._idle_decoders = prepare_workers

    def add(self, item: WorkItem) -> None:
        self.waiting[item.job.id] = item
        bisect.insort(self._by_urgency.setdefault(item.job.model, []), item, key=_urgency)

    def grant(self, item: WorkItem) -> None:
        item.granted = True
        self._granted.append(item)

    def remove(self, item: WorkItem) -> None:
        del self.waiting[item.job.id]
        self._by_urgency[item.job.model].remove(item)
        if item.granted:
            self._granted.remove(item)

    def next_for_device(self) -> WorkItem | None:
        return next((item for item in self._granted if item.loaded), None)

    def next_for_host(self) -> WorkItem | None:
        """The task to prepare or, where it is prepared, to load."""
        ahead = sorted((item for items in self._by_urgency.values() for item in items[:DECODE_AHEAD]), key=_urgency)
        for item in itertools.chain(self._granted, ahead):
            if item.in_hand or item.slot is not None:
                continue
            if item.prepared is None:
                if self._idle_decoders:
                    return item
            # The last slot is kept for a granted job, which would otherwise wait behind held ones for ever.
            elif len(item.model.free_slots) > (0 if item.granted else 1):
                return item
        return None

    def take(self, item: WorkItem) -> None:
        item.in_hand = True
        if item.prepared is None:
            self._idle_decoders -= 1
        else:
            item.slot = item.model.free_slots.pop()

    def put_back(self, item: WorkItem) -> None:
        item.in_hand = False
        if item.slot is None:
            self._idle_decoders += 1

    def release_slot(self, item: WorkItem) -> None:
        if item.slot is not None:
            item.model.free_slots.append(item.slot)
            item.slot = None
