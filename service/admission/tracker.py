"""A live estimate of one duration on the host."""

import math
from typing import Final

EXPIRY_S: Final = 10.0  # without a sample for this long, what was learned gives way to the belief
SAMPLE_INTERVAL_S: Final = 0.02  # a busy lane with ample time learns from one job of each kind in so long
VARIANCE_GAIN: Final = 1 / 64
FIRST_SPREAD: Final = 0.012
SHIFT_RUN: Final = 3  # outliers in a row that mean a new level

_MEAN_GAIN: Final = 1 / 10
_LEAST_OUTLIER_S: Final = 5e-4


class Tracker:
    """Mean and deviation of a series. A lone spike moves neither far; a lasting change is adopted in three samples."""

    __slots__ = ("_count", "_last", "_outlier_at", "_outliers", "deviation", "mean", "prior", "sampled_at")

    def __init__(self, prior: float) -> None:
        self.prior = self.mean = prior
        self.sampled_at = self._outlier_at = -math.inf
        self._outliers: list[float] = []
        self._count = 0
        self._last = prior
        self.deviation = FIRST_SPREAD * prior

    @property
    def measured(self) -> bool:
        return self._count > 0

    def add(self, sample: float, at: float) -> None:
        self.sampled_at = at
        if self._count == 0 and sample < self.mean:
            self.mean = sample  # noise only ever adds time, so one quick sample proves the estimate too high
        tolerance = max(4 * self.deviation, self.mean * max(0.08, 0.5 / (self._count + 1)), _LEAST_OUTLIER_S)
        error = sample - self.mean
        if abs(error) <= tolerance:
            self._outliers.clear()
        elif error > 0 and self._outliers and at - self._outlier_at < sample / 2:
            return  # one stall delays everything in flight, and is still one event
        elif self._shifted(sample, at):
            return
        error = max(-tolerance, min(tolerance, error))
        if self._count:
            # From successive differences, so that a change of level is not mistaken for spread.
            step = (self.mean + error - self._last) ** 2 / 2
            gain = max(VARIANCE_GAIN, 1 / (self._count + 3))
            self.deviation = math.sqrt(self.deviation**2 * (1 - gain) + step * gain)
        self._last = self.mean + error
        self._count += 1
        self.mean += error * max(_MEAN_GAIN, 1 / (self._count + 1))

    def doubt(self) -> None:
        """Lets the next samples count as the first."""
        self._count = 0
        self._outliers.clear()
        self.deviation = FIRST_SPREAD * self.mean

    def expire(self, now: float) -> None:
        """A low estimate may stay: it admits work, and so gets corrected. A high one would not."""
        if now - self.sampled_at > EXPIRY_S:
            self.mean = min(self.mean, self.prior)
            self.doubt()

    def _shifted(self, sample: float, at: float) -> bool:
        self._outlier_at = at
        if self._outliers and (self._outliers[-1] > self.mean) != (sample > self.mean):
            self._outliers.clear()
        self._outliers.append(sample)
        if len(self._outliers) < SHIFT_RUN:
            return False
        self.mean = self._last = min(self._outliers, key=lambda outlier: abs(outlier - self.mean))
        self._outliers.clear()
        return True
