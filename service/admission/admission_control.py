"""Admission: whether a request is taken, and by which replica."""

from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass

from service.admission import refusals
from service.admission.contention import gigabytes
from service.admission.costs import ReplicaCost
from service.admission.interface import JobSpec, Refusal
from service.admission.queues import Job, by_rank
from service.admission.rates import Bucket, RequestStream
from service.admission.reserves import headroom, starved_by
from service.admission.state import SchedulerState

_BUDGET_BURST_S = 0.25
_PROBE_FIRST_S, _PROBE_LONGEST_S = 0.25, 64.0
_PROBE_ANYWAY_S = 4.0  # by then the model's own deadline is tried however far off the estimate puts it
_GUESSED_PREPARE = 0.3  # how much of the decoding time is trusted, scaled up from a far smaller image
_PLAUSIBLE = 0.6  # of the estimate: a shorter deadline is the client's mistake and not ours


@dataclass
class _Lockout:
    since: float
    interval_s: float = _PROBE_FIRST_S


class AdmissionControl:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._fifo = state.settings.policy == "fifo"
        self._lockouts: dict[ReplicaCost, _Lockout] = {}
        self._guarantees: defaultdict[str, Bucket] = defaultdict(lambda: Bucket(2.0))
        self._budget = Bucket((state.contention.budget_gbps or 0.0) * _BUDGET_BURST_S)

    def consider(self, request: JobSpec, now: float) -> Job | Refusal:
        """The job on the replica that would finish it first, with the forecast in its `end`. It is not yet queued."""
        costs = [cost for cost in self._state.costs[request.model] if self._state.lane_of(cost).up]
        if not costs:
            devices = ", ".join(cost.replica.device for cost in self._state.costs[request.model])
            return Refusal("unavailable", f"{request.model} cannot run while {devices} is down. Retry shortly.", 1.0)
        guaranteed = self._is_guaranteed(costs[0], now)
        priority = self._top_priority(request.priority) if guaranteed else request.priority
        jobs = [
            Job(request.id, c, self._state.lane_of(c), priority, request.arrived, request.deadline, request.megapixels)
            for c in costs
        ]
        allowed_s = request.deadline - request.arrived
        stream = self._state.stream(request.model, priority, allowed_s)
        # A request that could never be served says nothing about the room that others should leave.
        feasible = any(job.typical_end <= job.deadline for job in jobs)
        if feasible:
            stream.arrive(request.arrived, allowed_s, request.megapixels)
        answer = self._choose(jobs, stream, now, guaranteed)
        if feasible:
            stream.count(refused=isinstance(answer, Refusal))
        if isinstance(answer, Job):
            stream.used.add(answer.cost.typical_s, now)
            self._budget.tokens -= gigabytes(answer.cost) if self._budget.size else 0.0
            if guaranteed:
                self._guarantees[request.model].tokens -= 1
        return answer

    def _choose(self, jobs: list[Job], stream: RequestStream, now: float, guaranteed: bool) -> Job | Refusal:
        best: Job | None = None
        refused = []
        for job in jobs:
            refusal = self._check_queue(job, now) if self._fifo else self._check(job, stream, now, guaranteed)
            if refusal is not None:
                refused.append(refusal)
            elif best is None or job.end < best.end:
                best = job
        return best or min(refused, key=lambda refusal: refusal.retry_after_s)

    def _check_queue(self, job: Job, now: float) -> Refusal | None:
        job.priority, job.rank = 0, (0, job.arrived, job.id)
        job.end = max(now + job.lane.depth * job.cost.typical_s, job.ready) + job.cost.typical_s
        return refusals.queue_full(job, job.lane.depth) if job.lane.depth >= self._state.settings.max_queue else None

    def _check(self, job: Job, stream: RequestStream, now: float, guaranteed: bool) -> Refusal | None:
        lane, limit = job.lane, self._state.settings.max_queue
        if lane.depth >= limit and not (lane.waiting and lane.waiting[-1].priority > job.priority):
            return refusals.queue_full(job, lane.depth)
        if self._budget.size and not guaranteed and (refusal := self._check_budget(job, now)):
            return refusal
        queue = lane.committed()
        place = bisect(lane.waiting, job.rank, key=by_rank)
        ahead = len(queue) + place
        queue += lane.waiting_down_to(job.priority)
        queue.insert(ahead, job)
        lane.forecast_preparation(queue, now)
        self._state.play(now, [queue])
        if job.end > job.due:
            # On an idle lane margins protect nobody, and refusing for their sake could go on for ever.
            idle = lane.depth == 0
            if idle and (max(now, job.ready - job.prepare_pad_s) + job.typical_rest_s <= job.deadline):
                job.due = job.end
            elif idle and self._may_probe(job, now):
                return None
            else:
                return refusals.too_late(job, ahead)
        elif lane.depth == 0:
            self._lockouts.pop(job.cost, None)
        spare = headroom(self._state, job, stream, ahead, now)
        if spare.slots and limit - spare.slots <= lane.depth < limit:
            return refusals.queue_full(job, lane.depth)
        if job.end + spare.seconds > job.due:
            return refusals.no_headroom(job, ahead, spare.seconds, bandwidth=spare.cause == "bandwidth")
        if (victim := starved_by(self._state, job, now)) is not None:
            return refusals.starved(job, victim)
        return self._check_others(job, queue, now)

    def _check_others(self, job: Job, queue: list[Job], now: float) -> Refusal | None:
        """Plays every lane forward, with the work of the newcomer's priority or higher."""
        state, alone_end = self._state, job.end
        queues = [queue]
        if state.contention.couples_lanes:
            for lane in state.lanes.values():
                if lane is not job.lane and lane.depth:
                    others = lane.committed() + lane.waiting_down_to(job.priority)
                    if others:
                        lane.forecast_preparation(others, now)
                        queues.append(others)
        if len(queues) > 1:
            state.play(now, queues)
        late = _late(queues, job)
        if late and len(queues) > 1:
            # Dispatch can hold the other lanes back for the most urgent of them.
            urgent = min(late, key=by_rank)
            last = max((other for other in late if other.lane is urgent.lane), key=lambda other: other.end)
            state.play(now, queues, first=last)
            late = _late(queues, job)
        if not late:
            return None
        if job in late:
            if job.lane.depth == 0 and job.end + job.cost.finish.mean <= job.deadline:  # as above: margins yield
                return None
            return refusals.slowed(job, alone_end)
        # Work that is late with or without the newcomer is no reason to refuse it.
        end, ends = job.end, [other.end for other in late]
        queue.remove(job)
        state.play(now, queues)
        job.end = end
        for other, with_newcomer in zip(late, ends, strict=True):
            if with_newcomer > other.end + 1e-6 and other.priority == job.priority:
                return refusals.harms(job, other, with_newcomer - other.due)
        return None

    def _check_budget(self, job: Job, now: float) -> Refusal | None:
        contention = self._state.contention
        budget, outside = contention.budget_gbps or 0.0, contention.outside_gbps or 0.0
        rate = max(budget - outside, 0.05 * budget)  # outside load may throttle the server, but not stop it
        outranked = any(stream.priority < job.priority for stream in self._state.streams.values())
        short = (self._budget.size / 2 if outranked else 0.0) - self._budget.fill(rate, now)
        if short < 0:
            return None
        message = (
            f"The bandwidth budget of {budget:g} GB/s is spent: the server's requests draw "
            f"{contention.own_gbps(now):.3g} GB/s and other programs {outside:.3g}. Send fewer, or raise budget_gbps."
        )
        return Refusal("bandwidth", message, max(short / rate, job.cost.typical_s))

    def _may_probe(self, job: Job, now: float) -> bool:
        """Now and then an idle lane takes a request that it expects to miss: only a run can show the estimate wrong."""
        cost, allowed_s = job.cost, job.deadline - job.arrived
        tracker, scale = cost.preparation(job.megapixels)
        guess_s = _GUESSED_PREPARE * job.prepare_s + job.typical_rest_s
        if scale > 2 and not tracker.measured and guess_s <= allowed_s:
            job.probe = True
            return True
        believed = tracker.prior * scale + cost.solo.run_s + cost.finish.prior
        plausible = allowed_s >= _PLAUSIBLE * min(believed, job.typical_end - job.arrived)
        if not plausible and allowed_s < 0.99 * cost.model.deadline_s:
            return False
        lockout = self._lockouts.setdefault(cost, _Lockout(now))
        if now - lockout.since < max(lockout.interval_s, 0.0 if plausible else _PROBE_ANYWAY_S):
            return False
        lockout.since, lockout.interval_s = now, min(4 * lockout.interval_s, _PROBE_LONGEST_S)
        cost.doubt(job.megapixels)
        job.lane.transit.doubt()
        job.probe = True
        return True

    def _is_guaranteed(self, cost: ReplicaCost, now: float) -> bool:
        rate = cost.model.min_rate
        return rate is not None and not self._fifo and self._guarantees[cost.model.name].fill(rate, now) >= 1

    def _top_priority(self, priority: int) -> int:
        return min(priority, *(stream.priority for stream in (*self._state.configured, *self._state.streams.values())))


def _late(queues: list[list[Job]], newcomer: Job) -> list[Job]:
    """The jobs that the last forecast has late and that the newcomer must answer for."""
    priority, start = newcomer.priority, newcomer.start
    return [
        job for queue in queues for job in queue if job.end > job.due and job.end > start and job.priority <= priority
    ]
