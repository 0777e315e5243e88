"""Carries requests between the scheduler, which decides, and the lanes, which work."""

import asyncio
import itertools
import math
import time
from collections.abc import Mapping

from engines.core.errors import InputError
from service.admission.interface import JobSpec, Refusal
from service.admission.scheduler import Scheduler
from service.lanes.lane import Lane
from service.lanes.messages import Done, Drop, Finished, Grant, Prepared, Queued, Rejected, Skipped, Started, SubmitJob
from service.runtime.errors import RequestError, client_left, out_of_memory
from service.runtime.records import RequestRecord

_TIMER_RESOLUTION_S = 0.001  # uvloop's; a shorter delay would spin


class Dispatcher:
    def __init__(self, scheduler: Scheduler, lanes: Mapping[str, Lane], *, drops_late_work: bool) -> None:
        self._scheduler = scheduler
        self._lanes = lanes
        self._drops_late_work = drops_late_work
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._in_lanes: dict[int, RequestRecord] = {}
        self._outbox: dict[str, list[object]] = {}  # by lane, until the next decision: a job goes with its grant
        self._wake: asyncio.TimerHandle | None = None
        for lane in lanes.values():
            lane.listener = self

    def submit(self, record: RequestRecord) -> "asyncio.Future[None]":
        """The future is done once the record has its result or its error. Call `close` after the reply."""
        settled = record.settled = self._loop.create_future()
        if refusal := self._offer(record):
            code = "lane_down" if refusal.reason == "unavailable" else refusal.reason
            self._settle(record, RequestError(code, refusal.message, refusal.retry_after_s))
            return settled
        if self._drops_late_work:
            record.timer = self._loop.call_later(record.deadline - time.monotonic(), self.drop_unless_started, record)
        self._decide()
        return settled

    def abandon(self, record: RequestRecord) -> None:
        """The client has left, so its work is dropped unless it is already running."""
        if record.result is None and record.error is None:
            self._withdraw(record, client_left())

    def drop_unless_started(self, record: RequestRecord) -> None:
        """A job that has started is worth its answer, even a late one."""
        if record.started is None and not record.is_settled:
            self._withdraw(record, _too_late(record))

    def close(self, record: RequestRecord) -> None:
        self.abandon(record)
        if record.result is not None:
            self._scheduler.completed(record.id, record.ended)

    def lane_said(self, messages: list[object]) -> None:
        for message in messages:
            assert isinstance(message, Prepared | Queued | Started | Finished | Done | Rejected | Skipped)
            if isinstance(message, Prepared):
                self._scheduler.prepared(*message)
            record = self._in_lanes.get(message.id)
            if record is None:
                continue
            if isinstance(message, Prepared):
                assert record.memory is not None
                record.prepared = True
                record.memory.end_decoding()
            elif isinstance(message, Queued):
                record.queued = True
            elif isinstance(message, Started):
                record.started = message.at
                self._scheduler.started(*message)
                record.held_s = self._scheduler.held(message.id)
            elif isinstance(message, Finished):
                record.run_s = message.run_s
                self._scheduler.finished(*message)
            else:
                self._lane_ended(self._in_lanes.pop(message.id), message)
        if not all(isinstance(message, Done | Queued) for message in messages):
            self._decide()

    def lane_went_down(self, lane: Lane, device_at_fault: bool) -> None:
        self._scheduler.lane_down(lane.device)
        for record in [record for record in self._in_lanes.values() if record.device == lane.device]:
            del self._in_lanes[record.id]
            self._scheduler.remove(record.id)
            if record.is_settled:
                continue
            # An image that was with the driver, or may have been in the decoder, could bring the next lane down too.
            is_harmless = record.started is None and (device_at_fault or (record.prepared and not record.queued))
            if not is_harmless or self._offer(record):
                message = f"The lane {lane.device} failed during this request and is starting again. Retry shortly."
                self._settle(record, RequestError("lane_down", message, lane.retry_after_s))
        self._decide()

    def lane_came_up(self, lane: Lane) -> None:
        self._scheduler.lane_up(lane.device)
        self._decide()

    def _offer(self, record: RequestRecord) -> Refusal | None:
        assert record.memory is not None
        record.id, record.prepared, record.queued = next(self._ids), False, False
        terms = record.arrived, record.deadline, record.priority
        verdict = self._scheduler.offer(
            JobSpec(record.id, record.model, *terms, record.megapixels, record.image_format)
        )
        if isinstance(verdict, Refusal):
            return verdict
        record.device = verdict.device
        self._in_lanes[record.id] = record
        record.memory.add_user()
        self._lanes[verdict.device].lend(record.id, record.memory.release)
        deadline = record.deadline if self._drops_late_work else math.inf
        self._send(record, SubmitJob(record.id, record.model, record.handle, record.options, record.priority, deadline))
        return None

    def _lane_ended(self, record: RequestRecord, ending: Done | Rejected | Skipped) -> None:
        if isinstance(ending, Done) and not record.is_settled:
            record.result, record.prepare_s, record.finish_s = ending.result, ending.prepare_s, ending.finish_s
            self._settle(record, None)
            return
        self._scheduler.remove(record.id)
        if record.is_settled:
            return
        if isinstance(ending, Rejected) and isinstance(ending.error, MemoryError):
            self._settle(record, out_of_memory())
        elif isinstance(ending, Rejected) and isinstance(ending.error, InputError):
            self._settle(record, RequestError.from_input(ending.error))
        elif isinstance(ending, Rejected):
            self._settle(
                record, RequestError("failed", "The request could not be finished. The server's log says why.")
            )
        else:
            self._settle(record, _too_late(record))

    def _decide(self) -> None:
        grants, drops, wake_at = self._scheduler.decide()
        for job in grants:
            self._send(self._in_lanes[job], Grant(job))
        for job in drops:  # never settled ones: those are cancelled, or were granted
            record = self._in_lanes.pop(job)
            self._send(record, Drop(job))
            self._settle(record, _too_late(record))
        while self._outbox:
            device, messages = self._outbox.popitem()
            self._lanes[device].send(*messages)
        if self._wake is not None:
            self._wake.cancel()
            self._wake = None
        if wake_at is not None:
            self._wake = self._loop.call_later(max(_TIMER_RESOLUTION_S, wake_at - time.monotonic()), self._decide)

    def _withdraw(self, record: RequestRecord, error: RequestError) -> None:
        self._settle(record, error)
        if record.id in self._in_lanes:
            self._send(record, Drop(record.id))
            if self._scheduler.cancel(record.id):  # else it is granted, and the lane will say what became of it
                del self._in_lanes[record.id]
            self._decide()

    def _send(self, record: RequestRecord, message: object) -> None:
        assert record.device is not None
        self._outbox.setdefault(record.device, []).append(message)

    def _settle(self, record: RequestRecord, error: RequestError | None) -> None:
        assert record.settled is not None
        record.error = error
        if record.timer is not None:
            record.timer.cancel()
            record.timer = None
        if not record.settled.done():
            record.settled.set_result(None)


def _too_late(record: RequestRecord) -> RequestError:
    deadline_ms = 1000 * (record.deadline - record.arrived)
    return RequestError(
        "deadline_missed",
        f"The request was admitted, but could no longer finish within {deadline_ms:g} ms, or gave way to a higher "
        "priority, and was dropped. Send a newer or smaller frame, or raise deadline_ms.",
    )
