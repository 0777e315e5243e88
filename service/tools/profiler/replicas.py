"""From what each device's process timed in its warm-up to the replicas that are profiled. A segment is one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from engines.core.plan import DEVICE_GRAPH_FILE
from engines.tasks.warm_up import StageTimes
from service.admission.interface import Replica, deadline_of
from service.models.estimates import host_bytes
from service.models.placement import Placement
from service.models.stages import times_by_segment, with_segments
from service.tools.profiler.executors import LoadedReplica

_SHARE_OF_FP32 = {"fp32": 1, "fp16": 0.5, "int8": 0.25}


class WarmUp(NamedTuple):
    """Of one engine."""

    times: StageTimes
    crop_s: float | None
    batch_sizes: tuple[int, ...]  # above one
    hardware: str
    stand_in: bool
    frame_s: tuple[tuple[float, float], ...] = ()  # preparing a camera's frame, by megapixels


def describe_replicas(placements: Sequence[Placement], warm_ups: Mapping[Replica, WarmUp]) -> list[LoadedReplica]:
    times = times_by_segment(placements, {replica: each.times for replica, each in warm_ups.items()})
    solo_s: dict[str, float] = {}
    for whole in placements:
        run_s = sum(times[each.replica].run_s for each in with_segments([whole]))
        solo_s[whole.name] = max(run_s, solo_s.get(whole.name, 0.0))

    def describe(placed: Placement) -> LoadedReplica:
        whole, artifact, own = placed.whole or placed, placed.artifact, times[placed.replica]
        engine = warm_ups.get(placed.replica) or warm_ups[whole.replica]
        graph_bytes = (artifact.folder / DEVICE_GRAPH_FILE).stat().st_size if engine.batch_sizes else 0
        return LoadedReplica(
            model=placed.name,
            device=str(placed.device),
            hardware=engine.hardware,
            stand_in=engine.stand_in,
            engine_key=artifact.key,
            precision=artifact.plan.precision,
            run_s=own.run_s,
            traffic_bytes=placed.traffic_bytes,
            deadline_ms=1000 * deadline_of(placed.config.deadline_ms, solo_s[whole.name]),
            priority=placed.config.priority,
            prepare_s=own.prepare_s,
            finish_s=own.finish_s,
            megapixels=own.megapixels,
            host_bytes=0.0 if placed.segment else host_bytes(artifact.plan, own.megapixels),
            crop_s=None if placed.segment else engine.crop_s,
            frame_s=() if placed.segment else engine.frame_s,
            batch_s=tuple((size, own.batch_s[size - 1]) for size in engine.batch_sizes),
            weight_bytes=graph_bytes * _SHARE_OF_FP32[artifact.plan.precision],
            segment_of=whole.name if placed.segment else None,
        )

    return [describe(placed) for placed in with_segments(placements)]
