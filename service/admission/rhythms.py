"""When the next requests of cameras will come: from their told periods, or guessed from anonymous requests."""

import math
from collections import deque
from typing import Final, NamedTuple

_MOST_SOURCES: Final = 16  # cameras whose anonymous frames can be told apart
_JITTER_KEPT: Final = 0.97  # at each frame
_STEADY: Final = 0.25  # of a period: a frame that is further off has been skipped, or has no rhythm
_SILENT_PERIODS: Final = 4.0  # after which a camera is taken to have stopped


class Beat:
    """One camera's period, and what its frames have shown of its phase."""

    def __init__(self, model: str, priority: int, period_s: float) -> None:
        self.model, self.priority, self.period_s = model, priority, period_s
        self.last = -math.inf
        self.jitter_s = 0.0

    @property
    def silent_at(self) -> float:
        return self.last + _SILENT_PERIODS * self.period_s

    @property
    def is_steady(self) -> bool:
        return self.jitter_s < _STEADY * self.period_s

    def arrive(self, at: float) -> None:
        if at < self.silent_at:
            periods = max(1, round((at - self.last) / self.period_s))
            self.jitter_s = max(abs(at - self.last - periods * self.period_s), _JITTER_KEPT * self.jitter_s)
        self.last = at

    def next_frame(self, now: float) -> float:
        """It may be a little overdue."""
        return self.last + self.period_s * max(1, math.ceil((now - self.last) / self.period_s - _STEADY))


class Rhythm(NamedTuple):
    """When each source of a stream will send next, and its period."""

    sources: list[tuple[float, float]]
    period_s: float  # the shortest
    jitter_s: float


class Repetition(NamedTuple):
    """Each request comes one period after the one that came `sources` before it."""

    sources: int
    period_s: float
    jitter_s: float

    def rhythm(self, times: "deque[float]", now: float) -> Rhythm | None:
        """None once a request is overdue."""
        period_s = self.period_s
        if now >= times[-self.sources] + (1 + _STEADY) * period_s:
            return None
        sources = [(times[index] + period_s, period_s) for index in range(-self.sources, 0)]
        return Rhythm(sources, period_s, self.jitter_s)


def find_repetition(times: list[float]) -> Repetition | None:
    for sources in range(1, min(_MOST_SOURCES, max(1, len(times) // 2 - 1)) + 1):
        recent = times[-max(24, 2 * sources) - sources :]
        periods = [later - earlier for earlier, later in zip(recent, recent[sources:], strict=False)]
        shortest, longest = min(periods), max(periods)
        if longest - shortest < (0.5 if sources == 1 else 0.15) * shortest:
            return Repetition(sources, (shortest + longest) / 2, (longest - shortest) / 2)
    return None


def told_rhythm(beats: list[Beat], now: float) -> Rhythm | None:
    if not beats or not all(beat.is_steady for beat in beats):
        return None
    sources = sorted([(beat.next_frame(now), beat.period_s) for beat in beats])
    return Rhythm(sources, min([beat.period_s for beat in beats]), max([beat.jitter_s for beat in beats]))
