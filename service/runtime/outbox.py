"""The messages that wait to be written to the lanes. A write wakes a lane, so each is to carry as much as it can."""

from collections.abc import Mapping

from service.lanes.lane import Lane
from service.lanes.messages import Grant, Revoke, SubmitJob


class Outbox:
    """While time is ample, a lane is permitted to grant jobs by itself, so their grants are worth no write."""

    def __init__(self, lanes: Mapping[str, Lane]) -> None:
        self._lanes = lanes
        self._messages: dict[str, list[object]] = {}  # by lane
        self._due: set[str] = set()
        self._first_permitted: dict[str, int] = {}  # by lane; ids rise, and each later job is permitted too

    def add(self, device: str, message: object) -> None:
        self._messages.setdefault(device, []).append(message)
        self._due.add(device)

    def submit(self, device: str, job: SubmitJob) -> None:
        """One that is not permitted ends the permits of all lanes."""
        if job.is_permitted:
            self._first_permitted.setdefault(device, job.id)
        else:
            self.revoke()
        self.add(device, job)

    def grant(self, device: str, job: int) -> None:
        self._messages.setdefault(device, []).append(Grant(job))
        if job < self._first_permitted.get(device, job + 1):
            self._due.add(device)

    def revoke(self) -> None:
        while self._first_permitted:
            self.add(self._first_permitted.popitem()[0], Revoke())

    def send(self) -> None:
        while self._due:
            device = self._due.pop()
            messages = self._messages.pop(device)
            if (lane := self._lanes.get(device)) is not None:  # else a reload has taken it, with its permits
                lane.send(*messages)
