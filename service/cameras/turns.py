"""Which frames a camera with an `fps` passes on. No I/O and no clock."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping

_REMEMBERED = 128  # arrivals
_BREAK_PERIODS = 4  # after so long a gap, the earlier arrivals tell nothing of the rate
_RATE_TOLERANCE = 0.02  # a camera that is set to 15 frames a second may send 15.2
_SMOOTHING = 0.1


def spread(periods: Mapping[str, float]) -> dict[str, float]:
    """A phase for each camera, as a share of its period, so that their turns lie as far apart as they can."""
    alike = defaultdict(list)
    for name, period_s in periods.items():
        alike[period_s].append(name)
    return {
        name: (place + group / len(alike)) / len(names)
        for group, names in enumerate(alike.values())
        for place, name in enumerate(names)
    }


class Turns:
    """Turns come every `period_s` on a clock that all cameras share. Each takes the first frame that follows it."""

    def __init__(self, period_s: float = 0.0, phase: float = 0.0) -> None:
        self.period_s, self.phase = period_s, phase
        self._arrivals: deque[float] = deque(maxlen=_REMEMBERED)
        self._steady = -math.inf  # the last arrival without its jitter, which would move frames between turns

    @property
    def source_period_s(self) -> float | None:
        times = self._arrivals
        return (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 and times[-1] > times[0] else None

    def takes(self, arrived: float) -> bool:
        """Call it for every frame."""
        gap_s, before = self.source_period_s, self._steady
        if gap_s and arrived - self._arrivals[-1] > _BREAK_PERIODS * gap_s:
            self._arrivals.clear()
        self._arrivals.append(arrived)
        self._steady = max(arrived, before)
        if (gap_s := self.source_period_s) is not None:
            if abs(error := arrived - before - gap_s) < gap_s:
                self._steady = before + gap_s + _SMOOTHING * error
            if self.period_s <= gap_s * (1 + _RATE_TOLERANCE + 0.5 / len(self._arrivals)):
                return True
        return not self.period_s or math.isinf(before) or self._turn(self._steady) > self._turn(before)

    def _turn(self, at: float) -> int:
        return math.floor(at / self.period_s - self.phase)
