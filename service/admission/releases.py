"""A later stage whose inputs exist: its jobs take the place of the room that was kept for it."""

from bisect import bisect
from collections.abc import Iterator
from typing import Final

from service.admission.attempts import Attempt, fit_in_turn
from service.admission.bookings import Booking
from service.admission.chains import Stage
from service.admission.costs import ReplicaCost
from service.admission.interface import Refusal
from service.admission.jobs import Job, by_rank
from service.admission.judge import Judge, Verdict, take_easily
from service.admission.outline import Outline
from service.admission.outlook import Outlook
from service.admission.places import forecast_alone, places
from service.admission.staged import StagedJob, StagedRequest
from service.admission.state import SchedulerState
from service.admission.timetable import NOBODY, Timetable

_NO_PLACE: Final = Verdict(Refusal("deadline", "", 0.0))  # no client is told: the crops are left out


class Release:
    """Of one stage of one request. All its inputs are fitted as one job, which is then divided."""

    def __init__(
        self, state: SchedulerState, outlook: Outlook, judge: Judge, request: StagedRequest, stage: Stage, now: float
    ) -> None:
        self._state, self._outlook, self._judge = state, outlook, judge
        self._request, self._stage, self._now = request, stage, now
        self._room = room = request.rooms.get(stage.index)
        self._room_place = -1 if room is None else room.lane.free(room)

    def queue(self, inputs: int, costs: list[ReplicaCost], ids: Iterator[int]) -> list[Job]:
        costs = self._state.soonest_first(costs, inputs)
        if self._stage.crops is None:
            return self._queue_segment(self._outline(costs[0], inputs), ids)
        self._request.free_rooms(self._stage)
        jobs: list[Job] = []
        for cost in costs:
            more = self._queue_crops(self._outline(cost, 1 if self._request.is_probe else inputs), ids)
            jobs += more
            inputs -= sum([job.run.inputs for job in more])
            # The rooms for its segments follow one lane.
            if not inputs or (jobs and (self._stage.has_followers or self._request.is_probe)):
                break
        return jobs

    def _outline(self, cost: ReplicaCost, inputs: int) -> Outline:
        return Outline(self._state, self._request, self._stage, cost, inputs, 1.0)

    def _queue_segment(self, outline: Outline, ids: Iterator[int]) -> list[Job]:
        """It keeps the deadline that it was given, and the rooms after it stay as they are."""
        request, step, room, now = self._request, outline.steps[0], self._room, self._now
        job = outline.job(step, request.spec.id, now, outline.latest(step, now) if room is None else room.deadline)
        if room is not None:
            request.replace(room, job)
        if self._outlook.ease.has_ample_time(job, now):
            booking = self._book_easily(job)
        else:
            self._state.queue_rooms()
            found = self._fit(job, now).answer
            booking = found if isinstance(found, Booking) else self._book_anyway(job)
        jobs = self._divide(job, booking, ids)
        if room is not None and (others := room.run.inputs - step.run.inputs) > 0:  # those of the other crops
            request.replace(jobs[-1], room)
            room.run = room.own_run = room.cost.run_of(others)
            behind = self._room_place + len(jobs) * (room.lane is job.lane)
            room.lane.keep(room, -1 if job.is_easy else len(room.lane.waiting) if self._room_place < 0 else behind)
        return jobs

    def _queue_crops(self, outline: Outline, ids: Iterator[int]) -> list[Job]:
        first, *rooms = outline.evenly(self._now)
        if self._request.is_probe:
            attempt = Attempt.of(first, Verdict(self._book_anyway(first)))
        elif self._outlook.ease.has_ample_time(first, self._now, rooms):
            attempt = Attempt.of(first, Verdict(self._book_easily(first)))
            attempt.put_aside(rooms, self._now)
        else:
            self._state.queue_rooms()
            attempt = self._most_that_fit(outline)
        booking = attempt.verdict().answer
        if isinstance(booking, Refusal):
            return []
        attempt.note_in(self._request)
        jobs = self._divide(attempt.jobs[0], booking, ids)
        for later in booking.later:
            if later.job.lane is booking.job.lane and later.place > booking.place:
                later.place += len(jobs) - 1
            later.take(self._state.jobs_ended)
        return jobs

    def _most_that_fit(self, outline: Outline) -> Attempt:
        """By bisection, which begins with all of them and then tries as many as there was room for."""
        step, now = outline.steps[0], self._now
        best = fit_in_turn(outline, now, now, self._fit)
        fitting, too_many = 0 if best.is_refused else step.run.inputs, step.run.inputs
        inputs = 0 if self._room is None else self._room.run.inputs
        while too_many - fitting > 1:
            if not fitting < inputs < too_many:
                inputs = (fitting + too_many) // 2
            if (attempt := fit_in_turn(self._outline(step.cost, inputs), now, now, self._fit)).is_refused:
                too_many = inputs
            else:
                fitting, best = inputs, attempt
        return best

    def _fit(self, job: StagedJob, now: float) -> Verdict:
        """With no price, which was paid at admission. Only what was promised then may displace or obstruct others."""
        lane, room = job.lane, self._room
        is_promised = room is not None and job.run.inputs <= room.run.inputs
        lane.forecast_preparation(job, now)
        timetable = Timetable(self._state, job, now)
        committed = len(timetable.own) - len(lane.waiting)
        options = list(places(job, timetable, now, displaces_any=self._judge.displaces_any(job)))
        if self._had_room_on_its_lane(job):
            options.insert(1, (committed + min(self._room_place, len(lane.waiting)), NOBODY))
        last_place = _before_its_followers(job, timetable.own)
        for wanted, displacer in options:
            if displacer is not NOBODY and not is_promised:
                break
            place = min(wanted, last_place)
            latest_end = forecast_alone(job, timetable.own[:place], now)
            if job.run.inputs > 1:  # a crowd is cut to fit, and would always use up a margin that may be waived
                latest_end = job.due
            if job.end > latest_end:
                continue
            if timetable.insert(job, place, latest_end, displacer) is None:
                job.leave_time_for_later_stages()
                rivals = self._outlook.rivals(job, now)
                job.gives_way = rivals.can_be_given_way(job, now)
                if is_promised or not rivals.obstructed_by(job):
                    return Verdict(Booking(job, place - committed, timetable.withdraw(place)))
            timetable.withdraw(place)
        return _NO_PLACE

    def _had_room_on_its_lane(self, job: Job) -> bool:
        return self._room is not None and self._room.lane is job.lane and self._room_place >= 0 and not job.is_room

    def _book_easily(self, job: Job) -> Booking:
        self._state.put_rooms_aside()
        take_easily(job, self._now)
        return Booking(job, bisect(job.lane.waiting, job.rank, key=by_rank), {})

    def _book_anyway(self, job: Job) -> Booking:
        """Where its room stood, which the jobs behind it have allowed for, or else by its rank."""
        lane = job.lane
        place = self._room_place if self._had_room_on_its_lane(job) else bisect(lane.waiting, job.rank, key=by_rank)
        place = min(place, _before_its_followers(job, lane.waiting))
        job.gives_way = self._room is not None and self._room.gives_way
        forecast_alone(job, lane.committed() + lane.waiting[:place], self._now)
        return Booking(job, place, {})

    def _divide(self, whole: StagedJob, booking: Booking, ids: Iterator[int]) -> list[Job]:
        """Queues the jobs that `whole` has stood for."""
        request, inputs, most = self._request, whole.run.inputs, self._stage.most_in_a_job(whole.cost)
        request.devices[self._stage.index] = whole.lane.device
        jobs: list[Job] = []
        for done in range(0, inputs, most):
            job = whole.part(next(ids), min(most, inputs - done))
            if request.is_probe:
                job.last_start = request.deadline
            job.lane.add(job, booking.place + len(jobs))
            self._judge.limits.spend_budget(job)
            jobs.append(job)
        for each in (booking, *booking.later):
            if whole in each.holds:
                each.holds[jobs[0]] = each.holds.pop(whole)
        booking.hold(self._state.jobs_ended)
        request.replace(whole, jobs[-1])
        return jobs


def _before_its_followers(job: Job, queue: list[Job]) -> int:
    for place, other in enumerate(queue):
        if other.after is job:
            return place
    return len(queue)
