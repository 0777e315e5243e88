"""Admission: whether a request is taken, and by which replica."""

from collections.abc import Iterator

from service.admission.admitter import Admitter
from service.admission.bookings import Booking
from service.admission.chains import Stage
from service.admission.costs import ReplicaCost
from service.admission.interface import JobSpec, Refusal
from service.admission.jobs import Job
from service.admission.judge import Judge, Verdict, preference
from service.admission.outline import Outline
from service.admission.outlook import Outlook
from service.admission.releases import Release
from service.admission.staged import StagedRequest
from service.admission.state import SchedulerState
from service.admission.streams import GUARANTEED
from service.admission.whole_requests import WholeRequests


class AdmissionControl(Admitter):
    def __init__(self, state: SchedulerState, outlook: Outlook) -> None:
        super().__init__(state, outlook)
        self._judge = Judge(state, outlook)
        self._whole_requests = WholeRequests(state, outlook, self._judge)

    def forget(self, model: str) -> None:
        for cost in self._state.costs[model]:
            self._judge.limits.forget(cost.model)
            self._judge.probes.reset(cost)

    def _priority(self, request: JobSpec, now: float) -> int:
        model = self._state.costs[request.model][0].model
        return GUARANTEED if self._judge.limits.is_guaranteed(model, now) else request.priority

    def _choose_whole(self, outlines: list[Outline], now: float) -> Booking | Refusal:
        return self._whole_requests.choose(outlines, now)

    def _release(
        self,
        request: StagedRequest,
        stage: Stage,
        inputs: int,
        costs: list[ReplicaCost],
        ids: Iterator[int],
        now: float,
    ) -> list[Job]:
        return Release(self._state, self._outlook, self._judge, request, stage, now).queue(inputs, costs, ids)

    def _choose(self, request: JobSpec, jobs: list[Job], now: float) -> Booking | Refusal:
        first, stream = jobs[0], jobs[0].stream
        # A request that could never be served says nothing about the room that others should leave.
        feasible = any(job.typical_end <= job.deadline for job in jobs)
        if feasible:
            self._state.note_arrival(stream, request, first.arrived, first.deadline - first.arrived, first.image, now)
        soonest = first
        for job in jobs[1:]:
            if job.lane.work_s + job.run.typical_s < soonest.lane.work_s + soonest.run.typical_s:
                soonest = job
        if self._outlook.ease.has_ample_time(soonest, now) and (verdict := self._judge.append(soonest, now)):
            jobs, verdicts = [soonest], [verdict]
        else:
            self._state.queue_rooms()
            verdicts = [self._weigh(job, now) for job in jobs]
        best = verdicts[0] if len(verdicts) == 1 else min(verdicts, key=preference)
        for job, each in zip(jobs, verdicts, strict=True):
            if each.price is not None:
                stream.price_on(job.cost).add(each.price.to_higher)
        if feasible:
            stream.count(refused=isinstance(best.answer, Refusal))
            stream.count_loss(best.obstacle)
        if not isinstance(best.answer, Refusal):
            if best.is_probe:
                self._judge.probes.spend(best.answer.job, now)
            stream.spend(best.answer.job.run.typical_s)
            self._judge.limits.spend(best.answer.job)
        return best.answer

    def _weigh(self, job: Job, now: float) -> Verdict:
        refusal = self._judge.refuse_at_once(job, now)
        return self._judge.weigh(job, now) if refusal is None else Verdict(refusal)
