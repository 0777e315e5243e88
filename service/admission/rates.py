"""Small meters of things that happen over time."""

import math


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

    def total(self, now: float) -> float:
        return self._sum * math.exp(min(0.0, self._at - now) / self._constant_s)

    def rate(self, now: float) -> float:
        return self.total(now) / self._constant_s


class RunningMean:
    """Of about the last 64 samples."""

    def __init__(self) -> None:
        self.mean = 0.0
        self._count = 0

    def including(self, sample: float) -> float:
        return self.mean + (sample - self.mean) / min(self._count + 1, 64)

    def add(self, sample: float) -> None:
        self.mean = self.including(sample)
        self._count += 1


class Bucket:
    """A token bucket that starts full."""

    def __init__(self, size: float) -> None:
        self.size = self.tokens = size
        self._at = math.inf

    def fill(self, rate: float, now: float) -> float:
        self.tokens = min(self.size, self.tokens + rate * max(0.0, now - self._at))
        self._at = now
        return self.tokens
