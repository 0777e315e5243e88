"""Carries jobs between the scheduler, which decides, and the lanes, which work."""

import asyncio
import itertools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from engines.core.errors import InputError
from service.admission.interface import JobSpec, Refusal, StageJob
from service.admission.scheduler import Scheduler
from service.lanes.lane import Lane
from service.lanes.messages import Done, Drop, Rejected, Skipped, Starved, SubmitJob
from service.lanes.progress import FINISHED, JOINED, PREPARED, STARTED, ProgressReader
from service.runtime.errors import RequestError, client_left, out_of_memory
from service.runtime.outbox import Outbox
from service.runtime.records import JobRecord, RequestRecord

_TIMER_RESOLUTION_S: Final = 0.001  # uvloop's; a shorter delay would spin


class Dispatcher:
    """Each entry first catches up with the lanes' progress, and ends with a decision."""

    def __init__(
        self, scheduler: Scheduler, lanes: Mapping[str, Lane], progress: ProgressReader, *, drops_late_work: bool
    ) -> None:
        self._scheduler = scheduler
        self._lanes = lanes
        self._progress = progress
        self._drops_late_work = drops_late_work
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._in_lanes: dict[int, JobRecord] = {}
        self._awaiting_grant: set[int] = set()  # of starved lanes: any step of any lane may let them start
        self._follows_closely = self._owes_decision = False
        self._outbox = Outbox(lanes)  # until the next decision: a job goes with its grant
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def submit(self, record: JobRecord) -> None:
        """A request's first job. A refusal settles the record at once."""
        self._catch_up()
        if refusal := self._offer(record):
            _settle(record, _refused(refusal))
        self._decide_soon()

    def release(self, request: int, stage: int, inputs: int, device: str | None) -> list[StageJob]:
        """The jobs of a later stage, each to be passed to `send` at once. Raises where its lanes are down."""
        self._catch_up()
        self._decide_soon()
        placed = self._scheduler.release(request, stage, inputs, self._ids, device)
        if isinstance(placed, Refusal):
            raise _refused(placed)
        return placed

    def without_device(self, lane: str) -> StageJob:
        """For a last step in that lane, of which the scheduler need not know."""
        self._decide_soon()
        return StageJob(next(self._ids), lane, 1, True, math.inf)

    def send(self, record: JobRecord, placed: StageJob) -> None:
        record.id, record.inputs = placed.id, placed.inputs
        self._send(record, placed.device, placed.is_easy, placed.due)

    def end_request(self, request: int, jobs: Sequence[JobRecord]) -> None:
        """Of several stages. Its jobs that have not ended are dropped, unless they are already running."""
        self._catch_up()
        for record in jobs:
            if not record.is_settled:
                self._withdraw(record, client_left())
        self._scheduler.end_request(request)
        self._decide_soon()

    def drop_parked(self, record: JobRecord) -> None:
        """Frees the slot that it keeps for its model's next segment."""
        self._outbox.add(record.device, Drop(record.id))
        self._decide_soon()

    def restarts_of(self, device: str) -> int:
        return self._lanes[device].restarts

    def require_same_process(self, device: str, restarts: int) -> None:
        lane = self._lanes[device]
        if lane.state != "ready" or lane.restarts != restarts:
            raise _lane_failed(lane)

    def abandon(self, record: JobRecord) -> None:
        """The client has left, so its work is dropped unless it is already running."""
        if not record.is_settled:
            self._catch_up()
            self._withdraw(record, client_left())
            self._decide()

    def drop_unless_started(self, record: JobRecord) -> None:
        self._catch_up()
        self._drop_unless_started(record)
        self._decide()

    def note_reply(self, record: RequestRecord) -> None:
        """For the ledger."""
        if record.finish_s is not None and not record.jobs:
            self._scheduler.completed(record.id, record.ended)

    def stop(self) -> None:
        """Before the progress is closed."""
        self._loop.remove_reader(self._progress.fd)
        if self._timer is not None:
            self._timer.cancel()

    def lane_said(self, news: Iterable[Done | Rejected | Skipped | Starved] = ()) -> None:
        self._catch_up()
        answered = []
        for message in news:
            if (record := self._in_lanes.get(message.id)) is None:
                continue
            if type(message) is Done and not record.is_settled:
                del self._in_lanes[message.id]
                _, answer, record.prepare_s, record.finish_s = message
                if isinstance(answer, bytes):
                    record.json = answer
                elif isinstance(answer, list):
                    record.answers = answer
                else:
                    record.result = answer
                if record.stages or not record.is_first:
                    self._scheduler.completed(record.id, time.monotonic())
                record.is_settled = True
                answered.append(record)
            elif not isinstance(message, Starved):
                self._lane_ended(self._in_lanes.pop(message.id), message)
            elif not record.granted:
                self._awaiting_grant.add(message.id)
        self._decide()
        for record in answered:  # last, since a sender may go straight on to its next request
            if record.on_settled is not None:
                record.on_settled()

    def lane_went_down(self, lane: Lane, device_at_fault: bool) -> None:
        self._catch_up()
        self._scheduler.lane_down(lane.device)
        for record in [record for record in self._in_lanes.values() if record.device == lane.device]:
            del self._in_lanes[record.id]
            self._scheduler.remove(record.id)
            if record.is_settled:
                continue
            # An image that was with the driver, or may have been in the decoder, could bring the next lane down too.
            is_harmless = record.started is None and (device_at_fault or (record.prepared and not record.queued))
            if record.stages:
                self._scheduler.end_request(record.id)
            if not (is_harmless and record.is_first) or self._offer(record):
                _settle(record, _lane_failed(lane))
        self._decide()

    def lane_came_up(self, lane: Lane) -> None:
        self._catch_up()
        self._scheduler.lane_up(lane.device)
        self._decide()

    def _catch_up(self) -> None:
        scheduler = self._scheduler
        for at, kind, job, seconds in self._progress.read():
            if kind == PREPARED:  # also of a job that was dropped meanwhile
                scheduler.prepared(job, at, seconds)
            if (record := self._in_lanes.get(job)) is None:
                continue
            if kind == PREPARED:
                assert record.memory is not None
                record.prepared = True
                record.memory.end_decoding()
            elif kind == STARTED:
                record.started = at
                scheduler.started(job, at)
                record.held_s = scheduler.held(job)
            elif kind == JOINED:
                record.started, record.joined = at, True
                scheduler.joined(job, at)
            elif kind == FINISHED:
                record.run_s = seconds
                scheduler.finished(job, at, seconds)
            else:
                record.queued = True

    def _offer(self, record: JobRecord) -> Refusal | None:
        job = record.id = next(self._ids)
        record.granted = record.prepared = record.queued = False
        spec = JobSpec(
            job,
            record.model_key,
            record.arrived,
            record.deadline,
            record.priority,
            record.megapixels,
            record.image_format,
            record.stages,
            record.chain,
            record.source,
        )
        verdict = self._scheduler.offer(spec)
        if isinstance(verdict, Refusal):
            self._outbox.revoke()
            return verdict
        self._send(record, verdict.device, verdict.is_easy, verdict.due)
        return None

    def _send(self, record: JobRecord, device: str, is_easy: bool, due: float) -> None:
        assert record.memory is not None
        job, last_start = record.id, record.deadline if self._drops_late_work else math.inf
        record.device = device
        self._in_lanes[job] = record
        self._lanes[device].lend(job, record.memory.lend())
        message = SubmitJob(
            job,
            record.model_key,
            record.handle,
            record.options,
            record.priority,
            last_start,
            record.as_json,
            is_easy,
            due,
            record.route,
        )
        self._outbox.submit(device, message)
        if last_start < self._timer_at:
            self._set_timer(last_start)

    def _lane_ended(self, record: JobRecord, ending: Done | Rejected | Skipped) -> None:
        self._scheduler.remove(record.id)
        if record.is_settled:
            return
        if isinstance(ending, Rejected) and isinstance(ending.error, MemoryError):
            _settle(record, out_of_memory())
        elif isinstance(ending, Rejected) and isinstance(ending.error, InputError):
            _settle(record, RequestError.from_input(ending.error))
        elif isinstance(ending, Rejected):
            _settle(record, RequestError("failed", "The request could not be finished. The server's log says why."))
        else:
            _settle(record, too_late(record))

    def _decide_soon(self) -> None:
        if not self._owes_decision:  # requests that arrive together share one, and one wake-up of each lane
            self._owes_decision = True
            self._loop.call_soon(self._decide_if_owed)

    def _decide_if_owed(self) -> None:
        if self._owes_decision:
            self._decide()

    def _decide(self) -> None:
        self._owes_decision = False
        grants, drops, wake_at = self._scheduler.decide()
        for job in grants:
            record = self._in_lanes[job]
            record.granted = True
            self._outbox.grant(record.device, job)
        for job in drops:  # never settled ones: those are cancelled, or were granted
            record = self._in_lanes.pop(job)
            self._outbox.add(record.device, Drop(job))
            _settle(record, too_late(record))
        self._outbox.send()
        if self._awaiting_grant or self._follows_closely:
            self._follow_while_awaited(grants)
        if wake_at is not None and wake_at < self._timer_at:
            self._set_timer(wake_at)

    def _follow_while_awaited(self, grants: list[int]) -> None:
        self._awaiting_grant = self._in_lanes.keys() & self._awaiting_grant.difference(grants)
        if self._follows_closely != bool(self._awaiting_grant):
            self._follows_closely = not self._follows_closely
            if self._follows_closely:
                self._loop.add_reader(self._progress.fd, self.lane_said)
            else:
                self._loop.remove_reader(self._progress.fd)

    def _set_timer(self, at: float) -> None:
        """There is one, for the earliest need. It is left to ring in vain, so that most requests set none."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at = at
        self._timer = self._loop.call_later(max(_TIMER_RESOLUTION_S, at - time.monotonic()), self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self._catch_up()
        now, soonest = time.monotonic(), math.inf
        for record in list(self._in_lanes.values()) if self._drops_late_work else ():
            if record.deadline <= now:
                self._drop_unless_started(record)
            elif record.deadline < soonest:
                soonest = record.deadline
        if soonest < math.inf:
            self._set_timer(soonest)
        self._decide()

    def _drop_unless_started(self, record: JobRecord) -> None:
        """A job that has started is worth its answer, even a late one."""
        if record.started is None and not record.is_settled:
            self._withdraw(record, too_late(record))

    def _withdraw(self, record: JobRecord, error: RequestError) -> None:
        _settle(record, error)
        if record.id in self._in_lanes:
            self._outbox.add(record.device, Drop(record.id))
            if self._scheduler.cancel(record.id):  # else it is granted, and the lane will say what became of it
                del self._in_lanes[record.id]


def _settle(record: JobRecord, error: RequestError) -> None:
    """With an error. Its sender is woken later, since the dispatcher or the budget may be in the middle of a change."""
    if not record.is_settled:
        record.error, record.is_settled = error, True
        if record.on_settled is not None:
            asyncio.get_running_loop().call_soon(record.on_settled)


def _refused(refusal: Refusal) -> RequestError:
    code = "lane_down" if refusal.reason == "unavailable" else refusal.reason
    return RequestError(code, refusal.message, refusal.retry_after_s)


def _lane_failed(lane: Lane) -> RequestError:
    message = f"The lane {lane.device} failed during this request and is starting again. Retry shortly."
    return RequestError("lane_down", message, lane.retry_after_s)


def too_late(record: JobRecord) -> RequestError:
    deadline_ms = 1000 * (record.deadline - record.arrived)
    return RequestError(
        "deadline_missed",
        f"The request was admitted, but could no longer finish within {deadline_ms:g} ms, or gave way to a higher "
        "priority, and was dropped. Send a newer or smaller frame, or raise deadline_ms.",
    )
