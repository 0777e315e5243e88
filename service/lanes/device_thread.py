"""The thread that owns a lane's device. It also finishes a job that is quick to finish, which saves a wake-up."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Final, TypeVar

from engines.core.errors import DeviceFault, InputError, ModelError
from service.lanes.host_threads import HostThreads, rejection
from service.lanes.messages import Skipped
from service.lanes.progress import FINISHED, JOINED, QUEUED, STARTED, ProgressWriter, Step
from service.lanes.runs import DeviceRun
from service.lanes.shared_work import SharedWork
from service.lanes.watchdog import Watchdog
from service.lanes.work_item import WorkItem

Returned = TypeVar("Returned")

# For this share of a run, the device's thread is free for other work before it must block in the driver.
_FREE_SHARE: Final = 0.7


class DeviceThread:
    def __init__(
        self,
        shared: SharedWork,
        hosts: HostThreads,
        progress: ProgressWriter,
        watchdog: Watchdog,
        clock: Callable[[], float],
    ) -> None:
        self._shared, self._lock, self._work, self._channel = shared, shared.lock, shared.work, shared.channel
        self._hosts, self._progress, self._watchdog, self._clock = hosts, progress, watchdog, clock
        self._running: deque[DeviceRun] = deque()
        self._own_to_finish: list[WorkItem] | None = None
        self._errands: deque[Callable[[], None]] = deque()  # for when the device is empty

    def run(self) -> None:
        while step := self._await_work():
            step()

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
            self._shared.idle_device.wake()
        return ended.result()

    def _await_work(self) -> Callable[[], None] | None:
        with self._lock:
            while True:
                current = self._running[0] if self._running else None
                item = self._work.next_for_device()
                if item is not None and item.job.deadline < self._clock():
                    self._shared.end_unrun(item, Skipped(item.job.id))
                    self._shared.wake_a_host()
                    continue
                # The driver would run two of its queues in any order, or at once.
                has_room = current is None or (
                    len(self._running) < current.model.engine.queue_depth
                    and (item is None or item.model.engine.driver_queue is current.model.engine.driver_queue)
                )
                if item is not None and has_room and not self._errands:
                    self._running.append(self._form_run(item, current))
                    self._shared.ask_if_starved()
                    if self._own_to_finish is None:
                        self._shared.wake_a_host()
                    return self._submit
                if self._own_to_finish is not None:
                    return self._finish_own
                if current is not None:
                    patience = current.started + _FREE_SHARE * current.expected_s - self._clock()
                    if self._errands or not (
                        has_room and patience > 0 and self._work.waiting and self._shared.idle_device.wait(patience)
                    ):
                        return self._collect
                elif self._errands:
                    return self._errands.popleft()
                elif self._shared.stopping:
                    return None
                else:
                    self._shared.idle_device.wait()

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
            self._channel.send(*[rejection(item, failure) for item in run.items])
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
            self._shared.wake_a_host()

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
        self._hosts.finish(items)
        self._watchdog.host_step_finished()
        with self._lock:
            self._shared.wake_a_host()
