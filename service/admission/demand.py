"""How many of a stream's coming requests a delay costs it.

A stream's backlog wanders: up with each arrival, down with time. If it reaches the stream's slack before it reaches
zero, a request is refused, and any time that was taken from the stream meanwhile is lost for good. The chance of that
is the gambler's ruin, and its integral over the backlog counts the requests lost.
"""

import math
from collections.abc import Sequence
from typing import Final

from service.admission.contention import ContentionModel
from service.admission.costs import ReplicaCost
from service.admission.jobs import Job
from service.admission.queues import LaneQueue
from service.admission.rhythms import Rhythm, told_rhythm
from service.admission.state import SchedulerState
from service.admission.streams import RequestStream

_LEAST_LEFT: Final = 0.05  # the share of the time that more valuable streams are taken to leave
_UNPROVEN_LOAD: Final = 0.9  # clients that wait for their replies fill a device, and yet lose nothing
_OVERLOAD_BURSTINESS: Final = 2.0  # in overload only the next few arrivals matter, and there even cameras bunch
_UNBATCHED_LOAD: Final = 0.5  # below it, requests seldom wait together
_DRIFT_WEIGHT: Final = 1.5
_HOPE: Final = 1.5
_LEAST_HOPE: Final = 0.05


class Demand:
    """One stream's load on those of its replicas that work."""

    def __init__(self, state: SchedulerState, stream: RequestStream, costs: Sequence[ReplicaCost], now: float) -> None:
        typical, capacity = state.typical_job(stream, costs[0], 0.0), state.contention.capacity(costs)
        self.stream = stream
        self.priority = stream.priority
        self.costs = costs
        self.lanes = [state.lane_of(cost) for cost in costs]  # those whose jobs its requests may have to wait for
        if state.contention.takes_turns:
            self.lanes += [lane for lane in state.lanes.values() if lane not in self.lanes and not lane.stuck]
        self.servers = max(1, round(capacity))
        self.run_s = stream.work_s or sum([cost.single.typical_s for cost in costs]) / len(costs)
        self.interval_s = self.run_s / capacity  # between its replies, at full speed
        self.lead_s = typical.ready  # a request is known this long before it needs the device
        spare_s, full_queue_s = typical.deadline - typical.typical_end, (state.settings.max_queue - 1) * self.run_s
        # Clients that wait for their replies may never fill the queue, however long its jobs are delayed.
        self.is_short_of_queue = stream.was_ever_refused and full_queue_s < spare_s
        self.slack_s = max(1e-6, full_queue_s if self.is_short_of_queue else spare_s)
        self.margin_s = 3 * math.sqrt(typical.run.variance + typical.ready_variance)
        self.offered_rate = stream.rate(now)
        if not stream.work_s and any(cost.max_batch > 1 for cost in costs):
            self.interval_s *= self._batch_share()
        self.pattern = self.stream.pattern(self.servers, self.interval_s * self.servers, self.slack_s)
        reach = max(stream.reach, _LEAST_LEFT)
        self.rate = self.offered_rate * reach
        self.goodput = self.offered_rate * min(self.pattern.served_share, reach)
        self.load = self.rate * self.interval_s
        self.left = 1.0  # the share of the time that more valuable streams leave it
        self._steepness = 0.0

    def _batch_share(self) -> float:
        """Of single runs' time, what is left once its queue runs in batches as large as its load calls for."""
        share = 1.0
        for inputs in range(2, max([cost.max_batch for cost in self.costs]) + 1):
            runs_s = [cost.run_of(inputs).typical_s for cost in self.costs]
            if (
                self.offered_rate * self.interval_s * share < _UNBATCHED_LOAD
                or 2 * min(runs_s) > self.slack_s + self.run_s
            ):
                break
            share = min(share, sum(runs_s) / len(runs_s) / inputs / self.run_s)
        return share

    @property
    def precedence(self) -> tuple[int, float]:
        """Among equals, short runs serve more requests. Where runs are alike, the modest stream goes first."""
        return self.priority, self.interval_s * (self.rate * self.interval_s + 0.01) ** 0.25

    @property
    def busy_share(self) -> float:
        return min(1.0, self.goodput * self.interval_s)

    @property
    def fulfilled(self) -> float:
        """The share of its `goodput` that it can hope for, given how much of it has been refused."""
        return min(1.0, _LEAST_HOPE + _HOPE * (1 - self.stream.refused_share) / self.pattern.served_share)

    def most_busy_share(self, span_s: float, harm: float) -> float:
        """Of a span in which it suffers that harm. A long job seldom meets a light stream of short ones throughout."""
        load, run_share = self.busy_share / (1 - harm), self.run_s / span_s
        return min(1.0, load + math.sqrt(load * self.pattern.burstiness * run_share) + run_share)

    def share_with(self, betters: Sequence["Demand"], contention: ContentionModel) -> None:
        """Completes it, given the streams that take precedence."""
        burstiness = self.pattern.burstiness
        variance = (
            self.load * self.interval_s * (max(burstiness, _OVERLOAD_BURSTINESS) if self.load > 1 else burstiness)
        )
        taken = 0.0
        for better in betters:
            delay_s = better.run_s * sum([self.harm(contention, cost) for cost in better.costs]) / len(better.costs)
            taken += better.goodput * delay_s
            variance += better.goodput * better.pattern.burstiness * delay_s**2
        self.left = max(_LEAST_LEFT, 1 - taken)
        self.goodput = min(self.goodput, self.left / self.interval_s)
        self.load += taken
        if not self.pattern.is_strained and not self.stream.was_refused:
            self.load = min(self.load, _UNPROVEN_LOAD)
        self._steepness = -_DRIFT_WEIGHT * self.load * math.log(self.load) / variance

    def harm(self, contention: ContentionModel, other: ReplicaCost) -> float:
        """The share of its speed that it loses while `other` runs."""
        return sum([contention.harm(cost, other) for cost in self.costs]) / len(self.costs)

    def rhythm(self, now: float) -> Rhythm | None:
        """If its next requests can be foreseen, and leave gaps."""
        if self.load >= 1:
            return None
        if self.stream.beats and (told := told_rhythm(self.stream.sending_cameras(now), now)):
            return told
        repetition = self.pattern.repetition
        return None if repetition is None else repetition.rhythm(self.stream.times, now)

    def ahead_on(self, lane: LaneQueue, now: float) -> list[Job]:
        """The jobs that its next request would wait for."""
        priority, deadline = self.priority, now + self.stream.allowed_s
        return lane.committed() + [job for job in lane.waiting if job.priority <= priority and job.deadline <= deadline]

    def free_at(self, now: float) -> list[float]:
        """When each of its servers will have done those jobs, if nothing slows it."""
        ends = []
        for lane in self.lanes:
            end = now
            for job in self.ahead_on(lane, now):
                end = max(end, job.ready - job.early_s) + job.left_s
            ends.append(end)
        if len(ends) == self.servers:
            return ends
        return [now + sum([end - now for end in ends]) / self.servers] * self.servers

    def lost_to_delay(self, delay_s: float, backlog_s: float) -> float:
        """The requests that it loses if its backlog grows by so much."""
        return self.goodput * (self._time_lost(backlog_s + delay_s) - self._time_lost(backlog_s))

    def lost_to_run(self, harm: float, span_s: float, busy_s: float) -> float:
        """The requests that it loses to a run that starts now, while it has `busy_s` of work in hand."""
        if harm == 0:
            return 0.0
        if harm == 1:
            return self.lost_to_delay(span_s, busy_s - self.lead_s)
        overlap_s = min(span_s, busy_s / (1 - harm))
        in_hand = self.lost_to_delay(harm * overlap_s, busy_s - self.lead_s) if busy_s else 0.0
        return in_hand + self._lost_while_slowed(harm, span_s - max(overlap_s, self.lead_s))

    def _lost_while_slowed(self, harm: float, span_s: float) -> float:
        """Of the requests that reach an idle lane during the span."""
        if span_s <= 0:
            return 0.0
        stretch = harm / (1 - harm)
        delay_s = min(harm * span_s, stretch * (self.slack_s + self.run_s))
        lost_s = self._time_lost(delay_s) / harm + (span_s - delay_s / harm) * self._ruin(delay_s)
        return self.goodput * (min(lost_s, harm * span_s) if stretch * self.run_s <= self.slack_s else lost_s)

    def _ruin(self, backlog_s: float) -> float:
        slack_s, steepness = self.slack_s, self._steepness
        if backlog_s >= slack_s:
            return 1.0
        if abs(steepness * slack_s) < 1e-4:
            return backlog_s / slack_s
        rise = math.expm1(-abs(steepness) * backlog_s) / math.expm1(-abs(steepness) * slack_s)
        return rise * math.exp(steepness * (backlog_s - slack_s)) if steepness > 0 else rise

    def _time_lost(self, backlog_s: float) -> float:
        """The integral of `_ruin`."""
        if backlog_s <= 0:
            return 0.0
        slack_s, steepness = self.slack_s, self._steepness
        within_s = min(backlog_s, slack_s)
        if abs(steepness * slack_s) < 1e-4:
            return backlog_s - within_s + within_s**2 / (2 * slack_s)
        floor = within_s / math.expm1(min(steepness * slack_s, 600.0))
        return backlog_s - within_s + self._ruin(within_s) / steepness - floor
