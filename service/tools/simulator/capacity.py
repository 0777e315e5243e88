"""How many streams of a model fit, by simulation."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, replace

from service.tools.simulator.routes import mean_inputs, run_s
from service.tools.simulator.simulation import simulate
from service.tools.simulator.world import World

ON_TIME_SHARE = 0.99
USABLE_CORE_SHARE = 0.85  # HTTP and the system need the rest
ASSUMED_CORES = 8
_TRIAL_S = 10.0
_TRIAL_REQUESTS = 20_000


@dataclass(frozen=True)
class Fit:
    streams: int
    unserved: tuple[str, ...]  # the models that one more stream would leave short
    out_of_cores: bool  # or the CPU would run out first


def with_streams(world: World, model: str, streams: int) -> World:
    return replace(world, arrivals={**world.arrivals, model: replace(world.arrivals[model], streams=streams)})


def cores_needed(world: World) -> float:
    """To prepare and finish every request, and to run those of a CPU lane on one core. The simulation has no CPU."""
    total = 0.0
    for name, route in world.routes.items():
        arrivals = world.arrivals[name]
        for stage, (model, inputs) in enumerate(mean_inputs(route)):
            each_s = statistics.mean(
                (cost.each_crop_s if stage in route.counts else cost.prepare_s)
                + cost.finish_s
                + cost.run_s * replica.device.startswith("cpu")
                for replica, cost in world.truth.solo.items()
                if replica.model == model
            )
            total += arrivals.per_second * arrivals.streams * inputs * each_s
    return total


def most_streams(world: World, model: str, cores: int = ASSUMED_CORES, served: Collection[str] | None = None) -> Fit:
    """The most streams of `model` at which the CPU keeps up and 99% of each model's requests are on time.

    The rest of the load stays as it is. `served` names the models that count, if not all do.
    """

    def attempt(streams: int) -> Fit:
        trial = with_streams(world, model, streams)
        if cores_needed(trial) > USABLE_CORE_SHARE * cores:
            return Fit(streams, (), out_of_cores=True)
        results = simulate(_shortened(trial)).models
        names = [name for name in served or results if results[name].on_time_share < ON_TIME_SHARE]
        return Fit(streams, tuple(names), out_of_cores=False)

    firsts = [cost for replica, cost in world.truth.solo.items() if replica.model == world.routes[model].model]
    capacity = sum(cost.max_batch / run_s(cost, cost.max_batch) for cost in firsts)
    fastest = max([1.0, *(factor for change in world.changes for factor in change.speed.values())])
    beyond_devices = int(capacity * fastest / (world.arrivals[model].per_second * ON_TIME_SHARE)) + 1
    fitting, too_many = 0, Fit(beyond_devices, (model,), out_of_cores=False)
    while too_many.streams - fitting > 1:
        tried = attempt((fitting + too_many.streams) // 2)
        if tried.unserved or tried.out_of_cores:
            too_many = tried
        else:
            fitting = tried.streams
    return replace(too_many, streams=fitting)


def _shortened(world: World) -> World:
    """A steady world shows its verdict soon, once its queues have had time to fill."""
    if world.changes:
        return world
    deadline_s = max(route.deadline_s for route in world.routes.values())
    rate = sum(arrivals.per_second * arrivals.streams for arrivals in world.arrivals.values())
    return replace(world, seconds=min(world.seconds, max(_TRIAL_S, 100 * deadline_s, _TRIAL_REQUESTS / rate)))
