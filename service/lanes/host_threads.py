"""A lane's threads on the CPU: they prepare jobs for the device, and finish those that have run."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from engines.core.errors import InputError
from engines.images.decoding import is_out_of_memory
from service.lanes.handles import SharedPayloads
from service.lanes.messages import Done, Rejected, Released
from service.lanes.progress import PREPARED, ProgressWriter
from service.lanes.shared_work import SharedWork
from service.lanes.watchdog import Watchdog
from service.lanes.work_item import WorkItem

log = logging.getLogger("abreast")

_MOST_PRIORITIES_DECODING: Final = 4  # with all of their decoders at once, and as many threads for later stages


class HostThreads:
    def __init__(
        self,
        shared: SharedWork,
        progress: ProgressWriter,
        memory: SharedPayloads,
        watchdog: Watchdog,
        decoders: int,
        clock: Callable[[], float],
    ) -> None:
        self._shared, self._lock, self._work, self._channel = shared, shared.lock, shared.work, shared.channel
        self._progress, self._memory, self._watchdog, self._clock = progress, memory, watchdog, clock
        self._threads: list[threading.Thread] = []
        self._most = _MOST_PRIORITIES_DECODING * 2 * decoders + 1
        # More than are decoding, so that large images never keep a finished frame or a higher priority waiting.
        self._spare = 1 + decoders // 4

    def start(self) -> None:
        with self._lock:
            self._add_threads()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _add_threads(self) -> None:
        wanted = min(self._most, len(self._work.decoding) + self._spare)
        with suppress(RuntimeError):  # no memory for a stack: those that there are carry on
            while len(self._threads) < wanted:
                thread = threading.Thread(target=self._serve, daemon=True)
                thread.start()
                self._threads.append(thread)

    def _serve(self) -> None:
        while (work := self._await_work()) is not None:
            self._watchdog.host_step_started()
            if isinstance(work, WorkItem):
                self._advance(work)
            else:
                self.finish(work)
            self._watchdog.host_step_finished()
            del work  # an idle thread must not keep a frame alive

    def _await_work(self) -> WorkItem | list[WorkItem] | None:
        """A job to advance, or those of a run to finish."""
        with self._lock:
            while not self._shared.stopping:
                if self._work.ran:
                    work: WorkItem | list[WorkItem] = self._work.ran.popleft()
                elif item := self._work.next_for_host():
                    self._work.take(item)
                    if len(self._threads) < len(self._work.decoding) + self._spare:
                        self._add_threads()
                    work = item
                else:
                    self._shared.idle_hosts.wait()
                    continue
                self._shared.wake_a_host()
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
            ending = rejection(item, error)
        now = self._clock()
        item.prepare_s += now - began
        if ending is None and decodes:
            self._progress.report(now, PREPARED, item.job.id, item.prepare_s)
        with self._lock:
            was_dropped = item.dropped
            if ending is not None and not was_dropped:
                self._shared.end_unrun(item, ending)
            self._work.put_back(item, from_decoder=decodes)
            if item.dropped:
                self._work.release_slots(item)
                if was_dropped:
                    self._channel.send(Released(item.job.id))
            elif not needs_device:
                self._work.remove(item)
                self._work.ran.append([item])
            elif not item.granted or not item.slots:
                self._shared.ask_if_starved()
            self._shared.wake_the_device()

    def finish(self, items: list[WorkItem]) -> None:
        endings: list[Done | Rejected] = []
        for item in items:
            began, cpu_began = self._clock(), time.thread_time()
            try:
                answer = item.finish(self._memory)
            except Exception as error:
                endings.append(rejection(item, error))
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


def rejection(item: WorkItem, error: Exception) -> Rejected:
    if isinstance(error, InputError):
        return Rejected(item.job.id, error)
    if is_out_of_memory(error):
        log.error("%s ran out of memory for a request. Free some, or lower limits.max_megapixels.", item.job.model)
        return Rejected(item.job.id, MemoryError())
    log.error("%s could not process a request", item.job.model, exc_info=error)
    return Rejected(item.job.id, None)
