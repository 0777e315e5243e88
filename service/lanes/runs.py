"""One run of a device: a job, or several of one engine as a batch."""

from collections.abc import Iterable

from engines.core.engine import Slot
from service.lanes.work_item import WorkItem


class DeviceRun:
    started: float = 0.0

    def __init__(self, first: WorkItem) -> None:
        self.items = [first]
        self.model = first.model
        self.slots: list[Slot] = first.slots
        self.expected_s: float = first.model.expected_s(first.slots)

    def fill(self, candidates: Iterable[WorkItem], starts_at: float) -> None:
        """Takes in those that it can with no job made late. They are all loaded, and come in their order of running."""
        model, passed_s = self.model, 0.0
        latest_end = self.items[0].job.due
        for item in candidates:
            slots, its_latest_end = self.slots + item.slots, item.job.due
            if item.model.engine is model.engine and len(slots) <= model.engine.max_batch:
                expected_s = model.expected_s(slots)
                if starts_at + expected_s <= min(latest_end, its_latest_end):
                    self.items.append(item)
                    self.slots, self.expected_s = slots, expected_s
                    latest_end = min(latest_end, its_latest_end)
                    continue
            if item.granted:  # it runs after this batch
                passed_s += item.model.expected_s(item.slots)
                latest_end = min(latest_end, its_latest_end - passed_s)
