"""Admission of a request with stages: all of them are fitted and priced, or the whole is refused.

Each stage is given a deadline of its own, and the room for the next is planned from that deadline on. So the timetable
of one lane needs no other lane's, and a stage that is on time cannot make the next one late.
"""

from collections.abc import Callable
from typing import Final

from service.admission import refusals
from service.admission.bookings import Booking, Trial
from service.admission.interface import Refusal
from service.admission.judge import Judge, Verdict, preference
from service.admission.outline import Outline, Step, fitting_outline
from service.admission.outlook import Outlook
from service.admission.places import forecast_alone
from service.admission.pricing import Price
from service.admission.queues import Job
from service.admission.staged import StagedJob, StagedRequest
from service.admission.state import SchedulerState
from service.admission.streams import GUARANTEED

_FEWER_CROPS: Final = 0.0


class Attempt:
    """On one outline. Its last job is the one that was refused, if one was."""

    def __init__(self) -> None:
        self.jobs: list[StagedJob] = []
        self.verdicts: list[Verdict] = []

    def add(self, job: StagedJob, verdict: Verdict) -> None:
        self.jobs.append(job)
        self.verdicts.append(verdict)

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


def put_aside(attempt: Attempt, rooms: list[StagedJob], now: float) -> None:
    """Adds the later stages where time is ample."""
    for room in rooms:
        forecast_alone(room, [], now)
        room.gives_way = room.priority != GUARANTEED
        attempt.add(room, Verdict(Booking(room, -1, {})))


class WholeRequests:
    def __init__(self, state: SchedulerState, outlook: Outlook, judge: Judge) -> None:
        self._state, self._outlook, self._judge = state, outlook, judge

    def choose(self, outlines: list[Outline], now: float) -> Booking | Refusal:
        request = outlines[0].request
        spec = request.spec
        feasible = [outline for outline in outlines if spec.arrived + outline.total_s <= spec.deadline]
        if not feasible:
            return self._refuse_or_probe(min(outlines, key=lambda outline: outline.total_s), now)
        soonest = feasible[0]
        if len(feasible) > 1:
            soonest = min(feasible, key=lambda outline: outline.steps[0].lane.work_s + outline.total_s)
        streams = soonest.describe_streams()
        for stream in streams:
            self._state.note_arrival(stream, spec, now)
        if (best := self._append(soonest, now)) is None:
            self._state.queue_rooms()
            attempts = [self._attempt(outline, now) for outline in feasible]
            best = min(attempts, key=lambda attempt: preference(attempt.verdict()))
            for attempt in attempts:
                for job, verdict in zip(attempt.jobs, attempt.verdicts, strict=True):
                    if verdict.price is not None:
                        job.stream.price_on(job.cost).add(verdict.price.to_higher)
        refuser = best.jobs[-1].stream if best.is_refused else None
        for stream in streams:
            stream.count_reach(reached=refuser is None or refuser is stream)
            if refuser is None or refuser is stream:
                stream.count(refused=refuser is stream)
        return self._accept(best, request)

    def _append(self, outline: Outline, now: float) -> Attempt | None:
        """Where time is ample."""
        first, *rooms = outline.evenly(outline.request.spec.arrived)
        if not self._outlook.ease.has_ample_time(first, now, rooms) or self._refuse_at_once(rooms, now):
            return None
        if (verdict := self._judge.append(first, now)) is None:
            return None
        attempt = Attempt()
        attempt.add(first, verdict)
        put_aside(attempt, rooms, now)
        return attempt

    def _attempt(self, outline: Outline, now: float) -> Attempt:
        arrived = outline.request.spec.arrived
        if refused := self._refuse_at_once(outline.evenly(arrived), now):
            return refused
        attempt = fit_in_turn(outline, arrived, now, self._judge.weigh)
        if attempt.is_refused and any(
            job.slack_share < 1 for job in attempt.jobs[:-1]
        ):  # a later stage needs more than its share of the slack
            attempt = fit_in_turn(outline, arrived, now, self._judge.weigh, 0.0)
        if attempt.is_refused and len(attempt.jobs) > 1 and _FEWER_CROPS and not outline.has_one_crop:
            outline = fitting_outline(self._state, outline.request, outline.steps[0].cost, _FEWER_CROPS)
            attempt = fit_in_turn(outline, arrived, now, self._judge.weigh, 0.5)
        return attempt

    def _refuse_at_once(self, jobs: list[StagedJob], now: float) -> Attempt | None:
        for job in jobs:
            if refusal := self._judge.refuse_at_once(job, now):
                attempt = Attempt()
                attempt.add(job, Verdict(refusal))
                return attempt
        return None

    def _refuse_or_probe(self, outline: Outline, now: float) -> Booking | Refusal:
        request, step, probes = outline.request, outline.steps[0], self._judge.probes
        spec = request.spec
        job = outline.job(step, spec.id, spec.arrived, outline.latest(step, spec.arrived))
        if any(each.lane.depth for each in outline.steps) or not probes.is_due(job, now):
            return refusals.too_long(outline)
        forecast_alone(job, [], now)
        job.due, job.last_start, request.is_probe = job.end, spec.deadline, True
        probes.spend(job, now)
        for later in outline.steps[1:]:
            later.cost.doubt(later.preparation[0])
        attempt = Attempt()
        attempt.add(job, Verdict(Booking(job, 0, {})))
        return self._accept(attempt, request)

    def _accept(self, attempt: Attempt, request: StagedRequest) -> Booking | Refusal:
        answer = attempt.verdict().answer
        if isinstance(answer, Booking):
            answer.request = request
            attempt.note_in(request)
            for job in attempt.jobs:
                job.stream.spend(job.run.typical_s)
            self._judge.limits.spend(answer.job)
        return answer
