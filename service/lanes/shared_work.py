"""What a lane's threads share, and how they wake each other.

They share a GIL too, and each hand-over of it costs a wake-up. So no thread is woken in vain.
"""

import threading

from service.lanes.idle_threads import IdleThreads
from service.lanes.messages import Rejected, Skipped, Starved
from service.lanes.work_item import WorkItem
from service.lanes.work_queue import WorkQueue
from service.processes.channel import Channel


class SharedWork:
    """The caller holds the lock."""

    def __init__(self, channel: Channel, decoders: int) -> None:
        self.channel = channel
        self.lock = threading.Lock()
        self.idle_hosts = IdleThreads(self.lock)
        self.idle_device = IdleThreads(self.lock)
        self.work = WorkQueue(decoders)
        self.stopping = False

    def wake_the_device(self) -> None:
        if self.idle_device.can_wake and self.work.next_for_device():
            self.idle_device.wake()

    def wake_a_host(self) -> None:
        if self.idle_hosts.can_wake and (self.work.ran or self.work.next_for_host()):
            self.idle_hosts.wake()

    def end_unrun(self, item: WorkItem, ending: Skipped | Rejected) -> None:
        item.dropped = True
        self.work.remove(item)
        if not item.in_hand:
            self.work.release_slots(item)
        self.channel.send(ending)
        self.ask_if_starved()

    def ask_if_starved(self) -> None:
        if items := self.work.needing_grants():
            self.channel.send(*(Starved(item.job.id) for item in items))

    def stop(self) -> None:
        self.stopping = True
        self.idle_device.wake()
        self.idle_hosts.wake_all()
