"""A request's stages, fitted into the queues one after another.

A stage whose result another lane waits for gets a deadline of its own, and the room there is planned from that
deadline on. So no timetable needs another lane's, and a stage that is on time cannot make the next one late. On one
lane, the room simply follows the stage's forecast.
"""

from collections.abc import Callable

from service.admission.bookings import Booking, Trial
from service.admission.interface import Refusal
from service.admission.jobs import Job
from service.admission.judge import Verdict
from service.admission.outline import Outline, Step
from service.admission.places import forecast_alone
from service.admission.pricing import Price
from service.admission.staged import StagedJob, StagedRequest
from service.admission.streams import GUARANTEED


class Attempt:
    """On one outline. Its last job is the one that was refused, if one was."""

    def __init__(self) -> None:
        self.jobs: list[StagedJob] = []
        self.verdicts: list[Verdict] = []

    @staticmethod
    def of(job: StagedJob, verdict: Verdict) -> "Attempt":
        attempt = Attempt()
        attempt.add(job, verdict)
        return attempt

    def add(self, job: StagedJob, verdict: Verdict) -> None:
        self.jobs.append(job)
        self.verdicts.append(verdict)

    def put_aside(self, rooms: list[StagedJob], now: float) -> None:
        """Adds the later stages where time is ample."""
        for room in rooms:
            forecast_alone(room, [], now)
            room.gives_way = room.priority != GUARANTEED
            self.add(room, Verdict(Booking(room, -1, {})))

    @property
    def is_refused(self) -> bool:
        return isinstance(self.verdicts[-1].answer, Refusal)

    def verdict(self) -> Verdict:
        """On the whole."""
        bookings, whole = [], Price()
        for verdict in self.verdicts:
            if isinstance(verdict.answer, Refusal):
                return verdict
            bookings.append(verdict.answer)
            if verdict.price is not None:
                whole.run += verdict.price.run
                whole.crowding += verdict.price.crowding
        first = bookings[0]
        first.later = tuple(bookings[1:])
        first.end = max([booking.end - booking.job.early_s for booking in bookings])
        return Verdict(first, whole, any(each.displaces for each in self.verdicts), self.verdicts[0].is_probe)

    def note_in(self, request: StagedRequest) -> None:
        """Once it is taken."""
        request.devices[self.jobs[0].stage.index] = self.jobs[0].lane.device
        for room in self.jobs[1:]:
            request.rooms[room.stage.index] = room


def fit_in_turn(
    outline: Outline, at: float, now: float, fit: Callable[[StagedJob, float], Verdict], keeps: float = 1.0
) -> Attempt:
    """Each stage `keeps` so much of its share of the slack. The queues are left as they were."""
    attempt, trial, steps = Attempt(), Trial(), outline.steps
    for step in steps:
        arrived, early_s, after = at, 0.0, None
        if step.parent is not None:
            index = steps.index(step.parent)
            before, forecast = attempt.jobs[index], trial.bookings[index].end
            arrived, after = (forecast, before) if before.lane is step.lane else (before.deadline, None)
            early_s = max(0.0, arrived - forecast + before.early_s)
        job = outline.job(step, outline.request.spec.id, arrived, outline.latest(step, at))
        job.early_s, job.after = early_s, after
        if step.is_awaited_elsewhere:
            job.slack_share, job.needed_at = keeps * step.slack_share, _needed_at(outline, step, job, now)
        attempt.add(job, verdict := fit(job, now))
        if isinstance(verdict.answer, Refusal):
            break
        trial.add(verdict.answer)
    trial.undo()
    return attempt


def _needed_at(outline: Outline, step: Step, job: Job, now: float) -> float:
    """When the lanes of the later stages will have done the work that goes before them."""
    needed_at = now
    for later in outline.steps:
        if later.lane is not step.lane and later.follows(step):
            work_s = sum([other.left_s for other in later.lane.jobs() if other.granted or other.rank < job.rank])
            needed_at = max(needed_at, now + work_s - (later.start_s - step.end_s))
    return needed_at
