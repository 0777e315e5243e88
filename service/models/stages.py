"""A model's later DLA and GPU segments. Each is a job, and to the scheduler a model of its own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from engines.core.devices import Device
from engines.core.errors import AbreastError
from engines.core.plan import TensorSpec
from engines.tasks.task import own_output_specs
from engines.tasks.warm_up import StageTimes
from service.admission.interface import Replica
from service.models.placement import Placement


class LaterSegment(NamedTuple):
    name: str
    key: str
    on_gpu: bool
    inputs: Sequence[TensorSpec] = ()  # on the GPU: what crosses to its lane, and back
    outputs: Sequence[TensorSpec] = ()


def segment_name(model: str, index: int) -> str:
    return f"{model} (segment {index + 1})"


def with_segments(placements: Iterable[Placement]) -> list[Placement]:
    """Each placement, and behind it one for each later segment that a device runs. DLA cores share the GPU's."""
    replicas: dict[Replica, Placement] = {}
    for whole in placements:
        for each in (whole, *_later(whole)):
            if bool(replicas.setdefault(each.replica, each).segment) != bool(each.segment):
                raise AbreastError(f"{each.name!r} is also the name of another model's segment. Rename that model.")
    return list(replicas.values())


def later_segments(placements: Iterable[Placement]) -> tuple[LaterSegment, ...]:
    """Of one model, in order. All its replicas on the DLA have the same, and the others have none."""
    found = {}
    for each in with_segments(placements):
        if each.segment and each.device.kind == "gpu":
            plan = each.artifact.plan
            found[each.segment] = LaterSegment(each.name, each.key, True, plan.model_inputs, own_output_specs(plan))
        elif each.segment:
            found[each.segment] = LaterSegment(each.name, each.key, False)
    return tuple(found.values())


def has_own_engine(placement: Placement) -> bool:
    """A later DLA segment is loaded with its model's first."""
    return not placement.segment or placement.device.kind == "gpu"


def times_by_segment(placements: Iterable[Placement], times: Mapping[Replica, StageTimes]) -> dict[Replica, StageTimes]:
    """From the times of each engine. The CPU's part before a segment prepares it, and the last one has the finish."""
    divided = dict(times)
    for whole in placements:
        if later := _later(whole):
            own = times[whole.replica]
            divided[whole.replica] = own._replace(finish_s=0.0, later=())
            on_dla = [each for each in later if not has_own_engine(each)]
            for each, (prepare_s, run_s) in zip(on_dla, own.later, strict=True):
                divided[each.replica] = StageTimes(prepare_s, run_s, 0.0, 0.0)
            last = later[-1].replica
            divided[last] = divided[last]._replace(finish_s=own.finish_s)
    return divided


def _later(whole: Placement) -> list[Placement]:
    later = []
    for index, segment in enumerate(whole.artifact.plan.segments):
        if index and segment.device != "cpu":
            part = replace(whole, name=segment_name(whole.name, index), segment=index, whole=whole)
            if segment.device == "gpu":
                part = replace(part, device=Device("gpu"), artifact=whole.artifact.parts[index])
            later.append(part)
    return later
