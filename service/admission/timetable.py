"""When the admitted jobs will run, and the holds that keep them on time while their lanes slow each other."""

import math
from collections.abc import Iterator
from typing import Final, NamedTuple

from service.admission.forecast import play, play_alone
from service.admission.jobs import Job
from service.admission.queues import LaneQueue
from service.admission.state import SchedulerState
from service.admission.streams import GUARANTEED

_MOST_HOLDS: Final = 6  # that one change may add
_DEEP: Final = 24  # jobs: from here on it pays to look for room before playing the lanes together
_INSTANT_S: Final = 1e-6


class Displacer:
    """The priority for whose sake jobs that give way may be late. With `of_any`, so may all of lower priority.

    A later stage is spared that except for a `min_rate`, since the work of the earlier ones would be lost with it.
    """

    def __init__(self, priority: float, of_any: bool = False) -> None:
        self._priority, self._of_any = priority, of_any

    def displaces(self, job: Job) -> bool:
        if self._of_any and (self._priority == GUARANTEED or not job.is_later_stage):
            return job.priority > self._priority
        return job.gives_way_to(self._priority)


NOBODY: Final = Displacer(math.inf)


class _Pause(NamedTuple):
    job: Job  # that could be held
    until: float
    share: float  # of what the late job lacks, that it would gain
    spare_s: float  # what the held lane would have left


class Timetable:
    """The queue of one job's lane, and those of the lanes that it interacts with. Changes are only tried: `undo`."""

    def __init__(self, state: SchedulerState, job: Job, now: float) -> None:
        self._contention, self._now = state.contention, now
        self.own = job.lane.jobs()
        self.queues = {job.lane: self.own, **{lane: lane.jobs() for lane in state.lanes_beside(job)}}
        self._former_holds: dict[Job, float] = {}
        self._remembered = False

    @property
    def has_one_lane(self) -> bool:
        return len(self.queues) == 1

    def jobs(self) -> Iterator[Job]:
        return (job for queue in self.queues.values() for job in queue)

    def play(self) -> None:
        contention, queues = self._contention, list(self.queues.values())
        if self.has_one_lane:
            play_alone(self._now, self.own)
        elif contention.may_exclude:
            play(self._now, queues, contention.excluded)
        elif sum(map(len, queues)) < _DEEP or not self._has_room():
            play(self._now, queues, None)

    def remember(self) -> None:
        """Plays it as it stands. From then on a job that is late already counts only if it gets later still."""
        self.play()
        self._remembered = True
        for queue in self.queues.values():
            for job in queue:
                job.former_end = job.end

    def insert(self, job: Job, place: int, latest_end: float, displacer: Displacer) -> Job | None:
        """Takes a newcomer that has been forecast alone, and may end after its `due`. Returns a job that is late."""
        if self.has_one_lane and place == len(self.own) and job.lane.held_until <= self._now:
            self.own.append(job)  # it changes nothing for the others, and they nothing for it
            job.due = max(job.due, job.end)
            return None
        if not self._remembered:
            self.remember()
        self.own.insert(place, job)
        late = self.settle(displacer)
        if late is not None and job.due < job.end <= latest_end:
            job.due = job.end
            late = self.settle(displacer)
        return late

    def withdraw(self, place: int) -> dict[Job, float]:
        """Takes the newcomer out again. Returns the holds that it needed."""
        del self.own[place]
        return self.undo()

    def delayed(self) -> list[Job]:
        """The jobs that end later than they did when it was remembered."""
        return [job for job in self.jobs() if job.end > job.former_end + _INSTANT_S] if self._remembered else []

    def most_late(self, displacer: Displacer = NOBODY) -> Job | None:
        """A hold for its sake often serves the others too. Jobs that may be displaced do not count."""
        late = [
            job
            for queue in self.queues.values()
            for job in queue
            if job.end > job.due
            and job.end > max(job.due, job.former_end) + _INSTANT_S
            and not displacer.displaces(job)
        ]
        return max(late, key=lambda job: job.end - max(job.due, job.former_end), default=None)

    def settle(self, displacer: Displacer = NOBODY) -> Job | None:
        """Holds jobs until all are on time. Returns one for which that failed."""
        holds = 0
        while True:
            self.play()
            late = self.most_late(displacer)
            if late is None or holds == _MOST_HOLDS or not self._make_room_for(late, displacer):
                return late
            holds += 1

    def hold(self, job: Job, until: float) -> None:
        self._former_holds.setdefault(job, job.not_before)
        job.hold(until)

    def undo(self) -> dict[Job, float]:
        """Takes back the holds, and returns them."""
        holds = {job: job.not_before for job in self._former_holds}
        for job, until in self._former_holds.items():
            job.not_before = until
        self._former_holds = {}
        return holds

    def _has_room(self) -> bool:
        """Whether all are on time even at the worst slowdown. If so, their forecasts leave the slowdown out."""
        now, stretch = self._now, self._contention.worst_slowdown()
        for queue in self.queues.values():
            play_alone(now, queue)
            for job in queue:
                if (job.end - now) * stretch > job.due - now:
                    return False
        return True

    def _make_room_for(self, late: Job, displacer: Displacer) -> bool:
        """Pauses another lane for the end of the late job's wait, from as late a job as will do."""
        lacks_s = late.end - max(late.due, late.former_end) + _INSTANT_S
        pauses = [
            pause
            for lane in self.queues
            if lane is not late.lane
            for pause in self._pauses(lane, late, lacks_s, displacer)
        ]
        if pauses:
            best = max(pauses, key=lambda pause: (pause.spare_s >= 0, pause.share, pause.spare_s, pause.until))
            self.hold(best.job, best.until)
        return bool(pauses)

    def _pauses(self, lane: LaneQueue, late: Job, lacks_s: float, displacer: Displacer) -> Iterator[_Pause]:
        gained_s, slack_s, busy_since = 0.0, math.inf, self._busy_since(late)
        for job in reversed(self.queues[lane]):
            if job.granted or gained_s >= lacks_s:
                return
            if not displacer.displaces(job):
                slack_s = min(slack_s, max(job.due, job.former_end) - job.end)
            if job.start >= late.end:
                continue
            harm = self._contention.harm(late.cost, job.cost)
            overlap_s = min(late.end, job.end) - max(self._now if harm == 1 else busy_since, job.start)
            if harm == 0 or overlap_s < _INSTANT_S:
                continue
            gained_s += harm * overlap_s
            if harm == 1:  # once the late job has started, they take turns by themselves
                until = max(late.ready + late.run.typical_s, late.end - gained_s) - late.run.typical_s / 2
            else:
                until = late.end - min(gained_s, lacks_s) - max(0.0, gained_s - lacks_s) / harm
            if until > job.start + _INSTANT_S:
                yield _Pause(job, until, min(gained_s / lacks_s, 1.0), slack_s - (until - job.start))

    def _busy_since(self, job: Job) -> float:
        """From when its lane works without a pause up to it."""
        queue, since = self.queues[job.lane], job.start
        for earlier in reversed(queue[: queue.index(job)]):
            if earlier.end < since - _INSTANT_S:
                break
            since = earlier.start
        return since
