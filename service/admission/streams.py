"""What the recent requests for a model tell about the next ones."""

import itertools
import math
from collections import deque
from typing import Final

from service.admission.costs import ImageKind, ReplicaCost
from service.admission.rates import Bucket, RunningMean
from service.admission.rhythms import Beat, Repetition, find_repetition

GUARANTEED: Final = -1  # the priority of the requests that a `min_rate` covers

_REMEMBERED: Final = 128  # arrivals
_STREAM_LIFE_S: Final = 2.0
_FIRST_SPAN_S: Final = 0.25  # a new stream's rate is taken over its deadline at least, or over this
_SHORTEST_SILENCE_S: Final = 0.05
_STANDING_DEADLINES: Final = 3  # a queue that has not drained for so long is a standing one
_LOSS_MEMORY: Final = 64  # requests
_FORGOTTEN_SHARE: Final = 0.001


class ArrivalPattern:
    """The arrivals of a stream, up to one moment."""

    def __init__(self, times: list[float], servers: int, run_s: float, slack_s: float) -> None:
        self._times = times
        self._repetition: Repetition | None = None
        self._searched = False
        waits = _waits_alone(times, servers, run_s, slack_s)
        self.served_share = len(waits) / len(times)
        self.is_strained = self.served_share < 1 or max(waits) > slack_s / 2
        queued = max(1, min(int(slack_s * servers / run_s) + 1, len(times) // 4))  # as many as its slack holds
        # Even bursts of just that size look like a clock, but not over half as many.
        self.burstiness = max(_dispersion(times, lag) for lag in {queued, (queued + 1) // 2})
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        # A regular stream may skip one request before it is taken to have stopped.
        is_regular = min(gaps[-24:]) > max(gaps[-24:]) / 2 and len(gaps) > 2
        silence_s = 2.2 * max(gaps[-24:]) if is_regular else max(4 * max(gaps), _FIRST_SPAN_S)
        self.longest_silence_s = max(silence_s, _SHORTEST_SILENCE_S)

    @property
    def repetition(self) -> Repetition | None:
        if not self._searched:
            self._repetition, self._searched = find_repetition(self._times), True
        return self._repetition


class RequestStream:
    """The recent requests, admitted or not, for one model at one priority.

    Requests with stages are a family of streams, one for each set of lanes that they use.
    """

    # Only of a stream in such a family:
    work_s: float = 0.0  # a request's time on its lanes
    lead_s: float = 0.0  # from a request's arrival until it needs them
    slack_s: float = 0.0  # its part of what the request can spare
    reach: float = 1.0  # the share of the requests that the other streams let through

    def __init__(self, model: str, priority: int, costs: list[ReplicaCost], allowed_s: float) -> None:
        self.model = self.name = model
        self.family = self  # the stream of the first stage
        self.priority = priority
        self.costs = costs
        self.allowed_s = allowed_s  # from arrival to deadline
        self.image: ImageKind = None, None
        self.times: deque[float] = deque(maxlen=_REMEMBERED)
        self.beats: list[Beat] = []  # of its cameras, where their periods are told
        self.refused_share = 0.0
        # The shares of its requests that were refused for the sake of each family of lower priority.
        self.lost_to: dict[RequestStream, float] = {}
        self._refused_at = -math.inf
        self.allowance = Bucket(2 * costs[0].single.typical_s)  # device time that it may use whatever its equals lose
        self.allowance.tokens /= 2
        self._prices: dict[ReplicaCost, RunningMean] = {}
        self._pattern: ArrivalPattern | None = None
        self._unseen = 0  # arrivals since the pattern was taken
        self._least_waits = [0.0, 0.0]  # in the period before this one, and in this one
        self._period_ends = -math.inf

    @property
    def has_changed(self) -> bool:
        return self._unseen > len(self.times) // 8

    @property
    def was_refused(self) -> bool:
        """One of the requests that it remembers."""
        return bool(self.times) and self._refused_at >= self.times[0]

    @property
    def was_ever_refused(self) -> bool:
        return self._refused_at > -math.inf

    def arrive(self, at: float, allowed_s: float, image: ImageKind) -> None:
        self.times.append(max(at, self.times[-1]) if self.times else at)
        self.allowed_s, self.image = allowed_s, image
        self._unseen += 1

    def add_camera(self, beat: Beat) -> None:
        """Before its frame's arrival."""
        self.beats.append(beat)
        self._pattern = None
        if not self.times:  # the period tells what a second frame would
            self.times.append(beat.last - beat.period_s)

    def sending_cameras(self, now: float) -> list[Beat]:
        return [beat for beat in self.beats if now < beat.silent_at]

    def rate(self, now: float) -> float:
        if self.beats and (beats := self.sending_cameras(now)):
            return sum([1 / beat.period_s for beat in beats])
        return len(self.times) / self.span_s(now)

    def stops_at(self, pattern: ArrivalPattern) -> float:
        """When it is taken to have stopped, if no request comes."""
        return max([beat.silent_at for beat in self.beats], default=self.times[-1] + pattern.longest_silence_s)

    def count(self, *, refused: bool) -> None:
        self.refused_share += (refused - self.refused_share) / 32
        if refused:
            self._refused_at = self.times[-1]

    def count_loss(self, obstacle: "RequestStream | None") -> None:
        """For each request of its family."""
        if self.lost_to:
            kept = 1 - 1 / _LOSS_MEMORY
            self.lost_to = {each: kept * share for each, share in self.lost_to.items() if share > _FORGOTTEN_SHARE}
        if obstacle is not None:
            self.lost_to[obstacle] = self.lost_to.get(obstacle, 0.0) + 1 / _LOSS_MEMORY

    def count_reach(self, *, reached: bool) -> None:
        self.reach += (reached - self.reach) / 32

    def price_on(self, cost: ReplicaCost) -> RunningMean:
        """Of its jobs on that replica, to higher priority."""
        return self._prices.get(cost) or self._prices.setdefault(cost, RunningMean())

    def spend(self, run_s: float) -> None:
        self.allowance.tokens = max(0.0, self.allowance.tokens - run_s)

    def standing_wait_s(self, wait_s: float, now: float) -> float:
        """Takes a request's wait. Returns the part of it that none of the recent requests was spared."""
        least = self._least_waits
        if now > self._period_ends:
            period_s = _STANDING_DEADLINES * min(self.allowed_s, 1.0) / 2
            least[:] = least[1] if now < self._period_ends + period_s else 0.0, wait_s
            self._period_ends = now + period_s
        least[1] = min(least[1], wait_s)
        return min(least)

    def recent(self, now: float) -> bool:
        """Also forgets the cameras that have stopped."""
        self.beats = self.sending_cameras(now)
        return bool(self.beats) or (bool(self.times) and now - self.times[-1] < _STREAM_LIFE_S)

    def span_s(self, now: float) -> float:
        """The time over which the remembered requests came."""
        return max(now - self.times[0], 1e-3 if len(self.times) == _REMEMBERED else min(self.allowed_s, _FIRST_SPAN_S))

    def pattern(self, servers: int, run_s: float, slack_s: float) -> ArrivalPattern:
        if self._pattern is None or self.has_changed:
            self._pattern, self._unseen = ArrivalPattern(list(self.times), servers, run_s, slack_s), 0
        return self._pattern


def _waits_alone(times: list[float], servers: int, run_s: float, slack_s: float) -> list[float]:
    """Of those that would have been on time with nothing else on the server."""
    free_at, waits = deque([-math.inf] * servers, maxlen=servers), []
    for at in times:
        wait_s = free_at[0] - at if free_at[0] > at else 0.0
        if wait_s <= slack_s:
            free_at.append(at + wait_s + run_s)
            waits.append(wait_s)
    return waits


def _dispersion(times: list[float], lag: int) -> float:
    """Over `lag` arrivals: near 0 for a clock, 1 for random arrivals, and the size of the bursts for bursts."""
    if times[-1] == times[0]:
        return len(times)
    gap = (times[-1] - times[0]) / (len(times) - 1)
    errors = [(later - earlier) / gap - lag for earlier, later in zip(times, times[lag:], strict=False)]
    # Two made-up random arrivals keep a few regular ones from proving too much.
    return max(0.02, (sum([error * error for error in errors]) / lag + 2) / (len(errors) + 2))
