"""Hands each camera's events to those who listen. Publishing never waits: who falls behind loses its oldest."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MOST_EVENTS, _MOST_BYTES = 256, 4 << 20  # that wait for one subscriber


class Backlog:
    """Events that wait for their receiver, oldest first, each with its camera."""

    def __init__(self, most_events: int, most_bytes: int) -> None:
        self._events: deque[tuple[str, bytes]] = deque()
        self._most_events = most_events
        self._free_bytes = most_bytes

    def __len__(self) -> int:
        return len(self._events)

    def add(self, camera: str, event: bytes) -> int:
        """Returns how many it dropped to make room. The newest stays, however large."""
        dropped = 0
        while self._events and (len(self._events) >= self._most_events or len(event) > self._free_bytes):
            self.take()
            dropped += 1
        self._events.append((camera, event))
        self._free_bytes -= len(event)
        return dropped

    def take(self) -> tuple[str, bytes]:
        camera, event = self._events.popleft()
        self._free_bytes += len(event)
        return camera, event


class Subscription:
    def __init__(self) -> None:
        self.backlog = Backlog(_MOST_EVENTS, _MOST_BYTES)
        self.lost = 0
        self.has_ended = False
        self.changed = asyncio.Event()  # its reader clears it
        self.on_end: Callable[[], None] | None = None

    def end(self) -> None:
        self.has_ended = True
        self.changed.set()
        if self.on_end is not None:
            self.on_end()


class EventHub:
    def __init__(self) -> None:
        self._subscriptions: dict[str, list[Subscription]] = {}
        self._lost: Counter[str] = Counter()

    def publish(self, camera: str, event: bytes) -> None:
        """`event` is JSON on one line."""
        for subscription in self._subscriptions.get(camera, ()):
            if dropped := subscription.backlog.add(camera, event):
                subscription.lost += dropped
                self._lost[camera] += dropped
            subscription.changed.set()

    @contextmanager
    def subscribe(self, camera: str) -> Iterator[Subscription]:
        subscription, others = Subscription(), self._subscriptions.setdefault(camera, [])
        others.append(subscription)
        try:
            yield subscription
        finally:
            others.remove(subscription)

    def end(self, camera: str) -> None:
        """The camera has been removed."""
        del self._lost[camera]
        for subscription in self._subscriptions.pop(camera, ()):
            subscription.end()

    def subscribers(self, camera: str) -> int:
        return len(self._subscriptions.get(camera, ()))

    def lost(self, camera: str) -> int:
        """Events that a subscriber was too slow for, counted once for each subscriber."""
        return self._lost[camera]
