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
from service.lanes.handles import payload_of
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
from service.lanes.progress import FINISHED, PREPARED, QUEUED, STARTED, ProgressWriter
from service.lanes.watchdog import Watchdog
from service.lanes.work_queue import WorkItem, WorkQueue
from service.processes.channel import Channel
from service.processes.shared_reader import SharedReader

log = logging.getLogger("abreast")

Returned = TypeVar("Returned")

# For this share of a run, the device's thread is free for other work before it must block in the driver.
_FREE_SHARE: Final = 0.7
_MOST_PRIORITIES_DECODING: Final = 4  # with all of their decoders at once


class Worker:
    def __init__(
        self,
        models: dict[str, LoadedModel],
        channel: Channel,
        progress: ProgressWriter,
        memory: SharedReader,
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
        self._running: deque[WorkItem] = deque()
        self._own_to_finish: WorkItem | None = None  # the device's thread's
        self._errands: deque[Callable[[], None]] = deque()  # for the device's thread, once the device is empty
        self._pass_on: Callable[[object], None] = lambda message: None
        self._stopping = False
        self._host_threads: list[threading.Thread] = []
        self._most_host_threads = _MOST_PRIORITIES_DECODING * decoders + 1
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
                    self._work.add(message, self._models[message.model])
                elif isinstance(message, Grant) and (item := self._work.waiting.get(message.id)):
                    self._work.grant(item)
                elif isinstance(message, Drop) and (item := self._work.waiting.get(message.id)):
                    self._end_unrun(item, Skipped(message.id, still_read=item.in_hand))
                elif isinstance(message, Revoke):
                    self._work.revoke()
                    self._ask_if_starved()
                elif isinstance(message, Stop):
                    self._stopping = True
                    self._idle_device.wake()
                    self._idle_hosts.wake_all()
                elif not isinstance(message, Grant | Drop):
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
            self._work.release_slot(item)
        self._channel.send(ending)
        self._ask_if_starved()

    def _ask_if_starved(self) -> None:
        if items := self._work.needing_grants():
            self._channel.send(*(Starved(item.job.id) for item in items))

    def _serve_host(self) -> None:
        while step := self._await_host_work():
            action, item = step
            self._watchdog.host_step_started()
            action(item)
            self._watchdog.host_step_finished()
            del step, item  # an idle thread must not keep a frame alive

    def _await_host_work(self) -> tuple[Callable[[WorkItem], None], WorkItem] | None:
        with self._lock:
            while not self._stopping:
                if self._work.ran:
                    step = self._finish, self._work.ran.popleft()
                elif item := self._work.next_for_host():
                    self._work.take(item)
                    if len(self._host_threads) < len(self._work.decoding) + self._spare_host_threads:
                        self._add_host_threads()
                    step = self._advance, item
                else:
                    self._idle_hosts.wait()
                    continue
                self._wake_a_host()
                return step
        return None

    def _advance(self, item: WorkItem) -> None:
        """Prepares the job unless it is prepared, and loads it if there is a slot for it."""
        began, ending, processor, decodes = self._clock(), None, item.model.processor, item.slot is None
        try:
            if decodes:
                item.prepared = processor.prepare(payload_of(item.job.payload, self._memory))
                with self._lock:
                    self._work.offer_slot(item)
            if item.slot is not None:
                processor.load(item.prepared, item.slot, item.options)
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
                self._work.release_slot(item)
                if was_dropped:
                    self._channel.send(Released(item.job.id))
            elif not item.granted:
                self._ask_if_starved()
            self._wake_the_device()

    def _finish(self, item: WorkItem) -> None:
        assert item.slot is not None
        model, began, cpu_began = item.model, self._clock(), time.thread_time()
        try:
            answer = (model.reply if item.job.as_json else model.processor.finish)(
                item.prepared, item.slot, item.options
            )
        except Exception as error:
            self._channel.send(_rejection(item, error))
        else:
            model.last_finish = item.options, time.thread_time() - cpu_began
            self._channel.send(Done(item.job.id, answer, item.prepare_s, self._clock() - began))
        with self._lock:
            self._work.release_slot(item)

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
                    self._work.remove(item)
                    self._running.append(item)
                    self._ask_if_starved()
                    if self._own_to_finish is None:
                        self._wake_a_host()
                    return self._submit
                if self._own_to_finish is not None:
                    return self._finish_own
                if current is not None:
                    patience = current.started + _FREE_SHARE * current.model.run_s - self._clock()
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

    def _submit(self) -> None:
        item = self._running[-1]
        assert item.slot is not None
        # Said first: should the job crash the process, the front must know not to try it elsewhere.
        if len(self._running) == 1:
            self._start(item, self._clock())
            self._progress.report(item.started, STARTED, item.job.id)
        else:
            self._progress.report(self._clock(), QUEUED, item.job.id)
        try:
            item.model.engine.submit(item.slot)
        except DeviceFault:
            self._progress.report(self._clock(), STARTED, item.job.id)  # the fault may be this job's
            raise

    def _start(self, item: WorkItem, now: float) -> None:
        item.started = now
        self._watchdog.device_started(item.model.run_s)

    def _collect(self) -> None:
        item, ending = self._running[0], None
        assert item.slot is not None
        try:
            item.model.engine.wait(item.slot)
        except (InputError, ModelError, MemoryError) as error:  # these leave the device fit for the next job
            ending = _rejection(item, error)
        now = self._clock()
        self._watchdog.device_finished()
        item.model.note_run(now - item.started)
        self._running.popleft()
        steps = [(now, FINISHED, item.job.id, now - item.started)] if ending is None else []
        if ending is not None:
            self._channel.send(ending)
        if self._running:
            self._start(self._running[0], now)
            steps.append((now, STARTED, self._running[0].job.id, 0.0))
        self._progress.report_together(steps)
        if ending is None and self._can_finish_here(item):
            self._own_to_finish = item
            return
        with self._lock:
            if ending is None:
                self._work.ran.append(item)
            else:
                self._work.release_slot(item)
            self._wake_a_host()

    def _can_finish_here(self, item: WorkItem) -> bool:
        """Whether, to judge by the last job like it, that is over before the device needs its thread again."""
        options, finish_s = item.model.last_finish
        if options is not item.options:
            return False
        if not self._running and not self._work.waiting:
            return finish_s < item.prepare_s  # a newcomer is not ready sooner
        model = (self._running[0] if self._running else item).model
        return model.engine.queue_depth > 1 and finish_s < _FREE_SHARE * model.run_s

    def _finish_own(self) -> None:
        item, self._own_to_finish = self._own_to_finish, None
        assert item is not None
        self._watchdog.host_step_started()
        self._finish(item)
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
