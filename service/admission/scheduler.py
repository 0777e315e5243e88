"""The scheduler that the server, the simulator and the tests share: plain data in and out, and no I/O."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Final

from service.admission.interface import (
    Admission,
    CostEstimates,
    Decisions,
    JobSpec,
    LaneQueueState,
    Refusal,
    ScheduledModel,
    SchedulerSettings,
    Snapshot,
    StageJob,
)
from service.admission.jobs import Job, by_rank
from service.admission.outlook import Outlook
from service.admission.policies import SCHEDULING_POLICIES
from service.admission.staged import StagedRequest
from service.admission.state import SchedulerState

_EXPIRY_INTERVAL_S: Final = 0.25
_REMEMBERED: Final = 1024  # jobs that have left their queue and may still have a time to report


class Scheduler:
    """Call `decide` after every batch of calls, and at the time that it names. Not thread-safe.

    An event carries the time at which it happened, which may be a little in the past. One for an unknown id is ignored.
    """

    def __init__(
        self,
        models: Sequence[ScheduledModel],
        estimates: CostEstimates,
        settings: SchedulerSettings,
        clock: Callable[[], float],
    ) -> None:
        self._clock = clock
        self.estimates = estimates
        policy = SCHEDULING_POLICIES[settings.policy]
        self._state = SchedulerState(estimates, settings, policy.overlap, clock())
        outlook = Outlook(self._state)
        self._admitter = policy.admitter(self._state, outlook)
        self._granter = policy.granter(self._state, outlook)
        self._jobs: dict[int, Job] = {}
        self._finished: dict[int, Job] = {}  # until their replies are written
        self._given_up: dict[int, Job] = {}  # while a worker may have been decoding them
        # The device of each job pushed out of a full queue, until `decide` says so.
        self._displaced: dict[int, str] = {}
        self._requests: dict[int, StagedRequest] = {}
        self._changed = False
        self._wake_at = math.inf
        self._expired_at = -math.inf
        for model in models:
            self._state.add_model(model, estimates)

    def add_model(self, model: ScheduledModel, estimates: CostEstimates) -> None:
        """Its replicas join their lanes. The estimates cover them and all that are here already."""
        self.revise(estimates)
        self._state.add_model(model, estimates)

    def remove_model(self, name: str) -> list[int]:
        """Returns the model's unfinished jobs, which are forgotten."""
        jobs = [job for job in self._jobs.values() if job.cost.model.name == name]
        for job in jobs:
            self._forget(job, self._clock())
        for lane in self._state.lanes.values():
            for room in [room for room in lane.rooms if name in (room.cost.model.name, room.stream.model)]:
                lane.free(room)
        self._admitter.forget(name)
        self._state.remove_model(name)
        return [job.id for job in jobs]

    def offer(self, request: JobSpec) -> Admission | Refusal:
        """Admits a request to the replica that will finish it first, or says why not. Call it before decoding."""
        now = self._now()
        booking = self._admitter.consider(request, now)
        if isinstance(booking, Refusal):
            return booking
        job, lane, state = booking.job, booking.job.lane, self._state
        booking.take(state.jobs_ended)
        is_overfull = lane.depth > state.settings.max_queue
        if booking.request is not None:
            self._requests[request.id] = booking.request
            for room in booking.later:
                room.take(state.jobs_ended)
        if is_overfull:  # then some job in the queue has a lower priority
            self._displace(max(lane.waiting, key=by_rank), now)
        self._jobs[job.id] = job
        self._changed = True
        return Admission(lane.device, booking.end, job.is_easy, job.due_in_lane)

    def release(
        self, request: int, stage: int, inputs: int, ids: Iterator[int], device: str | None = None
    ) -> list[StageJob] | Refusal:
        """The stage's inputs exist now. Queues jobs for as many of them as can be finished in time, the best first.

        `request` is the id of the first job. A segment is never left out, and `device` is the lane that it must have.
        """
        if (staged := self._requests.get(request)) is None:
            return []
        jobs = self._admitter.release(staged, staged.chain.stages[stage], inputs, ids, device, self._now())
        self._changed = True
        if isinstance(jobs, Refusal):
            return jobs
        for job in jobs:
            self._jobs[job.id] = job
        return [StageJob(job.id, job.lane.device, job.run.inputs, job.is_easy, job.due_in_lane) for job in jobs]

    def end_request(self, request: int) -> None:
        """Frees the room that is still kept for a request's later stages. Its queued jobs stay."""
        if (staged := self._requests.pop(request, None)) is not None:
            for room in staged.rooms.values():
                if room.lane.free(room) >= 0:
                    self._changed = True

    def expect(self, source: str, model: str, priority: int, period_s: float | None) -> None:
        """Takes the time between a camera's requests. None forgets the camera."""
        self._state.expect(source, model, priority, period_s if period_s and 0 < period_s < math.inf else None)

    def decide(self) -> Decisions:
        if not self._changed and self._clock() < self._wake_at:
            return Decisions([], [], None if self._wake_at == math.inf else self._wake_at)
        now = self._now()
        overdue, next_overdue = self._granter.overdue(now)
        drops = []
        for job in overdue:
            if job.is_room:
                job.lane.free(job)
            else:
                self._forget(job, now)
                drops.append(job.id)
        grants, retry_at = self._granter.grant(now)
        if self._displaced:
            drops, self._displaced = [*self._displaced, *drops], {}
        waiting = any(lane.waiting for lane in self._state.lanes.values())
        self._changed, self._wake_at = False, min(next_overdue, retry_at) if waiting else math.inf
        return Decisions([job.id for job in grants], drops, None if self._wake_at == math.inf else self._wake_at)

    def prepared(self, id: int, at: float, prepare_s: float) -> None:
        """The image is decoded and resized, which took `prepare_s` of a worker's time.

        Report it for a dropped job too, or images that always outlast their deadline would always be admitted.
        """
        if (job := self._given_up.pop(id, None)) is not None:
            job.lane.learn_preparation(job, at, prepare_s)
        elif (job := self._jobs.get(id)) is not None and not job.prepared:
            if job.is_sample:
                job.lane.learn_preparation(job, at, prepare_s)
            job.lane.end_preparation(job, at)
            self._changed = True

    def started(self, id: int, at: float) -> None:
        job = self._jobs.get(id)
        if job is None or job is job.lane.running or job.is_joined:
            return
        if job.lane.running is not None:  # its end is reported late, and has nothing to teach
            self._forget(job.lane.running, at)
        if job.prepared and job.is_sample:
            job.cost.handover.add(max(0.0, at - max(job.ready, job.lane.free_at)), at)
        self._state.start(job, at)
        self._changed = True

    def joined(self, id: int, at: float) -> None:
        """In place of `started`: the job runs in one batch with its lane's running job. Each is `finished`."""
        job = self._jobs.get(id)
        if job is None or job is job.lane.running or job.is_joined:
            return
        if (running := job.lane.running) is None or running.cost is not job.cost:  # the first has been removed
            job.is_sample = False
            self.started(id, at)
        else:
            self._state.join(job, running, at)
            self._changed = True

    def finished(self, id: int, at: float, run_s: float) -> None:
        """The job has left the device, after `run_s` on it."""
        job = self._jobs.get(id)
        if job is None:
            self._displaced.pop(id, None)  # its lane had granted it already
            return
        self.started(id, at - run_s)
        self._forget(job, at)
        contention = self._state.contention
        if not job.is_joined:
            if job.is_sample:
                job.cost.learn_run(run_s, job.exposure, at, job.run.inputs, mixes=contention.aware)
            contention.count_traffic(job.cost.gigabytes(job.run.inputs), at)
        job.finished_at = job.end = at
        _remember(self._finished, job)

    def completed(self, id: int, at: float) -> None:
        """The reply is written. Ask `held` before this."""
        job = self._finished.pop(id, None)
        if job is not None and job.is_sample:
            job.cost.finish.add(max(0.0, at - job.finished_at), at)
            job.cost.refresh()

    def cancel(self, id: int) -> bool:
        """Forgets a job that is no longer wanted, unless it has been granted. Returns whether it did."""
        job = self._jobs.get(id)
        if job is None or job.granted:
            return self._displaced.pop(id, None) is not None
        self._forget(job, self._clock())
        return True

    def remove(self, id: int) -> None:
        """Forgets a job that its lane has ended without a result, in whatever state."""
        self._finished.pop(id, None)
        self._displaced.pop(id, None)
        if id in self._jobs:
            self._forget(self._jobs[id], self._clock())

    def lane_down(self, device: str) -> list[int]:
        """Returns the lane's unfinished jobs, which are forgotten and may be offered again."""
        lane, now = self._state.lanes[device], self._clock()
        lane.up = False
        for room in list(lane.rooms):
            lane.free(room)
        jobs = lane.jobs() + [job for job in self._jobs.values() if job.is_joined and job.lane is lane]
        for job in jobs:
            self._forget(job, now)
        displaced = [id for id, its_device in self._displaced.items() if its_device == device]
        for id in displaced:
            del self._displaced[id]
        return [job.id for job in jobs] + displaced

    def lane_up(self, device: str) -> None:
        self._state.lanes[device].up = True

    def observe_bandwidth(self, total_gbps: float | None) -> None:
        """Takes the memory controller's reading, or None where it is unknown."""
        self._state.contention.observe(total_gbps, self._clock())
        self._changed = True

    def revise(self, estimates: CostEstimates) -> None:
        """Takes better estimates of at least the same replicas. The queues and the live corrections are kept."""
        self.estimates = estimates
        self._state.contention.revise(estimates, self._now())
        self._changed = True

    def held(self, id: int) -> float:
        """The seconds for which a job was ready, with its device free, but held back."""
        job = self._jobs.get(id) or self._finished.get(id)
        return 0.0 if job is None else job.lane.held_s(job, self._clock())

    def snapshot(self) -> Snapshot:
        now, state = self._now(), self._state
        lanes = [
            LaneQueueState(
                lane.device, lane.up, lane.depth - lane.queued_rooms, lane.held is not None, lane.holds, len(lane.rooms)
            )
            for lane in state.lanes.values()
        ]
        return Snapshot(
            policy=state.settings.policy,
            replicas=tuple(state.contention.describe(cost) for cost in state.contention.costs),
            lanes=tuple(lanes),
            peak_gbps=self.estimates.peak_gbps,
            budget_gbps=state.contention.budget_gbps,
            own_gbps=state.contention.own_gbps(now),
            outside_gbps=state.contention.outside_gbps,
            holds=sum(lane.holds for lane in lanes),
        )

    def _now(self) -> float:
        """Reads the clock, and brings the state up to it."""
        now = self._clock()
        self._state.advance(now)
        if now - self._expired_at > _EXPIRY_INTERVAL_S:
            self._expired_at = now
            self._state.expire(now)
        return now

    def _displace(self, job: Job, now: float) -> None:
        if job.is_room:
            job.lane.free(job)
        else:
            self._displaced[job.id] = job.lane.device
            self._forget(job, now)

    def _forget(self, job: Job, at: float) -> None:
        del self._jobs[job.id]
        if not job.prepared:
            _remember(self._given_up, job)
        self._state.discard(job, at)
        self._changed = True


def _remember(jobs: dict[int, Job], job: Job) -> None:
    jobs[job.id] = job
    if len(jobs) > _REMEMBERED:
        del jobs[next(iter(jobs))]
