"""Admission of a request with stages: all of them are fitted and priced, or the whole is refused."""

from typing import Final

from service.admission import refusals
from service.admission.attempts import Attempt, fit_in_turn
from service.admission.bookings import Booking
from service.admission.interface import Refusal
from service.admission.judge import Judge, Verdict, preference
from service.admission.outline import Outline, fitting_outline
from service.admission.outlook import Outlook
from service.admission.places import forecast_alone
from service.admission.staged import StagedJob, StagedRequest
from service.admission.state import SchedulerState

# Until so many of a stream's requests are refused, room for the mean number of crops will do. Beyond that it would
# only lengthen the queue, and leave crops out.
_OVERLOAD_SHARE: Final = 0.3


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
            image = (spec.megapixels, spec.image_format) if stream.family is stream else (None, None)
            self._state.note_arrival(stream, spec, spec.arrived, spec.deadline - spec.arrived, image, now)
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
        streams[0].count_loss(best.verdicts[-1].obstacle)
        return self._accept(best, request)

    def _append(self, outline: Outline, now: float) -> Attempt | None:
        """Where time is ample."""
        first, *rooms = outline.evenly(outline.request.spec.arrived)
        if not self._outlook.ease.has_ample_time(first, now, rooms) or self._refuse_at_once(rooms, now):
            return None
        if (verdict := self._judge.append(first, now)) is None:
            return None
        attempt = Attempt.of(first, verdict)
        attempt.put_aside(rooms, now)
        return attempt

    def _attempt(self, outline: Outline, now: float) -> Attempt:
        arrived = outline.request.spec.arrived
        if refused := self._refuse_at_once(outline.evenly(arrived), now):
            return refused
        attempt = fit_in_turn(outline, arrived, now, self._judge.weigh)
        if attempt.is_refused and any(job.slack_share < 1 for job in attempt.jobs[:-1]):
            attempt = fit_in_turn(outline, arrived, now, self._judge.weigh, 0.0)  # with all the slack for the last
        if attempt.is_refused and not outline.has_one_crop and attempt.jobs[-1].stream.refused_share < _OVERLOAD_SHARE:
            usual = fitting_outline(self._state, outline.request, outline.steps[0].cost, 0.0)
            attempt = fit_in_turn(usual, arrived, now, self._judge.weigh, 0.5)
        return attempt

    def _refuse_at_once(self, jobs: list[StagedJob], now: float) -> Attempt | None:
        for job in jobs:
            if refusal := self._judge.refuse_at_once(job, now):
                return Attempt.of(job, Verdict(refusal))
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
        return self._accept(Attempt.of(job, Verdict(Booking(job, 0, {}))), request)

    def _accept(self, attempt: Attempt, request: StagedRequest) -> Booking | Refusal:
        answer = attempt.verdict().answer
        if isinstance(answer, Booking):
            answer.request = request
            attempt.note_in(request)
            for job in attempt.jobs:
                job.stream.spend(job.run.typical_s)
            self._judge.limits.spend(answer.job)
        return answer
