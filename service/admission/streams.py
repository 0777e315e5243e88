"""What the recent requests for a model tell about the next ones."""

import math
from collections import deque

from service.admission.costs import ImageKind, ReplicaCost
from service.admission.rates import Decaying

_PATTERN_GAPS = 3  # fewer show no pattern
_STREAM_LIFE_S = 2.0
_MARGINS_KEPT = 128
_TOLERATED_LOSS = 0.006  # of a stream's requests, to lower priority
_FIRST_CREDIT, _MOST_CREDIT = 0.5, 1.5  # requests
_CLAIM_S = 1.0


class RequestStream:
    """The recent requests, admitted or not, for one model at one priority."""

    def __init__(self, model: str, priority: int, costs: list[ReplicaCost], allowed_s: float) -> None:
        self.model = model
        self.priority = priority
        self.costs = costs
        self.allowed_s = allowed_s  # from arrival to deadline
        self.image: ImageKind = None, None
        self.last_at = -math.inf
        self.refused_share = 0.0
        self._refused_at = self._owed_at = -math.inf
        self.used = Decaying(2.0)  # seconds of device time admitted
        self.credit = _FIRST_CREDIT  # the requests that lower priority may yet be expected to cost it
        # What each recent request had to spare, had there been no lower priority, and when it arrived.
        self.margins: deque[float] = deque(maxlen=_MARGINS_KEPT)
        self._margins_at: deque[float] = deque(maxlen=_MARGINS_KEPT)
        self._least_margin: float | None = None
        self._gaps: deque[float] = deque(maxlen=24)
        self._pattern: tuple[float, float, float] | None = None

    @property
    def established(self) -> bool:
        return len(self._gaps) >= _PATTERN_GAPS

    @property
    def spare_s(self) -> float:
        """The delay that would have cost it none of its recent requests."""
        if self._least_margin is None:
            self._least_margin = min(self.margins, default=math.inf)
        return self._least_margin

    @property
    def certainty(self) -> float:
        """From 0 to 1: its first few requests may not have shown its worst."""
        return len(self.margins) / _MARGINS_KEPT

    def arrive(self, at: float, allowed_s: float, image: ImageKind) -> None:
        if at - self.last_at > _STREAM_LIFE_S:
            self._gaps.clear()
            self.refused_share = 0.0
        else:
            self._gaps.append(max(0.0, at - self.last_at))
        self.last_at, self.allowed_s, self.image, self._pattern = at, allowed_s, image, None
        self.credit = min(self.credit + _TOLERATED_LOSS, _MOST_CREDIT)

    def count(self, margin_s: float | None, *, refused: bool, guaranteed: bool) -> None:
        """Takes the answer to the request that arrived last."""
        self.refused_share += (refused - self.refused_share) / 16
        if refused:
            self._refused_at = self.last_at
            self._owed_at = self.last_at if guaranteed else self._owed_at
        if margin_s is not None:
            self.margins.append(margin_s)
            self._margins_at.append(self.last_at)
            self._least_margin = None

    def has_claim_on(self, rival: "RequestStream", now: float) -> bool:
        """Whether it has just been refused within its `min_rate`, or while it had less than its share of time."""
        if now - self._owed_at < _CLAIM_S:
            return True
        return now - self._refused_at < _CLAIM_S and self._share(now) < rival._share(now)

    def _share(self, now: float) -> float:
        """Shorter runs are due more of the device's time, since that serves more requests."""
        return self.used.rate(now) * self.costs[0].typical_s

    def recent(self, now: float) -> bool:
        return now - self.last_at < _STREAM_LIFE_S

    def rate(self, now: float) -> float:
        return (len(self._gaps) + 1) / (sum(self._gaps) + max(now - self.last_at, self.costs[0].typical_s))

    def margin_rate(self, now: float) -> float:
        """Requests a second that leave a margin: those that it could serve."""
        return len(self.margins) / max(now - self._margins_at[0], self.allowed_s) if self.margins else 0.0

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
