"""A lane's threads: one owns the device, and the others prepare the next frames and finish the last."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from engines.core.errors import InputError
from service.lanes.messages import (
    Done,
    Drop,
    Finished,
    Grant,
    Measure,
    Measured,
    Prepared,
    Rejected,
    Skipped,
    Started,
    Stop,
    SubmitJob,
)
from service.lanes.models import LoadedModel
from service.lanes.watchdog import Watchdog
from service.lanes.work_queue import WorkItem, WorkQueue
from service.processes.channel import Channel

log = logging.getLogger("abreast")

# For this share of a run, the device's thread stays free to queue the next job instead of blocking in the driver.
_QUEUEING_SHARE = 0.7


class Worker:
    def __init__(self, models: dict[str, LoadedModel], channel: Channel, watchdog: Watchdog, decoders: int) -> None:
        self._models = models
        self._channel = channel
        self._watchdog = watchdog
        self._lock = threading.Lock()
        self._host_wakeup = threading.Condition(self._lock)
        self._device_wakeup = threading.Condition(self._lock)
        self._work = WorkQueue(decoders)
        self._running: deque[WorkItem] = deque()
        self._measure_asked = False
        self._stopping = False
        # One more than may decode, so that large images never keep a finished frame waiting.
        self._host_threads = [threading.Thread(target=self._serve_host, daemon=True) for _ in range(decoders + 1)]

    def run(self) -> None:
        """Serves until told to stop. The calling thread must be the one that opened the engines."""
        for thread in (*self._host_threads, threading.Thread(target=self._listen, daemon=True)):
            thread.start()
        while self._device_step():
            pass
        for thread in self._host_threads:
            thread.join()

    def _listen(self) -> None:
        while not self._stopping:
            self._heed(self._channel.receive_batch())

    def _heed(self, messages: Iterable[object]) -> None:
        with self._lock:
            for message in messages:
                if isinstance(message, SubmitJob):
                    self._work.add(WorkItem(message, self._models[message.model]))
                elif isinstance(message, Grant) and (item := self._work.waiting.get(message.id)):
                    self._work.grant(item)
                elif isinstance(message, Drop) and (item := self._work.waiting.get(message.id)):
                    self._end_unrun(item, Skipped(message.id))
                elif isinstance(message, Measure):
                    self._measure_asked = True
                    self._device_wakeup.notify()
                elif isinstance(message, Stop):
                    self._stopping = True
                    self._device_wakeup.notify()
                    self._host_wakeup.notify_all()
            self._wake_those_with_work()

    def _wake_those_with_work(self) -> None:
        if self._work.next_for_device():
            self._device_wakeup.notify()
        if self._work.ran or self._work.next_for_host():
            self._host_wakeup.notify()

    def _end_unrun(self, item: WorkItem, ending: Skipped | Rejected) -> None:
        item.dropped = True
        self._work.remove(item)
        if not item.in_hand:
            self._work.release_slot(item)
        self._channel.send(*item.with_unsent(ending))

    def _serve_host(self) -> None:
        while step := self._await_host_work():
            action, item = step
            with self._watchdog.host_step():
                action(item)
            del step, item  # an idle thread must not keep a frame alive

    def _await_host_work(self) -> tuple[Callable[[WorkItem], None], WorkItem] | None:
        with self._lock:
            while not self._stopping:
                if self._work.ran:
                    step = self._finish, self._work.ran.popleft()
                elif item := self._work.next_for_host():
                    self._work.take(item)
                    step = self._advance, item
                else:
                    self._host_wakeup.wait()
                    continue
                self._wake_those_with_work()
                return step
        return None

    def _advance(self, item: WorkItem) -> None:
        """Prepares the task or, where it has been given a slot, loads it."""
        began, ending = time.monotonic(), None
        try:
            if item.slot is None:
                item.prepared = item.model.processor.prepare(item.job.payload)
            else:
                item.model.processor.load(item.prepared, item.slot, item.job.options)
        except Exception as error:
            ending = _rejection(item, error)
        now = time.monotonic()
        item.prepare_s += now - began
        with self._lock:
            self._work.put_back(item)
            if ending is None and item.slot is None:
                report = Prepared(item.job.id, now, item.prepare_s)
                if item.granted and not item.dropped and not self._running:
                    item.unsent = report
                else:
                    self._channel.send(report)
            elif item.dropped:
                self._work.release_slot(item)
            elif ending is not None:
                self._end_unrun(item, ending)
            elif item.granted:
                self._device_wakeup.notify()

    def _finish(self, item: WorkItem) -> None:
        assert item.slot is not None
        began = time.monotonic()
        try:
            result = item.model.processor.finish(item.prepared, item.slot, item.job.options)
        except Exception as error:
            self._channel.send(_rejection(item, error))
        else:
            finish_s = item.model.finish_s = time.monotonic() - began
            self._channel.send(Done(item.job.id, result, item.prepare_s, finish_s))
        with self._lock:
            self._work.release_slot(item)
            self._wake_those_with_work()

    def _device_step(self) -> bool:
        with self._lock:
            item = self._await_device_work()
        if item is not None:
            self._submit(item)
        elif self._running:
            self._collect()
        elif self._measure_asked:
            self._measure_asked = False
            self._channel.send(Measured({name: model.measure() for name, model in self._models.items()}))
        else:
            return False
        return True

    def _await_device_work(self) -> WorkItem | None:
        """A task to submit, or None when it is time for something else."""
        while True:
            item = self._work.next_for_device()
            if item is not None and item.job.deadline < time.monotonic():
                self._end_unrun(item, Skipped(item.job.id))
                self._wake_those_with_work()
                continue
            current = self._running[0] if self._running else None
            if current is not None and len(self._running) >= current.model.engine.queue_depth:
                return None
            if item is not None:
                # Two engines have separate queues in the driver, which would run them in any order, or at once.
                if current is not None and current.model.engine is not item.model.engine:
                    return None
                self._work.remove(item)
                self._running.append(item)
                self._wake_those_with_work()
                return item
            if current is not None:
                patience = current.started + _QUEUEING_SHARE * current.model.run_s - time.monotonic()
                if patience <= 0 or not self._work.waiting:
                    return None
                self._device_wakeup.wait(patience)
            elif self._stopping or self._measure_asked:
                return None
            else:
                self._device_wakeup.wait()

    def _submit(self, item: WorkItem) -> None:
        assert item.slot is not None
        if len(self._running) == 1:
            # Said first: should the job crash the process, the front must know not to try it elsewhere.
            self._channel.send(*self._start(item, time.monotonic()))
            item.started = time.monotonic()
        item.model.engine.submit(item.slot)

    def _start(self, item: WorkItem, now: float) -> list[object]:
        item.started = now
        self._watchdog.device_started(item.model.run_s)
        return item.with_unsent(Started(item.job.id, now))

    def _collect(self) -> None:
        item, ending = self._running[0], None
        assert item.slot is not None
        try:
            item.model.engine.wait(item.slot)
        except InputError as error:
            ending = Rejected(item.job.id, error)
        now = time.monotonic()
        self._watchdog.device_finished()
        run_s = now - item.started
        item.model.run_s = min(item.model.run_s, run_s)
        news: list[object] = [ending or Finished(item.job.id, now, run_s)]
        if len(self._running) > 1:
            news += self._start(self._running[1], now)
        self._channel.send(*news)
        with self._lock:
            self._running.popleft()
            # With nothing else in the lane, finishing here saves waking a thread. It must be the quicker stage, so
            # that it is over before a newcomer could be ready.
            is_alone = not self._running and not self._work.waiting
            finishes_here = ending is None and is_alone and item.model.finish_s < item.prepare_s
            if ending is not None:
                self._work.release_slot(item)
            elif not finishes_here:
                self._work.ran.append(item)
            self._wake_those_with_work()
        if finishes_here:
            with self._watchdog.host_step():
                self._finish(item)


def _rejection(item: WorkItem, error: Exception) -> Rejected:
    if isinstance(error, InputError):
        return Rejected(item.job.id, error)
    log.error("%s could not process a request", item.job.model, exc_info=error)
    return Rejected(item.job.id, None)
