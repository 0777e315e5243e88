"""Whether a site holds a number of cameras, by simulations with different phases."""

import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from service.cameras.pacer import Pacer, PacerGroup
from service.cameras.turns import spread
from service.tools.planning.senders import ModelledCamera, ModelledClient, arrivals
from service.tools.planning.site import Site, Workload
from service.tools.simulator.capacity import ON_TIME_SHARE
from service.tools.simulator.simulation import Simulation
from service.tools.simulator.world import Arrivals, Change, World

JOBS = 4000  # in all of a trial's simulations, unless the fewest have more
FEWEST_DRAWS, MOST_DRAWS = 2, 16
PERIODS = 40  # of the usual sender, in a simulation
_SETTLING_SHARE = 0.25  # of a simulation, which is not counted: the scheduler starts with wide margins
_HOST_NOISE = 0.2
_MOST_METERED_S = 120  # in a longer simulation, the readings of the memory's load would take most of the time
_GROWTH = 0.005  # of ages, as a share of the time that passes


@dataclass
class Outcome:
    """Of one workload."""

    allowed: float  # to lose in the whole trial
    lost: float = 0.0
    ages_s: list[tuple[float, float]] = field(default_factory=list)  # each result's arrival and age
    has_backlog: bool = True  # it grew in every simulation, so a longer one would lose frames


@dataclass(frozen=True)
class SiteTrial:
    short: tuple[int, ...]  # the workloads that are not served
    ages_s: dict[int, list[float]] = field(default_factory=dict)  # ascending
    busy: dict[str, float] = field(default_factory=dict)  # each device's share of the time, if it ran to its end

    @property
    def holds(self) -> bool:
        return not self.short


class _TooManyLost(Exception):
    pass


def try_cameras(site: Site, cameras: int, *, speed: float = 1.0) -> SiteTrial:
    """It ends as soon as a workload has lost too much."""
    senders, load = site.senders(cameras), site.load(cameras)
    if not senders:
        return SiteTrial(())
    seconds = _seconds(load)
    draws = round(JOBS / (seconds * sum(each.per_second * each.jobs for each in load)))
    draws = min(max(draws, FEWEST_DRAWS), MOST_DRAWS)
    counted_s = draws * seconds * (1 - _SETTLING_SHARE)
    outcomes = {
        index: Outcome((1 - ON_TIME_SHARE) * counted_s * site.workloads[index].per_second * senders.count(index))
        for index in senders
    }

    def count(index: int, arrived: float, age_s: float | None, share: float) -> None:
        if arrived >= _SETTLING_SHARE * seconds:
            outcome = outcomes[index]
            outcome.lost += 1 - share
            if age_s is not None:
                outcome.ages_s.append((arrived, age_s))
            if outcome.lost > outcome.allowed:
                raise _TooManyLost(index)

    busy: defaultdict[str, float] = defaultdict(float)
    for draw in range(draws):
        known = {index: len(outcome.ages_s) for index, outcome in outcomes.items()}
        simulation = Simulation(_world(site, cameras, seconds, speed, draw))
        _connect(simulation, site, senders, seconds, draw, count)
        try:
            result = simulation.run()
        except _TooManyLost as ending:
            return SiteTrial(ending.args)
        for device, share in result.busy.items():
            busy[device] += share / draws
        for index, outcome in outcomes.items():
            outcome.has_backlog &= _grows(outcome.ages_s[known[index] :])
    return SiteTrial(
        tuple(index for index, outcome in outcomes.items() if outcome.has_backlog),
        {index: sorted(age_s for _, age_s in outcome.ages_s) for index, outcome in outcomes.items()},
        dict(busy),
    )


def _seconds(load: list[Workload]) -> float:
    """The rarest sender gets some turns too, where that does not take too long."""
    rates = [each.per_second for each in load]
    usual_s = PERIODS / statistics.median_high([each.per_second for each in load if each.source] or rates)
    affordable_s = JOBS / FEWEST_DRAWS / sum(each.per_second * each.jobs for each in load)
    wanted_s = max(usual_s, min(4 / min(rates), affordable_s))
    return min(wanted_s, 2 * affordable_s)


def _world(site: Site, cameras: int, seconds: float, speed: float, draw: int) -> World:
    routes = [each.route for each in site.workloads]
    speeds = {replica.device: speed for replica in site.estimates.solo}
    return World(
        site.models,
        site.estimates,
        site.estimates,
        {route.name: Arrivals("periodic", 0.0) for route in routes},
        seconds,
        site.settings,
        seed=draw,
        noise=site.noise,
        host_noise=_HOST_NOISE,
        changes=[Change(0.0, speeds, site.video_gbps(cameras))],
        meter=seconds <= _MOST_METERED_S,
        staged=routes,
    )


def _connect(
    simulation: Simulation, site: Site, senders: list[int], seconds: float, draw: int, count: Callable[..., None]
) -> None:
    group, devices = PacerGroup(), {model.name: model.devices for model in site.models}
    named = {str(number): site.workloads[index] for number, index in enumerate(senders)}
    turns = spread(
        {name: 1 / each.per_second for name, each in named.items() if each.source and each.source.takes_turns}
    )
    for (name, workload), index in zip(named.items(), senders, strict=True):
        delay_s = workload.jobs * site.front_s + (workload.source.decode_s if workload.source else 0.0)
        terms = simulation, workload, delay_s, partial(count, index)
        if workload.source is None:
            sender = ModelledClient(*terms)
        else:
            pacer = Pacer(group)
            pacer.configure(workload.route.priority, devices[workload.route.model])
            sender = ModelledCamera(*terms, name, pacer)
        chance = random.Random(f"{draw} {name if workload.source else workload.route.name}")
        sender.send(arrivals(workload, turns.get(name, 0.0), seconds, chance))


def _grows(ages_s: list[tuple[float, float]]) -> bool:
    if len({arrived for arrived, _ in ages_s}) < PERIODS / 4:
        return False
    return statistics.linear_regression(*zip(*ages_s, strict=True)).slope > _GROWTH
