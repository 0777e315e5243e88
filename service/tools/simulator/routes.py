"""The stages of a modelled pipeline or model, from the replicas that there are figures for."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from service.admission.interface import Replica, SoloCost, StageSpec
from service.tools.simulator.world import CropCounts, Route

_SEGMENT = re.compile(r"(.+) \(segment (\d+)\)")


class Crops(NamedTuple):
    model: str
    counts: CropCounts
    most: int


def owner_of(name: str) -> str:
    """The model of a later segment, or the name itself."""
    return found[1] if (found := _SEGMENT.fullmatch(name)) else name


def later_segments(model: str, solo: Mapping[Replica, SoloCost]) -> list[str]:
    """In order. Their numbers have gaps, where the CPU has a segment."""
    found = [each for replica in solo if (each := _SEGMENT.fullmatch(replica.model)) and each[1] == model]
    return list(dict.fromkeys(each[0] for each in sorted(found, key=lambda each: int(each[2]))))


def route_of(
    name: str, model: str, crops: Sequence[Crops], solo: Mapping[Replica, SoloCost], deadline_s: float, priority: int
) -> Route:
    """A model with its segments, and then the models of the crops with theirs."""
    stages: list[StageSpec] = []

    def add_segments(of: str) -> None:
        first, cores = len(stages), tuple(lane for lane in _lanes(of, solo) if lane.startswith("dla"))
        for segment in later_segments(of, solo):
            lane_of = first if _lanes(segment, solo)[0] in cores else None
            stages.append(StageSpec(segment, len(stages), lane_of, segment_of=first, only_on=cores))

    add_segments(model)
    detected, counts = len(stages), {}
    for each in crops:
        stages.append(StageSpec(each.model, detected, most_inputs=each.most))
        counts[len(stages)] = each.counts
        add_segments(each.model)
    return Route(name, model, deadline_s, priority, tuple(stages), counts)


def mean_inputs(route: Route) -> list[tuple[str, float]]:
    """The model of each stage, the first included, and about how many inputs it has in a request."""
    inputs = [1.0]
    for index, stage in enumerate(route.stages, 1):
        most = stage.most_inputs
        inputs.append(inputs[stage.after] if most is None else min(route.counts[index].mean, most))
    return list(zip([route.model, *(stage.model for stage in route.stages)], inputs, strict=True))


def lone_s(route: Route, solo: Mapping[Replica, SoloCost]) -> float:
    """The time of a request with the mean number of crops, with its stages one after another on idle lanes."""
    total_s = 0.0
    for stage, (model, inputs) in enumerate(mean_inputs(route)):
        cost = next(cost for replica, cost in solo.items() if replica.model == model)
        crops = min(math.ceil(inputs), cost.max_batch)
        total_s += crops * cost.each_crop_s if stage in route.counts else cost.prepare_s
        total_s += run_s(cost, inputs) + cost.finish_s
    return total_s


def run_s(cost: SoloCost, inputs: float) -> float:
    """The device's time for so many inputs, in batches that are as full as can be."""
    full, rest = divmod(math.ceil(inputs), cost.max_batch)
    return cost.run_s * (full * cost.batch_ratio(cost.max_batch) + (cost.batch_ratio(rest) if rest else 0))


def _lanes(model: str, solo: Mapping[Replica, SoloCost]) -> list[str]:
    return [replica.device for replica in solo if replica.model == model]
