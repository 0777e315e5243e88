"""What is expected of the streams that are sending. It is worked out when asked for, and kept for a short while."""

import math
from typing import Final

from service.admission.costs import ReplicaCost
from service.admission.demand import Demand
from service.admission.ease import Ease
from service.admission.jobs import Job
from service.admission.rivals import Rivals
from service.admission.runs import RunTime
from service.admission.state import SchedulerState
from service.admission.streams import RequestStream

_LONGEST_LIFE_S: Final = 0.25


class Outlook:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._demands: dict[RequestStream, Demand] = {}
        self._rivals: dict[tuple[RequestStream, RunTime, bool], Rivals] = {}
        self._commitments: dict[tuple[RequestStream, ReplicaCost], tuple[float, float]] = {}
        self.ease = Ease(state)

    def rivals(self, job: Job, now: float) -> Rivals:
        self._renew_if_stale(now)
        key = job.stream, job.priced_run, job.is_room
        if key not in self._rivals:
            self._rivals[key] = Rivals(self._state.contention, job, self._demands)
        return self._rivals[key]

    def longest_commitments(self, job: Job, now: float) -> tuple[float, float]:
        """For how long its lane may be given to such jobs before the next request of another stream would be late.

        The first is for its own priority and higher, even if only configured so far. The second is for lower.
        """
        self._renew_if_stale(now)
        key = job.stream, job.cost
        if key not in self._commitments:
            state = self._state
            sending = {(stream.model, stream.priority) for stream in state.streams.values()}
            dormant = [stream for stream in state.configured if (stream.model, stream.priority) not in sending]
            higher = [stream for stream in (*state.streams.values(), *dormant) if stream.priority <= job.priority]
            lower = [stream for stream in state.streams.values() if stream.priority > job.priority]
            self._commitments[key] = self._borne_s(higher, job), self._borne_s(lower, job)
        return self._commitments[key]

    def _borne_s(self, streams: list[RequestStream], job: Job) -> float:
        borne_s = math.inf
        for stream in streams:
            burst = self._demands[stream].pattern.burstiness if stream in self._demands else 1.0
            for cost in stream.costs if stream.family is not job.stream.family else ():
                harm, victim = self._state.contention.harm(cost, job.cost), self._state.typical_job(stream, cost, 0.0)
                if harm == 0 or victim.typical_end > victim.deadline or (harm < 1 and stream.priority > job.priority):
                    continue
                if (
                    victim.lane is job.lane
                    and stream.priority >= job.priority
                    and victim.deadline >= job.stream.allowed_s
                ):
                    continue  # it would wait for them in any case
                slack_s = victim.deadline - victim.typical_end - max(0.0, burst - 1) * victim.run.typical_s
                if harm == 1 or 2 * harm * victim.deadline > slack_s:
                    borne_s = min(borne_s, slack_s / harm)
        return borne_s

    def _renew_if_stale(self, now: float) -> None:
        if now < self._state.outlook_until:
            return
        state, found, until = self._state, [], now + _LONGEST_LIFE_S
        for stream in state.streams.values():
            costs = [cost for cost in stream.costs if (lane := state.lane_of(cost)).up and not lane.stuck]
            if len(stream.times) < 2 or not costs:
                continue
            demand = Demand(state, stream, costs, now)
            if now < (stops_at := stream.stops_at(demand.pattern)):
                found.append(demand)
                until = min(until, stops_at, now + stream.span_s(now) / 8)
        found.sort(key=lambda demand: demand.precedence)
        for index, demand in enumerate(found):
            demand.share_with(found[:index], state.contention)
        self._demands, self._rivals, self._commitments = {demand.stream: demand for demand in found}, {}, {}
        state.outlook_until = until
