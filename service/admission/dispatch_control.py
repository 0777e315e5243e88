"""Dispatch: which admitted jobs may start, which are held back and which are given up."""

import math
from typing import Final

from service.admission.batches import companions, may_run_together, members
from service.admission.holds import hold_until, may_go_ahead
from service.admission.jobs import Job, by_rank, plan_batch
from service.admission.outlook import Outlook
from service.admission.queues import LaneQueue
from service.admission.state import SchedulerState

_AHEAD: Final = 2  # grants beyond the running job
_AHEAD_S: Final = 0.008  # or as many as take this long, or a very fast device would wait for the front and decoders
_FEWER: Final = 0.7  # the step by which a batch that is too long is cut
_CANDIDATES: Final = 3  # replicas tried on a free lane when the best is held


class Granter:
    """Grants each free lane its best job, with those that can run in the same batch."""

    def __init__(self, state: SchedulerState, outlook: Outlook) -> None:
        self._state, self._outlook = state, outlook

    def overdue(self, now: float) -> tuple[list[Job], float]:
        """The waiting jobs that can no longer make their deadline, and when the next will be so."""
        jobs, soonest = [], math.inf
        for lane in self._state.lanes.values():
            if not lane.waiting:
                continue
            if lane.next_drop > now:
                soonest = min(soonest, lane.next_drop)
                continue
            lane.next_drop = math.inf
            for job in lane.waiting:
                if job.last_start > now:
                    soonest = min(soonest, job.last_start)
                elif self._may_drop(job):
                    jobs.append(job)
                    continue
                lane.next_drop = min(lane.next_drop, job.last_start)
        return jobs, soonest

    def grant(self, now: float) -> tuple[list[Job], float]:
        """Grants what may start. Also returns when a held job should be looked at again."""
        state, grants, wake_at = self._state, [], math.inf
        candidates = []
        for lane in state.lanes.values():
            found = _candidates(lane) if lane.waiting and _is_free(lane) else []
            if not found and lane.held is not None:
                lane.note_held(None, now)
            candidates += found
        if len(candidates) > 1:
            candidates.sort(key=by_rank)
        held: dict[LaneQueue, Job | None] = {}
        for job in candidates:
            if job.lane in held and held[job.lane] is None:
                continue
            until = self._hold_until(job, now)
            if until is None:
                held[job.lane] = None
                if job.cost.max_batch > 1:
                    grants += self._grant_batch(job, now)
                else:
                    grants.append(_grant(job))
            else:
                held.setdefault(job.lane, job)
                wake_at = min(wake_at, until)
        for lane, held_job in held.items():
            lane.note_held(held_job, now)
        if any(held.values()):  # a hung device sends no news that would end the hold
            running = (lane.until_stuck_s for lane in state.lanes.values() if not lane.stuck)
            wake_at = min(wake_at, now + min(running, default=math.inf) + 1e-3)
        if state.settings.grant_ahead:
            for lane in state.lanes.values():
                while lane.waiting and _has_room_ahead(lane) and self._may_go_ahead(lane.waiting[0], now):
                    job = lane.waiting[0]
                    if job.batch is None:
                        grants.append(_grant(job))
                    else:
                        grants += [_grant(each) for each in job.batch if not each.granted]
        return grants, wake_at

    def _grant_batch(self, job: Job, now: float) -> list[Job]:
        """On a free lane: the job, and those that are prepared and can run with it."""
        if late := [each for each in members(job) if not each.prepared]:  # nothing waits for them
            plan_batch([each for each in members(job) if each.prepared])
            plan_batch(late)
        groups = companions(job)
        while len(groups) > 1 and not self._may_run_together(groups, now):
            del groups[min(len(groups) - 1, math.ceil(len(groups) * _FEWER)) :]
        plan_batch(batch := [each for group in groups for each in group])
        return [_grant(each) for each in batch]

    def _may_run_together(self, groups: list[list[Job]], now: float) -> bool:
        jobs = [job for group in groups for job in group]
        end = now + jobs[0].cost.run_of(sum([job.own_run.inputs for job in jobs])).typical_s
        return all(end <= job.due for job in jobs)

    def _may_drop(self, job: Job) -> bool:
        return True

    def _hold_until(self, job: Job, now: float) -> float | None:
        """None if the job may be granted; else when to ask again, should nothing happen before."""
        return None

    def _may_go_ahead(self, job: Job, now: float) -> bool:
        return True


class DispatchControl(Granter):
    """Holds a job back while it would harm others."""

    def _hold_until(self, job: Job, now: float) -> float | None:
        return hold_until(self._state, self._outlook, job, now)

    def _may_go_ahead(self, job: Job, now: float) -> bool:
        if job.run.inputs < job.cost.max_batch and job.stream.was_refused:
            return False  # a grant would close its batch, and the device's time is short
        return may_go_ahead(self._state, self._outlook, job, now)

    def _may_run_together(self, groups: list[list[Job]], now: float) -> bool:
        return may_run_together(self._state, self._outlook, groups, now)


def _has_room_ahead(lane: LaneQueue) -> bool:
    job = lane.waiting[0]
    if job.is_room or lane.held is not None:
        return False
    if len(lane.granted) + (lane.running is not None) <= _AHEAD or lane.committed_s(job) < _AHEAD_S:
        return True
    return job.cost.max_batch > 1 and _inputs([*lane.granted, job]) <= job.cost.max_batch


def _inputs(jobs: list[Job]) -> int:
    return sum([job.run.inputs for job in jobs])


def _is_free(lane: LaneQueue) -> bool:
    return lane.running is None and not any(job.prepared for job in lane.granted)


def _candidates(lane: LaneQueue) -> list[Job]:
    """The best prepared job of each replica: a short one may be harmless where a long one is not."""
    found: list[Job] = []
    seen = 0
    for job in lane.waiting:
        if job.prepared and not seen & job.cost.bit:
            seen |= job.cost.bit
            found.append(job)
            if len(found) == _CANDIDATES:
                break
    for job in found:
        if job.batch is not None:
            lane.lead(job)
    return found


def _grant(job: Job) -> Job:
    job.lane.waiting.remove(job)
    job.lane.granted.append(job)
    job.granted, job.not_before = True, -math.inf
    return job
