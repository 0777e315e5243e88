"""A lane's threads: one owns the device, and the others prepare the next frames.

They share a GIL, and each hand-over of it costs a wake-up. So the device's thread also finishes a job that is quick to
finish, and no thread is woken in vain.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Final, TypeVar

from engines.core.errors import DeviceFault, InputError, ModelError
from engines.images.decoding import is_out_of_memory
from service.lanes.handles import SharedPayloads
from service.lanes.idle_threads import IdleThreads
from service.lanes.messages import (
    Done,
    Drop,
    Grant,
    Rejected,
    Released,
    Revoke,
    Skipped,
    Starved,
    Stop,
    SubmitJob,
)
from service.lanes.models import LoadedModel
from service.lanes.progress import FINISHED, JOINED, PREPARED, QUEUED, STARTED, ProgressWriter, Step
from service.lanes.runs import DeviceRun
from service.lanes.watchdog import Watchdog
from service.lanes.work_item import WorkItem
from service.lanes.work_queue import WorkQueue
from service.processes.channel import Channel

log = logging.getLogger("abreast")

Returned = TypeVar("Returned")

# For this share of a run, the device's thread is free for other work before it must block in the driver.
_FREE_SHARE: Final = 0.7
_MOST_PRIORITIES_DECODING: Final = 4  # with all of their decoders at once, and as many threads for later stages


class Worker:
    def __init__(
        self,
        models: dict[str, LoadedModel],
        channel: Channel,
        progress: ProgressWriter,
        memory: SharedPayloads,
        watchdog: Watchdog,
        decoders: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._models = models
        self._channel = channel
        self._progress = progress
        self._memory = memory
        self._watchdog = watchdog
        self._clock = clock
        self._lock = threading.Lock()
        self._idle_hosts = IdleThreads(self._lock)
        self._idle_device = IdleThreads(self._lock)
        self._work = WorkQueue(decoders)
        self._running: deque[DeviceRun] = deque()
        self._own_to_finish: list[WorkItem] | None = None  # the device's thread's
        self._errands: deque[Callable[[], None]] = deque()  # for the device's thread, once the device is empty
        self._pass_on: Callable[[object], None] = lambda message: None
        self._stopping = False
        self._host_threads: list[threading.Thread] = []
        self._most_host_threads = _MOST_PRIORITIES_DECODING * 2 * decoders + 1
        # More than are decoding, so that large images never keep a finished frame or a higher priority waiting.
        self._spare_host_threads = 1 + decoders // 4

    def run(self, pass_on: Callable[[object], None] | None = None) -> None:
        """Serves until told to stop, on the thread that opened the engines. `pass_on` gets messages about no job."""
        self._pass_on = pass_on or self._pass_on
        with self._lock:
            self._add_host_threads()
        threading.Thread(target=self._listen, daemon=True).start()
        while step := self._await_device_work():
            step()
        for thread in self._host_threads:
            thread.join()

    def between_jobs(self, function: Callable[[], Returned]) -> Returned:
        """Has the device's thread call it while the device is empty, ahead of the jobs that wait."""
        ended: Future[Returned] = Future()

        def errand() -> None:
            try:
                ended.set_result(function())
            except Exception as error:
                ended.set_exception(error)

        with self._lock:
            self._errands.append(errand)
            self._idle_device.wake()
        return ended.result()

    def forget(self, model: LoadedModel) -> None:
        with self._lock:
            self._work.forget(model)

    def _add_host_threads(self) -> None:
        wanted = min(self._most_host_threads, len(self._work.decoding) + self._spare_host_threads)
        with suppress(RuntimeError):  # no memory for a stack: those that there are carry on
            while len(self._host_threads) < wanted:
                thread = threading.Thread(target=self._serve_host, daemon=True)
                thread.start()
                self._host_threads.append(thread)

    def _listen(self) -> None:
        while not self._stopping:
            self._heed(self._channel.receive_batch())

    def _heed(self, messages: Iterable[object]) -> None:
        with self._lock:
            for message in messages:
                if isinstance(message, SubmitJob):
                    if not self._work.add(WorkItem(message, self._models[message.model])):
                        self._channel.send(Skipped(message.id))
                elif isinstance(message, Grant) and (item := self._work.waiting.get(message.id)):
                    self._work.grant(item)
                    if item.model.last_segment:
                        self._ask_if_starved()
                elif isinstance(message, Drop) and (item := self._work.waiting.get(message.id)):
                    self._end_unrun(item, Skipped(message.id, still_read=item.in_hand))
                elif isinstance(message, Drop):
                    self._work.give_up(message.id)
                elif isinstance(message, Revoke):
                    self._work.revoke()
                    self._ask_if_starved()
                elif isinstance(message, Stop):
                    self._stopping = True
                    self._idle_device.wake()
                    self._idle_hosts.wake_all()
                elif not isinstance(message, Grant):
                    self._pass_on(message)
            self._wake_the_device()
            self._wake_a_host()

    def _wake_the_device(self) -> None:
        if self._idle_device.can_wake and self._work.next_for_device():
            self._idle_device.wake()

    def _wake_a_host(self) -> None:
        if self._idle_hosts.can_wake and (self._work.ran or self._work.next_for_host()):
            self._idle_hosts.wake()

    def _end_unrun(self, item: WorkItem, ending: Skipped | Rejected) -> None:
        item.dropped = True
        self._work.remove(item)
        if not item.in_hand:
            self._work.release_slots(item)
        self._channel.send(ending)
        self._ask_if_starved()

    def _ask_if_starved(self) -> None:
        if items := self._work.needing_grants():
            self._channel.send(*(Starved(item.job.id) for item in items))

    def _serve_host(self) -> None:
        while (work := self._await_host_work()) is not None:
            self._watchdog.host_step_started()
            if isinstance(work, WorkItem):
                self._advance(work)
            else:
                self._finish(work)
            self._watchdog.host_step_finished()
            del work  # an idle thread must not keep a frame alive

    def _await_host_work(self) -> WorkItem | list[WorkItem] | None:
        """A job to advance, or those of a run to finish."""
        with self._lock:
            while not self._stopping:
                if self._work.ran:
                    work: WorkItem | list[WorkItem] = self._work.ran.popleft()
                elif item := self._work.next_for_host():
                    self._work.take(item)
                    if len(self._host_threads) < len(self._work.decoding) + self._spare_host_threads:
                        self._add_host_threads()
                    work = item
                else:
                    self._idle_hosts.wait()
                    continue
                self._wake_a_host()
                return work
        return None

    def _advance(self, item: WorkItem) -> None:
        """Prepares the job unless it is prepared, and loads it if there are slots for it."""
        began, ending, decodes, needs_device = self._clock(), None, not item.is_prepared, True
        try:
            if decodes:
                needs_device = item.prepare(self._memory)
                with self._lock:
                    self._work.offer_slots(item)
            item.load()
        except Exception as error:
            ending = _rejection(item, error)
        now = self._clock()
        item.prepare_s += now - began
        if ending is None and decodes:
            self._progress.report(now, PREPARED, item.job.id, item.prepare_s)
        with self._lock:
            was_dropped = item.dropped
            if ending is not None and not was_dropped:
                self._end_unrun(item, ending)
            self._work.put_back(item, from_decoder=decodes)
            if item.dropped:
                self._work.release_slots(item)
                if was_dropped:
                    self._channel.send(Released(item.job.id))
            elif not needs_device:
                self._work.remove(item)
                self._work.ran.append([item])
            elif not item.granted or not item.slots:
                self._ask_if_starved()
            self._wake_the_device()

    def _finish(self, items: list[WorkItem]) -> None:
        endings: list[Done | Rejected] = []
        for item in items:
            began, cpu_began = self._clock(), time.thread_time()
            try:
                answer = item.finish(self._memory)
            except Exception as error:
                endings.append(_rejection(item, error))
                continue
            if answer is not None:
                item.model.last_finish = item.options, (time.thread_time() - cpu_began) / item.inputs
            if item.has_later_segment:
                with self._lock:  # before the front hears of it, and sends the job that resumes it
                    self._work.park(item)
            endings.append(Done(item.job.id, answer, item.prepare_s, self._clock() - began))
        self._channel.send(*endings)
        with self._lock:
            for item in items:
                if not item.is_parked:
                    self._work.release_slots(item)

    def _await_device_work(self) -> Callable[[], None] | None:
        with self._lock:
            while True:
                current = self._running[0] if self._running else None
                item = self._work.next_for_device()
                if item is not None and item.job.deadline < self._clock():
                    self._end_unrun(item, Skipped(item.job.id))
                    self._wake_a_host()
                    continue
                # Two engines have separate queues in the driver, which would run them in any order, or at once.
                has_room = current is None or (
                    len(self._running) < current.model.engine.queue_depth
                    and (item is None or item.model.engine is current.model.engine)
                )
                if item is not None and has_room and not self._errands:
                    self._running.append(self._form_run(item, current))
                    self._ask_if_starved()
                    if self._own_to_finish is None:
                        self._wake_a_host()
                    return self._submit
                if self._own_to_finish is not None:
                    return self._finish_own
                if current is not None:
                    patience = current.started + _FREE_SHARE * current.expected_s - self._clock()
                    if self._errands or not (
                        has_room and patience > 0 and self._work.waiting and self._idle_device.wait(patience)
                    ):
                        return self._collect
                elif self._errands:
                    return self._errands.popleft()
                elif self._stopping:
                    return None
                else:
                    self._idle_device.wait()

    def _form_run(self, first: WorkItem, current: DeviceRun | None) -> DeviceRun:
        run = DeviceRun(first)
        self._work.remove(first)
        if first.inputs < first.model.max_batch and self._work.waiting:
            free_at = current.started + current.expected_s if current is not None else 0.0
            run.fill(self._work.batch_candidates(), max(self._clock(), free_at))
            for item in run.items[1:]:
                self._work.remove(item)
        return run

    def _submit(self) -> None:
        run, now = self._running[-1], self._clock()
        # Said first: should a job crash the process, the front must know not to try it elsewhere.
        if len(self._running) == 1:
            self._progress.report_together(self._start(run, now))
        else:
            self._progress.report_together([(now, QUEUED, item.job.id, 0.0) for item in run.items])
        try:
            if len(run.slots) == 1:
                run.model.engine.submit(run.slots[0])
            else:
                run.model.engine.submit_batch(run.slots)
        except DeviceFault:
            self._progress.report_together(self._start(run, self._clock()))  # the fault may be this run's
            raise

    def _start(self, run: DeviceRun, now: float) -> list[Step]:
        run.started = now
        self._watchdog.device_started(run.expected_s)
        return [(now, JOINED if index else STARTED, item.job.id, 0.0) for index, item in enumerate(run.items)]

    def _collect(self) -> None:
        run, failure = self._running[0], None
        try:
            run.model.engine.wait(run.slots[0])
        except (InputError, ModelError, MemoryError) as error:  # these leave the device fit for the next job
            failure = error
        now = self._clock()
        self._watchdog.device_finished()
        run.model.note_run(now - run.started, run.slots)
        self._running.popleft()
        steps: list[Step] = []
        if failure is None:
            steps = [(now, FINISHED, item.job.id, now - run.started) for item in run.items]
        else:
            self._channel.send(*[_rejection(item, failure) for item in run.items])
        if self._running:
            steps += self._start(self._running[0], now)
        self._progress.report_together(steps)
        if failure is None and self._can_finish_here(run):
            self._own_to_finish = run.items
            return
        with self._lock:
            if failure is None:
                self._work.ran.append(run.items)
            else:
                for item in run.items:
                    self._work.release_slots(item)
            self._wake_a_host()

    def _can_finish_here(self, run: DeviceRun) -> bool:
        """Whether, to judge by the last job like it, that is over before the device needs its thread again."""
        first = run.items[0]
        if first.has_later_segment:
            return first.job.route is None or not first.job.route.hands_over  # there is nothing to do
        options, each_s = run.model.last_finish
        for item in run.items:
            if options is not item.options:
                return False
        finish_s = each_s * len(run.slots)
        if not self._running and not self._work.waiting:
            return finish_s < first.prepare_s  # a newcomer is not ready sooner
        following = self._running[0] if self._running else run
        return following.model.engine.queue_depth > 1 and finish_s < _FREE_SHARE * following.expected_s

    def _finish_own(self) -> None:
        items, self._own_to_finish = self._own_to_finish, None
        assert items is not None
        self._watchdog.host_step_started()
        self._finish(items)
        self._watchdog.host_step_finished()
        with self._lock:
            self._wake_a_host()


def _rejection(item: WorkItem, error: Exception) -> Rejected:
    if isinstance(error, InputError):
        return Rejected(item.job.id, error)
    if is_out_of_memory(error):
        log.error("%s ran out of memory for a request. Free some, or lower limits.max_megapixels.", item.job.model)
        return Rejected(item.job.id, MemoryError())
    log.error("%s could not process a request", item.job.model, exc_info=error)
    return Rejected(item.job.id, None)
