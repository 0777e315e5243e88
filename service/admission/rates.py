"""Small meters of things that happen over time."""

import math
from collections import deque

from service.admission.costs import ReplicaCost

_PATTERN_GAPS = 3  # fewer show no pattern
_STREAM_LIFE_S = 2.0


class Decaying:
    """A sum that forgets with the given time constant."""

    __slots__ = ("_at", "_constant_s", "_sum")

    def __init__(self, constant_s: float) -> None:
        self._constant_s = constant_s
        self._sum = 0.0
        self._at = -math.inf

    def add(self, amount: float, at: float) -> None:
        if at > self._at:
            self._sum *= math.exp((self._at - at) / self._constant_s)
            self._at = at
        self._sum += amount

    def rate(self, now: float) -> float:
        return self._sum * math.exp(min(0.0, self._at - now) / self._constant_s) / self._constant_s


class Bucket:
    """A token bucket that starts full."""

    def __init__(self, size: float) -> None:
        self.size = self.tokens = size
        self._at = math.inf

    def fill(self, rate: float, now: float) -> float:
        self.tokens = min(self.size, self.tokens + rate * max(0.0, now - self._at))
        self._at = now
        return self.tokens


class RequestStream:
    """The recent requests, admitted or not, for one model at one priority. They tell what to expect next."""

    def __init__(self, model: str, priority: int, costs: list[ReplicaCost], allowed_s: float) -> None:
        self.model = model
        self.priority = priority
        self.costs = costs
        self.allowed_s = allowed_s  # from arrival to deadline
        self.megapixels: float | None = None
        self.last_at = -math.inf
        self.refused_at = -math.inf
        self.refused_share = 0.0
        self.used = Decaying(2.0)  # seconds of device time admitted
        self._gaps: deque[float] = deque(maxlen=24)
        self._pattern: tuple[float, float, float] | None = None

    @property
    def established(self) -> bool:
        return len(self._gaps) >= _PATTERN_GAPS

    def arrive(self, at: float, allowed_s: float, megapixels: float | None) -> None:
        if at - self.last_at > _STREAM_LIFE_S:
            self._gaps.clear()
            self.refused_share = 0.0
        else:
            self._gaps.append(max(0.0, at - self.last_at))
        self.last_at, self.allowed_s, self.megapixels, self._pattern = at, allowed_s, megapixels, None

    def count(self, *, refused: bool) -> None:
        self.refused_share += (refused - self.refused_share) / 16
        if refused:
            self.refused_at = self.last_at

    def recent(self, now: float) -> bool:
        return now - self.last_at < _STREAM_LIFE_S

    def rate(self, now: float) -> float:
        return (len(self._gaps) + 1) / (sum(self._gaps) + max(now - self.last_at, self.costs[0].typical_s))

    def expected(self, now: float) -> tuple[float, bool] | None:
        """The earliest that the next request may come, and whether they come regularly. None if none is expected."""
        if not self._gaps:
            return None
        if self._pattern is None:
            self._pattern = min(self._gaps), sum(self._gaps) / len(self._gaps), max(self._gaps)
        shortest, mean, longest = self._pattern
        regular, silent_s = self.established and shortest > mean / 2, now - self.last_at
        # A regular stream may skip one request before it is taken to have stopped.
        if silent_s > min(_STREAM_LIFE_S, max(2.2 * longest, 0.0 if regular else 5 * mean)):
            return None
        return self.last_at + shortest, regular and silent_s < 1.25 * longest
