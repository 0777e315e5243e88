"""Live corrections to a replica's solo time and to its slowdowns, by one Kalman filter over their logarithms.

A slow run alone cannot tell a slow clock from a harmful co-runner. The covariance keeps that doubt, and the first run
with another overlap settles both.
"""

import math
from collections.abc import Mapping
from typing import Final

from service.admission.tracker import EXPIRY_S, FIRST_SPREAD, SHIFT_RUN, VARIANCE_GAIN

SOLO: Final = 0  # the key of the solo time; a mix's key is its mask
BATCHED: Final = -1  # of the time of all batches, which is learned apart. Lower keys are for their sizes

_SOLO_DOUBT: Final = 0.1
_SIZE_DOUBT: Final = 0.05
_LEAST_OUTLIER: Final = 0.04
_DRIFT_PER_RUN: Final = 1 / 400  # of the noise's variance
_DRIFT_PER_S: Final = 2e-5


class _Scatter:
    """Of single runs, or of batches."""

    def __init__(self) -> None:
        self.noise = FIRST_SPREAD**2  # the variance of a run's logarithm
        self.runs = 0
        self.outliers: list[float] = []


class Corrections:
    def __init__(self) -> None:
        self._single, self._batched = _Scatter(), _Scatter()
        self._logs = {SOLO: 0.0}
        self._covariance = {SOLO: {SOLO: _SOLO_DOUBT**2}}
        self._sampled_at = {SOLO: -math.inf}

    @property
    def spread(self) -> float:
        """The relative deviation of the times of single runs."""
        return math.sqrt(self._single.noise)

    @property
    def batched_spread(self) -> float:
        return math.sqrt(self._batched.noise) if self._batched.runs else self.spread

    @property
    def solo_doubt(self) -> float:
        """The relative deviation of the solo time's estimate."""
        return math.sqrt(max(0.0, self._covariance[SOLO][SOLO]))

    @property
    def batched_doubt(self) -> float:
        """The same, of the batches' time."""
        row = self._covariance.get(BATCHED)
        return _SOLO_DOUBT if row is None else math.sqrt(max(0.0, row[BATCHED]))

    def batch_factor(self, inputs: int) -> float:
        """Until a batch has run, it is that of single runs."""
        if BATCHED not in self._logs:
            return self.factor(SOLO)
        return math.exp(self._logs[BATCHED] + self._logs.get(_size_key(inputs), 0.0) + self._batched.noise / 2)

    def factor(self, key: int) -> float:
        """For the solo time it is that of the mean, which a long tail puts above the median."""
        return math.exp(
            self._logs.get(key, 0.0) + (self._single.noise / 2 if key == SOLO and self._single.runs else 0.0)
        )

    def sampled_at(self, key: int) -> float:
        return self._sampled_at.get(key, -math.inf)

    def include(self, key: int, doubt: float) -> None:
        if key not in self._logs:
            self._logs[key], self._sampled_at[key] = 0.0, -math.inf
            for row in self._covariance.values():
                row[key] = 0.0
            self._covariance[key] = {**dict.fromkeys(self._logs, 0.0), key: doubt**2}

    def rescale(self, key: int, factor: float) -> None:
        if key in self._logs:
            self._logs[key] += math.log(factor)

    def rescale_runs(self, factor: float, sampled_since: float) -> None:
        """Single runs and batches, each if it has been timed since then."""
        for key in (SOLO, BATCHED):
            if self.sampled_at(key) > sampled_since:
                self.rescale(key, factor)

    def add(self, ratio: float, shares: Mapping[int, float], at: float, inputs: int = 1) -> None:
        """Takes a run's time over its prediction, and the share of its work that was done in each included mix.

        A batch of several `inputs` shares only the slowdowns with single runs.
        """
        base, scatter = SOLO, self._single
        if inputs > 1:
            if BATCHED not in self._logs:
                self.include(BATCHED, _SOLO_DOUBT)
                self._logs[BATCHED], self._batched = self._logs[SOLO], _Scatter()
            self.include(_size_key(inputs), _SIZE_DOUBT)
            base, scatter, shares = BATCHED, self._batched, {_size_key(inputs): 1.0, **shares}
        error, weights = math.log(ratio), {base: 1.0, **shares}
        for key in weights:
            idle_s = min(max(0.0, at - self.sampled_at(key)), EXPIRY_S)
            self._covariance[key][key] += _DRIFT_PER_RUN * scatter.noise + _DRIFT_PER_S * idle_s
        self._sampled_at[base] = at
        links, variance = self._links(weights, scatter.noise)
        limit = max(4 * math.sqrt(variance), _LEAST_OUTLIER)
        if scatter.runs:
            sample = min(error * error, limit * limit) * scatter.noise / variance
            scatter.noise += (max(sample, 1e-8) - scatter.noise) * max(VARIANCE_GAIN, 1 / (scatter.runs + 4))
        scatter.runs += 1
        if abs(error) > limit:
            scatter.outliers = [outlier for outlier in scatter.outliers if outlier * error > 0] + [error]
            # Noise only ever adds time, so a quick first run is believed at once.
            if len(scatter.outliers) < SHIFT_RUN and not (scatter.runs == 1 and error < 0):
                return
            error = min(scatter.outliers, key=abs)
            for key in weights:
                self._covariance[key][key] += error * error
            links, variance = self._links(weights, scatter.noise)
        scatter.outliers.clear()
        for key in shares:  # only now: a rare mix's outliers never come in a row, and must not keep its error alive
            self._sampled_at[key] = at
        for key, row in self._covariance.items():
            gain = links[key] / variance
            self._logs[key] += gain * error
            for other, link in links.items():
                row[other] -= gain * link

    def doubt(self) -> None:
        """Lets the next runs count as the first."""
        self._single = _Scatter()
        self._covariance[SOLO][SOLO] = max(self._covariance[SOLO][SOLO], _SOLO_DOUBT**2)

    def expire(self, now: float) -> None:
        """A low solo time may stay: it admits work, and so gets corrected. Everything else returns to the belief."""
        for key in [key for key in self._logs if key != SOLO and now - self.sampled_at(key) > EXPIRY_S]:
            del self._logs[key], self._covariance[key], self._sampled_at[key]
            for row in self._covariance.values():
                del row[key]
        if now - self.sampled_at(SOLO) > EXPIRY_S:
            self._logs[SOLO], self._covariance[SOLO][SOLO] = min(self._logs[SOLO], 0.0), _SOLO_DOUBT**2
            self.doubt()

    def _links(self, weights: Mapping[int, float], noise: float) -> tuple[dict[int, float], float]:
        """How each correction varies with such a run's time, and the variance of that time."""
        links = {key: sum([row[k] * weight for k, weight in weights.items()]) for key, row in self._covariance.items()}
        return links, noise + max(0.0, sum([links[key] * weight for key, weight in weights.items()]))


def _size_key(inputs: int) -> int:
    """Sizes share a correction by the octave: 2, 3 to 4, 5 to 8."""
    return BATCHED - (inputs - 1).bit_length()
