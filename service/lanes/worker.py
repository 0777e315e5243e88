"""A lane at work: it takes the front's messages, and passes their jobs to the host's threads and the device's."""

import threading
import time
from collections.abc import Callable, Iterable

from service.lanes.device_thread import DeviceThread
from service.lanes.handles import SharedPayloads
from service.lanes.host_threads import HostThreads
from service.lanes.messages import Drop, Grant, Revoke, Skipped, Stop, SubmitJob
from service.lanes.models import LoadedModel
from service.lanes.progress import ProgressWriter
from service.lanes.shared_work import SharedWork
from service.lanes.watchdog import Watchdog
from service.lanes.work_item import WorkItem
from service.processes.channel import Channel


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
        self._models, self._channel = models, channel
        self._shared = shared = SharedWork(channel, decoders)
        self._lock, self._work = shared.lock, shared.work
        self._hosts = HostThreads(shared, progress, memory, watchdog, decoders, clock)
        self.device = DeviceThread(shared, self._hosts, progress, watchdog, clock)
        self._pass_on: Callable[[object], None] = lambda message: None

    def run(self, pass_on: Callable[[object], None] | None = None) -> None:
        """Serves until told to stop, on the thread that opened the engines. `pass_on` gets messages about no job."""
        self._pass_on = pass_on or self._pass_on
        self._hosts.start()
        threading.Thread(target=self._listen, daemon=True).start()
        self.device.run()
        self._hosts.join()

    def forget(self, model: LoadedModel) -> None:
        with self._lock:
            self._work.forget(model)

    def _listen(self) -> None:
        while not self._shared.stopping:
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
                        self._shared.ask_if_starved()
                elif isinstance(message, Drop) and (item := self._work.waiting.get(message.id)):
                    self._shared.end_unrun(item, Skipped(message.id, still_read=item.in_hand))
                elif isinstance(message, Drop):
                    self._work.give_up(message.id)
                elif isinstance(message, Revoke):
                    self._work.revoke()
                    self._shared.ask_if_starved()
                elif isinstance(message, Stop):
                    self._shared.stop()
                elif not isinstance(message, Grant):
                    self._pass_on(message)
            self._shared.wake_the_device()
            self._shared.wake_a_host()
