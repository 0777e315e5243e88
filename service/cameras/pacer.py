"""When a camera offers a frame to admission. No I/O and no clock.

Admission takes what fits, in the order of arrival. Cameras keep their phases, so under overload it would refuse the
same ones every time. Here a camera that has had more results leaves room for one that keeps being refused.
"""

import math
from collections.abc import Collection, Iterator

from service.admission.rates import Decaying

MOST_IN_FLIGHT = 3

_MEMORY_S = 10.0  # over which results and refusals are counted
_LEAD = 1.0  # results by which a camera may be ahead
_BEARABLE_SHARE = 0.03  # of its frames, and one more. A stall can cost that much where there is room for all
_SILENT_PERIODS = 3.0  # a camera that has sent nothing for so long is not waited for
_HOPELESS_S = 5.0


class PacerGroup:
    """A server's cameras."""

    def __init__(self) -> None:
        self.members: list[Pacer] = []
        self.refused_at: dict[Pacer, float] = {}  # those that lately kept finding no room beside their rivals


class Pacer:
    """One camera's. Its rivals are those of its priority that share a lane with it."""

    def __init__(self, group: PacerGroup) -> None:
        group.members.append(self)
        self._group = group
        self._priority = 0
        self._lanes: frozenset[str] = frozenset()
        self._period_s = 0.0
        self._frame_at = self._hopeless_until = -math.inf
        self._in_flight = 0
        self._is_crowded = False  # its last frame waited and ran for longer than a period
        self._latency_s = 0.0
        self._results, self._refusals = Decaying(_MEMORY_S), Decaying(_MEMORY_S)

    def configure(self, priority: int, lanes: Collection[str]) -> None:
        self._priority, self._lanes = priority, frozenset(lanes)

    def leave(self) -> None:
        self._group.members.remove(self)
        self._group.refused_at.pop(self, None)

    def note_frame(self, arrived: float, period_s: float) -> None:
        if self._is_silent(arrived):  # it is owed nothing for the time that it was away
            most = max((rival._results.total(arrived) for rival in self._rivals()), default=0.0)
            self._results = Decaying(_MEMORY_S)
            self._results.add(min(most, _MEMORY_S / period_s), arrived)
        self._frame_at, self._period_s = arrived, period_s

    @property
    def has_room(self) -> bool:
        """Frames overlap while that keeps the stages busy. Once they would queue, the newest waits outside instead."""
        return self._in_flight < (min(len(self._lanes), MOST_IN_FLIGHT) if self._is_crowded else MOST_IN_FLIGHT)

    def must_yield(self, now: float) -> bool:
        """Its frame would still be in flight when that of a refused rival with fewer results comes."""
        for other, refused_at in list(self._group.refused_at.items()):
            if now - refused_at > _MEMORY_S or other._is_silent(now):
                del self._group.refused_at[other]
            elif (
                self._competes_with(other)
                and other._frame_at + other._period_s < now + self._latency_s
                and other._results.total(now) + other._in_flight + _LEAD < self._results.total(now) + self._in_flight
            ):
                return True
        return False

    def offered(self) -> None:
        """Follow it with one of `answered`, `refused` and `failed`."""
        self._in_flight += 1

    def answered(self, now: float, latency_s: float, queue_s: float, run_s: float) -> None:
        self._in_flight -= 1
        self._results.add(1, now)
        self._is_crowded = queue_s + run_s / len(self._lanes) > self._period_s
        self._latency_s, self._hopeless_until = latency_s, -math.inf

    def refused(self, now: float) -> None:
        """Or dropped, for want of time."""
        self._in_flight -= 1
        if self._in_flight:  # its own frames are in the way
            self._is_crowded = True
        elif not any(rival._in_flight for rival in self._rivals()):  # so to leave room for it would not help
            self._hopeless_until = now + _HOPELESS_S
            self._group.refused_at.pop(self, None)
        elif now > self._hopeless_until:
            self._refusals.add(1, now)
            if self._refusals.total(now) > 1 + _BEARABLE_SHARE * _MEMORY_S / self._period_s:
                self._group.refused_at[self] = now

    def failed(self) -> None:
        self._in_flight -= 1
        self._group.refused_at.pop(self, None)

    def _is_silent(self, now: float) -> bool:
        return now - self._frame_at > _SILENT_PERIODS * self._period_s

    def _competes_with(self, other: "Pacer") -> bool:
        return other is not self and other._priority == self._priority and not other._lanes.isdisjoint(self._lanes)

    def _rivals(self) -> Iterator["Pacer"]:
        return filter(self._competes_with, self._group.members)
