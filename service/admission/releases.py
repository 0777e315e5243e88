"""A later stage whose inputs exist: its jobs take the place of the room that was kept for it."""

from bisect import bisect
from collections.abc import Iterator

from service.admission.bookings import Booking
from service.admission.chains import Stage
from service.admission.costs import ReplicaCost
from service.admission.interface import Refusal
from service.admission.judge import Judge, Verdict, take_easily
from service.admission.outline import Outline
from service.admission.outlook import Outlook
from service.admission.places import forecast_alone, places
from service.admission.queues import Job, by_rank
from service.admission.staged import StagedJob, StagedRequest
from service.admission.state import SchedulerState
from service.admission.timetable import NOBODY, Timetable
from service.admission.whole_requests import Attempt, fit_in_turn, put_aside

_NO_PLACE = Verdict(Refusal("deadline", "", 0.0))  # no client is told: the crops are left out


class Releases:
    def __init__(self, state: SchedulerState, outlook: Outlook, judge: Judge) -> None:
        self._state, self._outlook, self._judge = state, outlook, judge
        self._room: StagedJob | None = None  # of the stage that is being released,
        self._room_place = -1  # and where it stood

    def queue(
        self,
        request: StagedRequest,
        stage: Stage,
        inputs: int,
        costs: list[ReplicaCost],
        ids: Iterator[int],
        now: float,
    ) -> list[Job]:
        room = self._room = request.rooms.get(stage.index)
        self._room_place = -1 if room is None else room.lane.free(room)
        costs = self._state.soonest_first(costs, inputs)
        if stage.crops is None:
            return self._queue_segment(Outline(self._state, request, stage, costs[0], inputs, 1.0), ids, now)
        request.free_rooms(stage)
        jobs: list[Job] = []
        for cost in costs:
            if inputs and not (jobs and stage.has_followers):  # the rooms of its followers are on one lane
                jobs += (more := self._queue_crops(request, stage, cost, inputs, ids, now))
                inputs -= sum([job.run.inputs for job in more])
        return jobs

    def _queue_segment(self, outline: Outline, ids: Iterator[int], now: float) -> list[Job]:
        """It keeps the deadline that it was given, and the rooms after it stay as they are."""
        request, step, room = outline.request, outline.steps[0], self._room
        job = outline.job(step, request.spec.id, now, outline.latest(step, now) if room is None else room.deadline)
        if room is not None:
            request.replace(room, job)
        if self._outlook.ease.has_ample_time(job, now):
            booking = self._book_easily(job, now)
        else:
            self._state.queue_rooms()
            found = self._fit(job, now).answer
            booking = found if isinstance(found, Booking) else self._book_anyway(job, now)
        jobs = self._split(outline, job, booking, ids)
        if room is not None and (others := room.run.inputs - step.run.inputs) > 0:  # those of the other crops
            request.replace(jobs[-1], room)
            room.run = room.own_run = room.cost.run_of(others)
            behind = self._room_place + len(jobs) * (room.lane is job.lane)
            room.lane.keep(room, -1 if job.is_easy else len(room.lane.waiting) if self._room_place < 0 else behind)
        return jobs

    def _queue_crops(
        self, request: StagedRequest, stage: Stage, cost: ReplicaCost, inputs: int, ids: Iterator[int], now: float
    ) -> list[Job]:
        outline = Outline(self._state, request, stage, cost, 1 if request.is_probe else inputs, 1.0)
        if outline.missing is not None:
            return []
        first, *rooms = outline.evenly(now)
        attempt = Attempt()
        if request.is_probe:
            attempt.add(first, Verdict(self._book_anyway(first, now)))
        elif self._outlook.ease.has_ample_time(first, now, rooms):
            attempt.add(first, Verdict(self._book_easily(first, now)))
            put_aside(attempt, rooms, now)
        else:
            self._state.queue_rooms()
            outline, attempt = self._most_that_fit(outline, now)
        booking = attempt.verdict().answer
        if isinstance(booking, Refusal):
            return []
        jobs = self._split(outline, attempt.jobs[0], booking, ids)
        for later in booking.later:
            if later.job.lane is booking.job.lane and later.place > booking.place:
                later.place += len(jobs) - 1
            later.take(self._state.jobs_ended)
        attempt.note_in(request)
        request.replace(attempt.jobs[0], jobs[-1])
        return jobs

    def _most_that_fit(self, outline: Outline, now: float) -> tuple[Outline, Attempt]:
        """By bisection, which begins with all of them and then tries as many as there was room for."""
        step = outline.steps[0]
        best = outline, fit_in_turn(outline, now, now, self._fit)
        fitting, too_many = (0, step.run.inputs) if best[1].is_refused else (step.run.inputs, 0)
        inputs = 0 if self._room is None else self._room.run.inputs
        while too_many - fitting > 1:
            if not fitting < inputs < too_many:
                inputs = (fitting + too_many) // 2
            fewer = Outline(self._state, outline.request, step.stage, step.cost, inputs, 1.0)
            if (attempt := fit_in_turn(fewer, now, now, self._fit)).is_refused:
                too_many = inputs
            else:
                fitting, best = inputs, (fewer, attempt)
        return best

    def _fit(self, job: StagedJob, now: float) -> Verdict:
        """With no price, which was paid at admission. Only what was promised then may displace lower priority."""
        lane, room = job.lane, self._room
        is_promised = room is not None and job.run.inputs <= room.run.inputs
        lane.forecast_preparation(job, now)
        timetable = Timetable(self._state, job, now)
        committed = len(timetable.own) - len(lane.waiting)
        options = list(places(job, timetable, now, displaces_any=self._judge.displaces_any(job)))
        if room is not None and room.lane is lane and not job.is_room and self._room_place >= 0:
            options.insert(1, (committed + min(self._room_place, len(lane.waiting)), NOBODY))
        last_place = next(
            (index for index, other in enumerate(timetable.own) if other.after is job), len(timetable.own)
        )
        for wanted, displacer in options:
            place = min(wanted, last_place)
            if displacer is not NOBODY and not is_promised:
                break
            latest_end = forecast_alone(job, timetable.own[:place], now)
            if job.run.inputs > 1:  # a crowd is cut to fit, and so would always be at the very edge
                latest_end = job.due
            if job.end > latest_end:
                continue
            if timetable.insert(job, place, latest_end, displacer) is None:
                job.leave_time_for_later_stages()
                job.gives_way = self._outlook.rivals(job, now).can_be_given_way(job, now)
                return Verdict(Booking(job, place - committed, timetable.withdraw(place)))
            timetable.withdraw(place)
        return _NO_PLACE

    def _book_easily(self, job: Job, now: float) -> Booking:
        self._state.put_rooms_aside()
        take_easily(job, now)
        return Booking(job, bisect(job.lane.waiting, job.rank, key=by_rank), {})

    def _book_anyway(self, job: Job, now: float) -> Booking:
        """Where its room stood, which the jobs behind it have allowed for, or else by its rank."""
        lane, room = job.lane, self._room
        place = bisect(lane.waiting, job.rank, key=by_rank)
        if room is not None and room.lane is lane and self._room_place >= 0:
            place, job.gives_way = self._room_place, room.gives_way
        place = next((index for index, other in enumerate(lane.waiting[:place]) if other.after is job), place)
        forecast_alone(job, lane.committed() + lane.waiting[:place], now)
        return Booking(job, place, {})

    def _split(self, outline: Outline, whole: StagedJob, booking: Booking, ids: Iterator[int]) -> list[Job]:
        """Queues the jobs that `whole` has stood for."""
        step, request = outline.steps[0], outline.request
        request.devices[step.stage.index] = step.lane.device
        jobs: list[Job] = []
        most = step.stage.most_in_a_job(step.cost)
        for done in range(0, step.run.inputs, most):
            job = whole.part(next(ids), min(most, step.run.inputs - done))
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
