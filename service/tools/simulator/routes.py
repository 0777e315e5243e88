"""The stages of a modelled pipeline or model, from the replicas that there are figures for."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from service.admission.interface import Replica, SoloCost, StageSpec
from service.tools.simulator.world import CropCounts, Route


class Crops(NamedTuple):
    model: str
    counts: CropCounts
    most: int


def segment_name(model: str, index: int) -> str:
    """What the scheduler calls a model's segment. The first has the index 0, and the model's own name."""
    return f"{model} (segment {index + 1})" if index else model


def segments_of(model: str, solo: Mapping[Replica, SoloCost]) -> list[str]:
    names = {replica.model for replica in solo}
    return list(itertools.takewhile(names.__contains__, (segment_name(model, index) for index in itertools.count())))


def route_of(
    name: str, model: str, crops: Sequence[Crops], solo: Mapping[Replica, SoloCost], deadline_s: float, priority: int
) -> Route:
    """A model with its segments, and then the models of the crops with theirs."""
    stages: list[StageSpec] = []

    def add_segments(of: str) -> None:
        first, cores = len(stages), tuple(lane for lane in _lanes(of, solo) if lane.startswith("dla"))
        for segment in segments_of(of, solo)[1:]:
            lane_of = first if _lanes(segment, solo)[0] in cores else None
            stages.append(StageSpec(segment, len(stages), lane_of, segment_of=first, only_on=cores))

    add_segments(model)
    detected, counts = len(stages), {}
    for each in crops:
        stages.append(StageSpec(each.model, detected, most_inputs=each.most))
        counts[len(stages)] = each.counts
        add_segments(each.model)
    return Route(name, model, deadline_s, priority, tuple(stages), counts)


def mean_inputs(route: Route) -> list[float]:
    """Of each stage, the first included."""
    inputs = [1.0]
    for index, stage in enumerate(route.stages, 1):
        most = stage.most_inputs
        inputs.append(inputs[stage.after] if most is None else min(route.counts[index].mean, most))
    return inputs


def run_s(cost: SoloCost, inputs: float) -> float:
    """The device's time for so many inputs, in batches that are as full as can be."""
    full, rest = divmod(math.ceil(inputs), cost.max_batch)
    return cost.run_s * (full * cost.batch_ratio(cost.max_batch) + (cost.batch_ratio(rest) if rest else 0))


def _lanes(model: str, solo: Mapping[Replica, SoloCost]) -> list[str]:
    return [replica.device for replica in solo if replica.model == model]
