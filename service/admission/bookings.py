"""A place in a queue that has been found for a job, and not yet taken."""

from service.admission.jobs import Job, plan_batch
from service.admission.staged import StagedRequest


class Booking:
    request: StagedRequest | None = None  # where it has later stages
    batch: list[Job] | None = None  # the waiting jobs that it will run with

    def __init__(self, job: Job, place: int, holds: dict[Job, float]) -> None:
        self.job = job  # on the chosen replica, with the forecast in its `end`
        self.place = place  # among its lane's waiting jobs
        self.holds = holds  # until when jobs must wait, for all to be on time
        self.end = job.end + job.cost.finish.mean  # of the whole request
        self.later: tuple[Booking, ...] = ()  # the rooms for those stages, to be taken in this order

    def take(self, jobs_ended: int) -> None:
        if self.job.is_room:
            self.job.lane.keep(self.job, self.place)
        else:
            self.job.lane.add(self.job, self.place)
        if self.batch is not None:
            plan_batch([*self.batch, self.job])
        self.hold(jobs_ended)

    def hold(self, jobs_ended: int) -> None:
        for held, until in self.holds.items():
            held.hold(until)
            held.hold_checked = jobs_ended


class Trial:
    """Bookings that stand in their queues for a moment, so that a request's next stage is fitted around them."""

    def __init__(self) -> None:
        self.bookings: list[Booking] = []
        self._former_holds: dict[Job, float] = {}

    def add(self, booking: Booking) -> None:
        self.bookings.append(booking)
        booking.job.lane.waiting.insert(booking.place, booking.job)
        for held, until in booking.holds.items():
            self._former_holds.setdefault(held, held.not_before)
            held.hold(until)

    def undo(self) -> None:
        for booking in reversed(self.bookings):
            del booking.job.lane.waiting[booking.place]
        for job, until in self._former_holds.items():
            job.not_before = until
