"""The rates that all models can hold at once within their deadlines, by the server's scheduler on the profile."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from service.admission.interface import POLICIES, Policy, ScheduledModel
from service.common.progress import ShareProgress
from service.models.profiles import Part
from service.tools.report.figures import Figures, ReplicaFigures
from service.tools.report.words import number, round_down, setting
from service.tools.simulator.capacity import USABLE_CORE_SHARE, cores_needed
from service.tools.simulator.routes import route_of
from service.tools.simulator.simulation import simulate
from service.tools.simulator.world import AS_THE_SERVER, Arrivals, World

ON_TIME = 0.99
LEAD_SHARES = (0.25, 0.5, 0.75)  # of what the leading model can do alone
HALVINGS = 6
REQUESTS = 1500  # in one simulation, unless the slowest model needs longer
LEAD_REQUESTS = 300  # a simulation with this many of the leading model can end sooner
LEAST_ROUNDS = 40  # runs of every model, one after another, that a simulation lasts
LONGEST_WAIT_ROUNDS = 3
MOST_REQUESTS = 2500  # above this only one row is worked out, and above eight times as many none
P99_IN_DEVIATIONS = 2.33
OUT_OF_STEP = 0.9973  # rates in a simple ratio could fall into step, and never overlap


class RateRow(Part):
    lead_per_s: float
    # By policy and model. None where the leading model misses its deadline at this rate even alone.
    others_per_s: dict[Policy, dict[str, float] | None]

    def total(self, policy: Policy) -> float:
        return sum((self.others_per_s[policy] or {}).values())

    @property
    def lead_misses(self) -> bool:
        return None in self.others_per_s.values()


class Capacity(Part):
    """Simulated. The others all run at the same share of what they can do alone."""

    lead: str  # the model with the highest priority, then the tightest deadline
    others: tuple[str, ...]
    rows: tuple[RateRow, ...] = ()
    alone_per_s: dict[str, float]
    noise: float  # relative deviation of run times, from the profile
    typical: int = 0  # the row nearest to the rate that was profiled
    host_cores: float = 0.0  # that preparing and finishing keep busy in that row, under the contention policy
    reason: str | None = None  # why there are no rows


def find_capacity(figures: Figures, progress: ShareProgress = lambda done, doing: None) -> Capacity | None:
    """None for a single model."""
    search = _Search(figures)
    if len(search.models) < 2:
        return None
    lead, *others = search.models
    empty = Capacity(
        lead=lead,
        others=tuple(others),
        alone_per_s={name: round_down(rate) for name, rate in search.alone.items()},
        noise=round(search.noise, 3),
    )
    if reason := search.obstacle():
        return empty.model_copy(update={"reason": reason})
    rates, typical = search.lead_rates()
    found = {}
    for done, (rate, policy) in enumerate(itertools.product(rates, POLICIES)):
        progress(done / len(rates) / len(POLICIES), f"simulating the {policy} policy")
        found[rate, policy] = search.most(rate, policy)
    rows = [RateRow(lead_per_s=rate, others_per_s={each: found[rate, each] for each in POLICIES}) for rate in rates]
    held = {lead: rates[typical], **(rows[typical].others_per_s["contention"] or {})}
    cores = sum(rate * _host_s(search.models[name]) for name, rate in held.items())
    return empty.model_copy(update={"rows": tuple(rows), "typical": typical, "host_cores": round(cores, 1)})


class _Search:
    def __init__(self, figures: Figures) -> None:
        self._estimates = figures.profile.estimates()
        self._cores = USABLE_CORE_SHARE * (figures.profile.cpu_cores or math.inf)
        self.models: dict[str, list[ReplicaFigures]] = {}
        for entry in sorted(figures.requests, key=lambda entry: (entry.priority, entry.deadline_ms)):
            self.models.setdefault(entry.model, []).append(entry)
        self._lead = next(iter(self.models))
        self.alone = {name: _alone_per_s(entries) for name, entries in self.models.items()}
        spread = max(entry.alone.p99_ms.value / entry.alone.p50_ms.value for entry in self.models[self._lead])
        self.noise = min(max(math.log(spread) / P99_IN_DEVIATIONS, 0.01), 0.2)
        self._round_s = sum(max(map(_slowest_run_s, entries)) for entries in self.models.values())
        self._scheduled = [each for entries in self.models.values() for each in self._scheduled_models(entries)]
        self._routes = [
            route_of(each.name, each.name, (), self._estimates.solo, each.deadline_s, each.priority)
            for each in self._scheduled
            if any(entry.later for entry in self.models.get(each.name, ()))
        ]
        self._requests = LEAST_ROUNDS * self._round_s * sum(self.alone.values())

    def obstacle(self) -> str | None:
        for name, entries in self.models.items():
            needed_ms = min(entry.host_ms + sum(job.alone.mean_ms.value for job in entry.jobs) for entry in entries)
            if needed_ms > (deadline_ms := entries[0].deadline_ms):
                return (
                    f"No rate can be held: {name} needs {number(needed_ms)} ms even alone, "
                    f"and its deadline is {setting(deadline_ms)} ms."
                )
        if self._requests > 8 * MOST_REQUESTS:
            return (
                "The run times differ too much for a short simulation. Give abreast simulate a scenario of your rates."
            )
        return None

    def lead_rates(self) -> tuple[list[float], int]:
        """The profiled rate replaces its nearest neighbour, unless it leaves the device nearly idle or full."""
        alone, profiled = self.alone[self._lead], self.models[self._lead][0].rate_per_s
        rates, typical = [round_down(share * alone, digits=2) for share in LEAD_SHARES], 1
        if 0.1 <= profiled / alone <= 0.9:
            typical = min(range(len(rates)), key=lambda index: abs(rates[index] - profiled))
            rates[typical] = round_down(profiled)
        return (rates, typical) if self._requests <= MOST_REQUESTS else ([rates[typical]], 0)

    def most(self, lead_rate: float, policy: Policy) -> dict[str, float] | None:
        held, missed = 0.0, 1.0
        for _ in range(HALVINGS):
            share = (held + missed) / 2
            held, missed = (share, missed) if self._holds(self._rates(lead_rate, share), policy) else (held, share)
        if not held and not self._holds({self._lead: lead_rate}, policy):
            return None
        rates = self._rates(lead_rate, held)
        # The last requests may finish a wait after the load has ended, which an endless load would not allow.
        seconds = self._seconds(rates)
        sustained = seconds / (seconds + LONGEST_WAIT_ROUNDS * self._round_s)
        return {name: round_down(rate * sustained) for name, rate in rates.items() if name != self._lead}

    def _rates(self, lead_rate: float, share: float) -> dict[str, float]:
        others = {name: share * rate * OUT_OF_STEP for name, rate in self.alone.items()}
        return {**others, self._lead: lead_rate}

    def _seconds(self, rates: Mapping[str, float]) -> float:
        enough_s = min(REQUESTS / sum(rates.values()), LEAD_REQUESTS / rates[self._lead])
        return max(enough_s, LEAST_ROUNDS * self._round_s)

    def _holds(self, rates: Mapping[str, float], policy: Policy) -> bool:
        arrivals = {name: Arrivals("periodic", rate) for name, rate in rates.items()}
        settings = replace(AS_THE_SERVER, policy=policy)
        world = World(self._scheduled, self._estimates, self._estimates, arrivals, self._seconds(rates), settings)
        world = replace(world, staged=self._routes)
        if cores_needed(world) > self._cores:
            return False
        outcome = simulate(replace(world, noise=self.noise, meter=False))
        return all(model.on_time_share >= ON_TIME for model in outcome.models.values())

    def _scheduled_models(self, entries: list[ReplicaFigures]) -> Iterator[ScheduledModel]:
        """One for each segment.

        A long deadline is cut, or a queue that grows without end would pass for the length of a simulation.
        """
        first = entries[0]
        deadline_s = min(first.deadline_ms / 1000, _host_s(entries) + LONGEST_WAIT_ROUNDS * self._round_s)
        jobs = [job for entry in entries for job in entry.jobs]
        for name in dict.fromkeys(job.model for job in jobs):
            devices = tuple(dict.fromkeys(job.device for job in jobs if job.model == name))
            yield ScheduledModel(name, devices, deadline_s, first.priority)


def _alone_per_s(entries: list[ReplicaFigures]) -> float:
    """In single runs. Each replica in turn takes what the devices of its segments have left."""
    left_ms: defaultdict[str, float] = defaultdict(lambda: 1000.0)
    total = 0.0
    for entry in entries:
        needed_ms: defaultdict[str, float] = defaultdict(float)
        for job in entry.jobs:
            needed_ms[job.device] += job.alone.mean_ms.value
        rate = min(left_ms[device] / each for device, each in needed_ms.items())
        left_ms.update({device: left_ms[device] - rate * each for device, each in needed_ms.items()})
        total += rate
    return total


def _host_s(entries: list[ReplicaFigures]) -> float:
    return max(entry.host_ms for entry in entries) / 1000


def _slowest_run_s(entry: ReplicaFigures) -> float:
    slowed_ms = (
        job.alone.mean_ms.value * (max(1.0, job.worst.slowdown.value) if job.worst else 1.0) for job in entry.jobs
    )
    return sum(slowed_ms) / 1000
