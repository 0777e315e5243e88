"""Seeded random workloads for the scheduler, and how its result on one is judged against the simpler policies'."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from service.admission.interface import CostEstimates, Replica, ScheduledModel, SoloCost
from service.models.stages import segment_name
from service.tools.simulator.routes import Crops, lone_s, owner_of, route_of, run_s
from service.tools.simulator.simulation import simulate
from service.tools.simulator.world import Arrivals, CropCounts, World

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


def staged_workload(seed):
    """The workload of that seed with at least one pipeline, and perhaps segments, batches and the server's cameras."""
    world, chance = workload(seed), random.Random(f"stages {seed}")
    solo, arrivals, routes = dict(world.truth.solo), dict(world.arrivals), []
    cores = next(model.devices for model in world.models if model.name == "a")
    surely = chance.choice(world.models)
    for model in world.models:
        whole = solo[Replica(model.name, model.devices[0])]
        if "gpu" in model.devices and chance.random() < 0.5:
            solo[Replica(model.name, "gpu")] = _batching(chance, whole)
        if "gpu" not in model.devices and chance.random() < 0.35:
            solo.update(_segments(chance, model, whole))
        count = chance.choice([1, 1, 1, 2]) if model is surely or chance.random() < 0.25 else 0
        crops = [_crops(chance, f"{model.name}{n}", whole.run_s / count, cores, solo) for n in range(count)]
        route = route_of(model.name, model.name, crops, solo, model.deadline_s, model.priority)
        # It keeps its allowance over a lone request's time, and no stage gets more load than its model had.
        allowance = model.deadline_s / (whole.prepare_s + whole.run_s + whole.finish_s)
        routes.append(replace(route, deadline_s=allowance * lone_s(route, solo)))
        crops_s = sum(run_s(_cost(each.model, solo), min(each.counts.mean, each.most)) for each in crops)
        each = arrivals[model.name]
        cameras = each.kind == "periodic" and chance.random() < 0.5
        arrivals[model.name] = replace(
            each, per_second=each.per_second / max(1, crops_s / whole.run_s), cameras=cameras
        )

    known = {(victim.model, other.model): factor for (victim, (other,)), factor in world.truth.slowdowns.items()}
    most, slowdowns = max(known.values()), {}
    for victim, other in itertools.permutations(solo, 2):
        if victim.device != other.device:
            pair = owner_of(victim.model), owner_of(other.model)
            slowdowns[victim, frozenset([other])] = known.setdefault(pair, chance.uniform(1, most))
    terms = {route.name: (route.deadline_s, route.priority) for route in routes}
    models = [
        ScheduledModel(name, tuple(r.device for r in solo if r.model == name), *terms.get(owner_of(name), (1, 2)))
        for name in dict.fromkeys(replica.model for replica in solo)
    ]
    truth = CostEstimates(solo, 150, slowdowns)
    return replace(world, models=models, truth=truth, estimates=truth, arrivals=arrivals, staged=routes)


def _batching(chance, cost):
    further = chance.uniform(0.15, 0.8)  # of a single run, for each further input
    return replace(cost, batch_s=tuple(cost.run_s * (1 + further * n) for n in range(chance.choice([4, 8, 16]))))


def _segments(chance, model, whole):
    """Two or three on the DLA, with the CPU between them, and sometimes the GPU."""
    weights = [chance.uniform(1, 4) for _ in range(chance.choice([2, 2, 3]))]
    parts = [(model.devices, whole.run_s * weight / sum(weights)) for weight in weights]
    if chance.random() < 0.25:
        parts.insert(1, (("gpu",), whole.run_s * chance.uniform(0.05, 0.3)))
    segments = {}
    for index, (lanes, seconds) in enumerate(parts):
        prepare_s = whole.run_s * chance.uniform(0.05, 0.5) if index else whole.prepare_s
        cost = SoloCost(seconds, whole.demand_gbps, prepare_s, finish_s=whole.finish_s * (index == len(parts) - 1))
        name = segment_name(model.name, index) if index else model.name
        segments.update({Replica(name, lane): cost for lane in lanes})
    return segments


def _crops(chance, name, detector_s, cores, solo):
    counts = CropCounts(_log_uniform(chance, 0.5, 8), chance.choice(["fixed", "poisson", "poisson", "crowds"]))
    each_s = detector_s * _log_uniform(chance, 0.2, 2) / max(1, counts.mean)
    crop_s = min(chance.uniform(0.0001, 0.0004), 2 * each_s)
    cost = SoloCost(each_s, chance.uniform(10, 50), finish_s=chance.uniform(0.0001, 0.0004), crop_s=crop_s)
    if chance.random() < 0.25:
        solo.update({Replica(name, core): cost for core in cores})
    else:
        solo[Replica(name, "gpu")] = _batching(chance, cost) if chance.random() < 0.7 else cost
    return Crops(name, counts, chance.choice([4, 8, 16]))


def _cost(model, solo):
    return next(cost for replica, cost in solo.items() if replica.model == model)


class Score(NamedTuple):
    """A reply that lacks crops counts as the share of them that it has, so one with none of them counts for nothing."""

    top: float  # the share of the top priority's requests that are on time
    rest: float  # the other requests that are on time
    admitted: int
    late: int  # with the dropped, at whatever stage
    crops: int = 0  # found, in the replies that were on time
    left_out: int = 0


def score(world, policy):
    results = simulate(replace(world, settings=replace(world.settings, policy=policy))).models
    top = [results[name] for name, route in world.routes.items() if route.priority == 1]
    on_time, late = (sum(getattr(each, key) for each in results.values()) for key in ("on_time", "late"))
    top_served, crops = sum(each.served for each in top), [each.crops for each in results.values()]
    return Score(
        top_served / max(1, sum(each.offered for each in top)),
        sum(each.served for each in results.values()) - top_served,
        on_time + late,
        late,
        sum(each.found for each in crops),
        sum(each.left_out for each in crops),
    )


def shortfalls(ours, baselines):
    """Where a baseline does better. One protects the top priority as well if it is within a point of ours."""
    found = []
    for policy, theirs in baselines.items():
        if theirs.top > ours.top + 0.01:
            found.append(f"the top priority has {ours.top:.1%} on time, and {theirs.top:.1%} under {policy}")
        elif theirs.top >= ours.top - 0.01 and ours.rest < (0.9 if policy == "fifo" else 0.95) * theirs.rest:
            found.append(f"the rest have {ours.rest:.0f} on time, and {theirs.rest:.0f} under {policy}")
    return found
