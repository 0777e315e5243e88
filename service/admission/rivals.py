"""A stream's jobs on one replica, beside each stream that they must respect: those of their priority and higher."""

import math
from typing import Final

from service.admission.contention import ContentionModel
from service.admission.costs import ReplicaCost
from service.admission.demand import Demand
from service.admission.jobs import Job
from service.admission.queues import LaneQueue
from service.admission.rhythms import Rhythm
from service.admission.streams import GUARANTEED, RequestStream

_TOLERATED_LOSS: Final = 0.012  # of the highest priority's requests, to a stream of lower priority
_MIDDLE_WORTH: Final = 2.0  # a request of a priority that is not the highest, in those of a lower one
_RESERVE_DEVIATIONS: Final = 2.0


class Rival:
    """Prices are in requests of the job's own stream: a job is worth 1."""

    def __init__(self, contention: ContentionModel, job: Job, demand: Demand, weight: float) -> None:
        self.demand, self.weight = demand, weight * job.priced_runs
        self.is_own = demand.stream.family is job.stream.family
        self.outranks = demand.priority < job.priority
        self.shares_lane = job.lane in demand.lanes
        self.run_s = job.priced_run.typical_s / job.priced_run.count
        # For each of the stream's replicas: the share of its speed that it loses to the job, and the job to it.
        self.harms = [(contention.harm(cost, job.cost), contention.harm(job.cost, cost)) for cost in demand.costs]
        self.harm = sum([harm for harm, _ in self.harms]) / len(self.harms)
        self.suffered = max([suffered for _, suffered in self.harms if suffered < 1], default=0.0)
        self.span_s = self.run_s / (1 - self.suffered * demand.busy_share)
        self.idle_price = 0.0 if self.is_own else self.weight * demand.lost_to_run(self.harm, self.span_s, 0.0)

    def foreseen(self, now: float) -> Rhythm | None:
        """If the job has to look for gaps between the stream's requests."""
        return self.demand.rhythm(now) if self.outranks else None

    def price(self, busy_s: float) -> float:
        """Of starting while the stream has so much work in hand."""
        if self.is_own or busy_s <= 0:
            return self.idle_price
        return max(self.idle_price, self.weight * self.demand.lost_to_run(self.harm, self.span_s, busy_s))

    def delay_s(self, allowed_s: float) -> float:
        """What a job with that deadline loses by giving way to one of the stream's requests."""
        run_s, total_s = self.demand.run_s, 0.0
        for harm, suffered in self.harms:
            if self.outranks and harm:
                total_s += run_s + max(0.0, self.run_s - self.demand.slack_s / harm)  # a gap is seldom used to its end
            elif suffered < 1:
                total_s += run_s * suffered / (1 - harm)
            elif not self.is_own:
                total_s += run_s * max(0.0, 1 - self.demand.stream.allowed_s / allowed_s)
        return total_s / len(self.harms)


class Rivals:
    """It holds for as long as the demands do. `job` stands for all of its stream and size on its replica."""

    def __init__(self, contention: ContentionModel, job: Job, demands: dict[RequestStream, Demand]) -> None:
        self.own = demands.get(job.stream)
        self.all = [
            Rival(contention, job, demand, _weight(demand, self.own, demands))
            for demand in demands.values()
            if demand.priority <= job.priority and job.priority != GUARANTEED
            if any(contention.interact(job.cost, cost) for cost in demand.costs if _is_other(job, demand, cost))
        ]
        speeds: dict[LaneQueue, float] = {}
        for rival in self.all:
            for lane, (harm, suffered) in zip(rival.demand.lanes, rival.harms, strict=False):
                if suffered < 1:
                    speed = 1 - suffered * rival.demand.most_busy_share(rival.run_s, harm)
                    speeds[lane] = min(speeds.get(lane, 1.0), speed)
        # The share of its speed that it loses to all at once. Without the start, mypyc takes the product for an int.
        self.worst_harm = 1 - math.prod(speeds.values(), start=1.0)
        self._giving_way = self._sum_giving_way(job.deadline - job.arrived)

    def can_be_given_way(self, job: Job, now: float) -> bool:
        """Whether a job that has been forecast has the time to let their coming requests go first."""
        return job.priority != GUARANTEED and job.due - job.end >= self._reserve_s(
            max(0.0, job.end - max(now, job.arrived))
        )

    def obstructed_by(self, job: Job) -> Demand | None:
        """If the job would keep its place: a rival that has really lost more than it tolerates to such jobs."""
        if not job.gives_way:
            for rival in self.all:
                if rival.demand.stream.family.lost_to.get(job.stream.family, 0.0) > _TOLERATED_LOSS:
                    return rival.demand
        return None

    def _reserve_s(self, span_s: float) -> float:
        """What a job that is forecast to end in `span_s` would lose by letting their coming requests go first."""
        share, variance, longest_s = self._giving_way
        if share >= 1:
            return math.inf
        spread_s = math.sqrt(variance * span_s / (1 - share))
        return (share * span_s + _RESERVE_DEVIATIONS * spread_s + longest_s) / (1 - share)

    def _sum_giving_way(self, allowed_s: float) -> tuple[float, float, float]:
        share = variance = longest_s = 0.0
        for rival in self.all:
            demand, delay_s = rival.demand, rival.delay_s(allowed_s)
            share += demand.goodput * delay_s
            variance += demand.goodput * demand.pattern.burstiness * delay_s**2
            longest_s = max(longest_s, delay_s)
        return share, variance, longest_s


def _is_other(job: Job, demand: Demand, cost: ReplicaCost) -> bool:
    return demand.stream is not job.stream or cost.replica.device != job.lane.device


def _weight(victim: Demand, own: Demand | None, demands: dict[RequestStream, Demand]) -> float:
    """If every request of the job's stream had a price of 1, higher priority would lose what it tolerates."""
    if own is None or victim.priority == own.priority:
        return 1.0
    equals = [demand for demand in demands.values() if demand.priority == victim.priority]
    rate = sum([each.offered_rate for each in equals if each.stream.family is each.stream]) or victim.offered_rate
    weight = max(1.0, min(own.rate, 1 / own.interval_s) / (_TOLERATED_LOSS * rate))
    is_highest = not any(GUARANTEED < demand.priority < victim.priority for demand in demands.values())
    return weight if is_highest else min(weight, _MIDDLE_WORTH)
