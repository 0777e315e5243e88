"""Threads that wait for work under one lock."""

import threading


class IdleThreads:
    """A condition that wakes the thread that came last, whose caches are still warm, and only one at a time."""

    def __init__(self, lock: threading.Lock) -> None:
        self.can_wake = False  # one waits, and none is on its way to look for work already
        self._lock = lock
        self._gates: list[threading.Lock] = []

    def wait(self, seconds: float = -1) -> bool:
        """Whether it was woken in time."""
        gate = threading.Lock()
        gate.acquire()
        self.can_wake |= not self._gates
        self._gates.append(gate)
        self._lock.release()
        gate.acquire(timeout=seconds)
        self._lock.acquire()
        if timed_out := gate in self._gates:
            self._gates.remove(gate)
        self.can_wake = bool(self._gates)
        return not timed_out

    def wake(self) -> None:
        if self.can_wake:
            self.can_wake = False
            self._gates.pop().release()

    def wake_all(self) -> None:
        self.can_wake = False
        while self._gates:
            self._gates.pop().release()
