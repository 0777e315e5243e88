"""The contention model: who slows whom, who may not run together, and what else loads the memory."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from service.admission.corrections import SOLO
from service.admission.costs import Memo, Mix, ReplicaCost
from service.admission.interface import (
    CostEstimates,
    MixState,
    Overlap,
    Replica,
    ReplicaState,
    ScheduledModel,
    SchedulerSettings,
)
from service.admission.priors import SlowdownPriors
from service.admission.rates import Decaying
from service.admission.tracker import EXPIRY_S

_READING_LIFE_S: Final = 3.0
_READING_GAIN: Final = 0.5
_OWN_DOUBT: Final = 0.1  # of our own traffic: less than this unexplained is no sign of an outside load
_FRESH_S: Final = 1.0  # a replica that ran this recently has felt the outside load before the slow meter shows it
_SOURCES: Final = ("prior", "curve", "measured")


class ContentionModel:
    def __init__(self, estimates: CostEstimates, settings: SchedulerSettings, overlap: Overlap, now: float) -> None:
        self.takes_turns = overlap == "forbidden"
        self._priors = SlowdownPriors(estimates)
        self.aware = overlap == "predicted"
        self.budget_gbps = settings.budget_gbps if self.aware else None
        self.outside_gbps: float | None = None
        self._read_at = now
        self._own_gb = Decaying(1.0)
        self._unread_gb = 0.0  # our own traffic since the last reading
        self._unexplained_gbps = 0.0
        self.costs: list[ReplicaCost] = []
        self._places = itertools.count()  # of the replicas' bits; never reused, since masks outlive their replicas
        self.excluded = Memo(self._excludes)
        self._note_limits()

    def add(self, model: ScheduledModel, estimates: CostEstimates) -> list[ReplicaCost]:
        bits = {Replica(model.name, device): 1 << next(self._places) for device in model.devices}
        costs = [ReplicaCost(each, model, estimates.solo[each], bit, self._believe) for each, bit in bits.items()]
        self.costs += costs
        self._note_limits()
        self._predict_anew(math.inf, costs)
        return costs

    def remove(self, leaving: Sequence[ReplicaCost]) -> None:
        gone = sum(cost.bit for cost in leaving)
        self.costs = [cost for cost in self.costs if not cost.bit & gone]
        for cost in self.costs:
            for mask in [mask for mask in cost.mixes if mask & gone]:
                del cost.mixes[mask]
        self._note_limits()

    def _note_limits(self) -> None:
        limited = self.budget_gbps is not None or any(cost.model.max_slowdown is not None for cost in self.costs)
        self.may_exclude = self.takes_turns or (self.aware and limited)
        self.couples_lanes = self.aware or self.may_exclude

    def harm(self, victim: ReplicaCost, other: ReplicaCost) -> float:
        """The share of its speed that `victim` loses while `other` runs."""
        mask = victim.bit | other.bit
        if victim.replica.device == other.replica.device or self.excluded[mask]:
            return 1.0
        return 1 - 1 / victim.slowdown[mask]

    def interact(self, one: ReplicaCost, other: ReplicaCost) -> bool:
        return self.harm(one, other) > 0 or self.harm(other, one) > 0

    def worst_slowdown(self) -> float:
        """More than any replica would suffer with all lanes busy."""
        worst = 1.0
        for victim in self.costs:
            by_device: dict[str, float] = {}
            for other in self.costs:
                if (device := other.replica.device) != victim.replica.device:
                    by_device[device] = max(by_device.get(device, 1.0), victim.slowdown[victim.bit | other.bit])
            worst = max(worst, math.prod(by_device.values(), start=1.0))
        return worst

    def capacity(self, replicas: Sequence[ReplicaCost]) -> float:
        """How many of one model's replicas they are worth, since they slow each other."""
        mask = sum([cost.bit for cost in replicas])
        return 1.0 if self.excluded[mask] else max(1.0, sum([1 / cost.slowdown[mask] for cost in replicas]))

    def own_gbps(self, now: float) -> float:
        return self._own_gb.rate(now)

    def count_traffic(self, gigabytes: float, at: float) -> None:
        self._own_gb.add(gigabytes, at)
        self._unread_gb += gigabytes

    def observe(self, total_gbps: float | None, now: float) -> None:
        if total_gbps is None or not 0 < total_gbps < math.inf:
            self._set_outside(None, now)
            return
        elapsed = now - self._read_at
        own_gbps = self._unread_gb / elapsed if 0.05 < elapsed < _READING_LIFE_S else self.own_gbps(now)
        self._read_at, self._unread_gb = now, 0.0
        # Smoothed with its sign, so that the meter's lag behind our own traffic cancels out.
        gain = 1.0 if self.outside_gbps is None else _READING_GAIN
        self._unexplained_gbps += gain * (total_gbps - own_gbps - self._unexplained_gbps)
        self._set_outside(self._unexplained_gbps if self._unexplained_gbps > _OWN_DOUBT * own_gbps else 0.0, now)

    def revise(self, estimates: CostEstimates, now: float) -> None:
        """The machine is the same and only better known, so whatever live timings have shown stays predicted."""
        self._priors = SlowdownPriors(estimates)
        for cost in self.costs:
            solo = estimates.solo[cost.replica]
            cost.corrections.rescale_runs(max(cost.solo.run_s, 1e-6) / max(solo.run_s, 1e-6), now - EXPIRY_S)
            cost.solo = replace(cost.solo, run_s=solo.run_s, demand_gbps=solo.demand_gbps, host_bytes=solo.host_bytes)
            if solo.max_batch == cost.max_batch:
                cost.solo = replace(cost.solo, batch_s=solo.batch_s, batch_gbps=solo.batch_gbps)
            cost.refresh()
        self._predict_anew(now - EXPIRY_S, self.costs)

    def expire(self, now: float) -> None:
        if now - self._read_at > _READING_LIFE_S:
            self._set_outside(None, now)
        for cost in self.costs:
            cost.expire(now)
        self.excluded.clear()

    def describe(self, cost: ReplicaCost) -> ReplicaState:
        pairs = [cost.bit | other.bit for other in self.costs if other.replica.device != cost.replica.device]
        seen = [mask for mask, mix in cost.mixes.items() if mix.observed is not None and mask not in pairs]
        mixes = []
        for mask in pairs + seen:
            mix, beside = cost.mixes[mask], self._others(cost, mask)
            mixes.append(
                MixState(
                    beside, mix.believed, cost.slowdown[mask], mix.observed, mix.source, self.excluded[mask], mix.runs
                )
            )
        return ReplicaState(
            model=cost.replica.model,
            device=cost.replica.device,
            solo_s=cost.solo_s,
            demand_gbps=cost.solo.demand_gbps,
            correction=cost.corrections.factor(SOLO),
            spread=cost.corrections.spread,
            predicted_slowdown=cost.predicted_slowdown,
            observed_slowdown=cost.observed_slowdown,
            source=min((mix.source for mix in mixes), key=_SOURCES.index, default="prior"),
            mixes=tuple(mixes),
        )

    def _others(self, cost: ReplicaCost, mask: int) -> tuple[Replica, ...]:
        return tuple(other.replica for other in self.costs if other.bit & mask and other is not cost)

    def _believe(self, cost: ReplicaCost, mask: int) -> Mix:
        if not self.aware:
            return Mix(1.0, "prior")
        return Mix(*self._priors.beside(cost.replica, self._others(cost, mask), self.outside_gbps or 0.0))

    def _excludes(self, mask: int) -> bool:
        members = [cost for cost in self.costs if cost.bit & mask]
        if len(members) < 2 or not self.may_exclude:
            return False
        if self.takes_turns:
            return True
        demand = sum(cost.solo.demand_gbps for cost in members) + (self.outside_gbps or 0.0)
        if self.budget_gbps is not None and demand > self.budget_gbps:
            return True
        return any(cost.slowdown[mask] > (cost.model.max_slowdown or math.inf) for cost in members)

    def _set_outside(self, outside_gbps: float | None, now: float) -> None:
        if outside_gbps == self.outside_gbps:
            return
        self.outside_gbps = outside_gbps
        self._predict_anew(now - _FRESH_S, self.costs)

    def _predict_anew(self, trusted_since: float, costs: Sequence[ReplicaCost]) -> None:
        """A correction from a run after `trusted_since` holds the change already, and must not count it twice."""
        if not self.aware:
            return
        for cost in costs:
            slowdown = self._priors.under_load(cost.replica, self.outside_gbps or 0.0)
            cost.corrections.rescale_runs(cost.outside_slowdown / slowdown, trusted_since)
            cost.outside_slowdown = slowdown
            for mask, mix in cost.mixes.items():
                anew = self._believe(cost, mask)
                if cost.corrections.sampled_at(mask) > trusted_since:
                    cost.corrections.rescale(mask, mix.believed / anew.believed)
                mix.believed, mix.source = anew.believed, anew.source
            cost.slowdown.clear()
            cost.refresh()
        self.excluded.clear()
