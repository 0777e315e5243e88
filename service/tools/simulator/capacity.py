"""How many streams of a model fit, by simulation."""

from dataclasses import replace

from service.tools.simulator.simulation import simulate
from service.tools.simulator.world import World

ON_TIME_SHARE = 0.99
_TRIAL_S = 10.0
_TRIAL_REQUESTS = 20_000


def most_streams(world: World, model: str) -> int:
    """The most streams of `model` with which 99% of its requests are on time, the rest of the load being as it is."""
    arrivals = world.arrivals[model]
    capacity = sum(1 / cost.run_s for replica, cost in world.truth.solo.items() if replica.model == model)
    fastest = max([1.0, *(factor for change in world.changes for factor in change.speed.values())])
    fitting, too_many = 0, int(capacity * fastest / (arrivals.per_second * ON_TIME_SHARE)) + 1
    while too_many - fitting > 1:
        streams = (fitting + too_many) // 2
        trial = replace(world, arrivals={**world.arrivals, model: replace(arrivals, streams=streams)})
        if simulate(_shortened(trial, model)).models[model].on_time_share >= ON_TIME_SHARE:
            fitting = streams
        else:
            too_many = streams
    return fitting


def _shortened(world: World, model: str) -> World:
    """A steady world shows its verdict soon, once its queues have had time to fill."""
    if world.changes:
        return world
    deadline_s = next(each.deadline_s for each in world.models if each.name == model)
    rate = sum(arrivals.per_second * arrivals.streams for arrivals in world.arrivals.values())
    return replace(world, seconds=min(world.seconds, max(_TRIAL_S, 100 * deadline_s, _TRIAL_REQUESTS / rate)))
