"""Seeded random workloads for the scheduler, and how its result on one is judged against the simpler policies'."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from service.admission.interface import CostEstimates, Replica, ScheduledModel, SoloCost
from service.tools.simulator.simulation import simulate
from service.tools.simulator.world import Arrivals, World

BASELINES = ("deadline", "turns", "fifo")
TOP_REQUESTS, LEAST_REQUESTS, MOST_REQUESTS = 400, 1500, 5000  # a point of the top priority is then a few requests


def _log_uniform(chance, low, high):
    return math.exp(chance.uniform(math.log(low), math.log(high)))


def workload(seed, *, most_slowdown=None):
    chance = random.Random(f"workload {seed}")
    cores = chance.choice([("dla:0",), ("dla:0", "dla:1")])
    places = [cores, ("gpu",), ("gpu",), *((core,) for core in cores), (*cores, "gpu")]
    devices = [cores, ("gpu",), *(chance.choice(places) for _ in range(chance.randint(0, 2)))]
    levels = chance.randint(1, min(3, len(devices)))
    priorities = [*range(1, levels + 1), *(chance.randint(1, levels) for _ in range(len(devices) - levels))]
    chance.shuffle(priorities)
    sharing = Counter(device for lanes in devices for device in lanes)

    models, solo, arrivals = [], {}, {}
    for name, lanes, priority in zip("abcd", devices, priorities, strict=False):
        run_s = _log_uniform(chance, 0.001, 0.030)
        prepare_s, finish_s = min(chance.uniform(0.0005, 0.006), 2 * run_s), chance.uniform(0.0002, 0.001)
        allowance = chance.uniform(1.2, 2) if chance.random() < 0.5 else chance.uniform(3, 12)
        models.append(ScheduledModel(name, lanes, allowance * (prepare_s + run_s + finish_s), priority))
        cost = SoloCost(run_s, chance.uniform(10, 50), prepare_s, finish_s=finish_s)
        solo.update({Replica(name, lane): cost for lane in lanes})
        # The load is that of its lanes, if all the models there had the same.
        rate = _log_uniform(chance, 0.2, 3) * sum(1 / sharing[lane] for lane in lanes) / run_s
        arrivals[name] = _arrivals(chance, rate)

    drawn = chance.choice([1, 1.2, 1.5, 2])
    factors = {pair: chance.uniform(1, most_slowdown or drawn) for pair in itertools.product(arrivals, repeat=2)}
    slowdowns = {
        (victim, frozenset([other])): factors[victim.model, other.model]
        for victim, other in itertools.permutations(solo, 2)
        if victim.device != other.device
    }
    rates = [arrivals[model.name].per_second * arrivals[model.name].streams for model in models]
    top_rate = sum(rate for rate, model in zip(rates, models, strict=True) if model.priority == 1)
    seconds = min(max(TOP_REQUESTS / top_rate, LEAST_REQUESTS / sum(rates)), MOST_REQUESTS / sum(rates))
    truth = CostEstimates(solo, 150, slowdowns)
    return World(models, truth, truth, arrivals, seconds, seed=seed, noise=0.01, host_noise=0.05)


def _arrivals(chance, rate):
    kind = chance.choice(["periodic", "periodic", "poisson", "bursts"])
    if kind != "periodic":
        return Arrivals(kind, rate, burst=chance.randint(2, 8))
    streams = min(max(1, round(rate / chance.choice([10, 15, 30, 60]))), 16)
    drift, jitter_ms = chance.choice([0.0001, 0.005]), chance.uniform(0, 1)
    return Arrivals(kind, rate / streams, streams, phases="random", drift=drift, jitter_ms=jitter_ms)


class Score(NamedTuple):
    top: float  # the share of the top priority's requests that are on time
    rest: int  # the other requests that are on time
    admitted: int
    late: int  # with the dropped


def score(world, policy):
    results = simulate(replace(world, settings=replace(world.settings, policy=policy))).models
    top = [results[model.name] for model in world.models if model.priority == 1]
    on_time, late = (sum(getattr(each, key) for each in results.values()) for key in ("on_time", "late"))
    top_on_time = sum(each.on_time for each in top)
    return Score(top_on_time / max(1, sum(each.offered for each in top)), on_time - top_on_time, on_time + late, late)


def shortfalls(ours, baselines):
    """Where a baseline does better. One protects the top priority as well if it is within a point of ours."""
    found = []
    for policy, theirs in baselines.items():
        if theirs.top > ours.top + 0.01:
            found.append(f"the top priority has {ours.top:.1%} on time, and {theirs.top:.1%} under {policy}")
        elif theirs.top >= ours.top - 0.01 and ours.rest < (0.9 if policy == "fifo" else 0.95) * theirs.rest:
            found.append(f"the rest have {ours.rest} on time, and {theirs.rest} under {policy}")
    return found
