"""What a request of several jobs takes by a profile: a model in segments, or a pipeline. Nothing else is running."""

from service.models.profiles import Part, PipelineProfile, Profile, ReplicaProfile
from service.tools.profiler.intervals import rounded


class Stage(Part):
    """A model's part in a pipeline's request, with all its segments. Runs count with their p99."""

    model: str
    device: str  # of its fastest replica
    inputs: int
    runs: int
    prepare_ms: float  # on one core, as is the finish
    run_ms: float
    finish_ms: float
    total_ms: float


class PipelineTimes(Part):
    """Estimated."""

    name: str
    stages: tuple[Stage, ...]  # the detector's, then those of the crops
    least_ms: float  # the detector, and then the device whose crops take longest
    least_with_one_crop_ms: float
    deadline_ms: float | None


def pipeline_times(profile: Profile, pipeline: PipelineProfile) -> PipelineTimes:
    detector = _fastest(profile, pipeline.detector, None)
    typical = [_fastest(profile, model, count) for model, count in pipeline.crops.items()]
    return PipelineTimes(
        name=pipeline.name,
        stages=(detector, *typical),
        least_ms=_least_ms(detector, typical),
        least_with_one_crop_ms=_least_ms(detector, [_fastest(profile, model, 1) for model in pipeline.crops]),
        deadline_ms=pipeline.deadline_ms,
    )


def _least_ms(detector: Stage, crops: list[Stage]) -> float:
    on_device = (sum(other.total_ms for other in crops if other.device == stage.device) for stage in crops)
    return rounded(detector.total_ms + max(on_device, default=0.0))


def _fastest(profile: Profile, model: str, crops: int | None) -> Stage:
    stages = (_stage(profile, entry, crops) for entry in profile.replicas if entry.model == model)
    return min(stages, key=lambda stage: stage.total_ms)


def _stage(profile: Profile, first: ReplicaProfile, crops: int | None) -> Stage:
    """Of the whole image where `crops` is None."""
    inputs, later = crops or 1, profile.later_segments(first)
    runs_ms = [each for entry in (first, *later) for each in _runs_ms(entry, inputs)]
    first_ms = first.crop_ms if crops and first.crop_ms is not None else first.prepare_ms
    prepare_ms = inputs * (first_ms + sum(entry.prepare_ms for entry in later))
    finish_ms = inputs * sum(entry.finish_ms for entry in (first, *later))
    return Stage(
        model=first.model,
        device=first.device,
        inputs=inputs,
        runs=len(runs_ms),
        prepare_ms=rounded(prepare_ms),
        run_ms=rounded(sum(runs_ms)),
        finish_ms=rounded(finish_ms),
        total_ms=rounded(prepare_ms + sum(runs_ms) + finish_ms),
    )


def _runs_ms(entry: ReplicaProfile, inputs: int) -> list[float]:
    """In batches that are as full as can be."""
    p99_ms = {1: entry.alone_p99_ms} | {batch.inputs: batch.timing.p99_ms.value for batch in entry.batches}
    full, rest = divmod(inputs, max(p99_ms))
    return [p99_ms[max(p99_ms)]] * full + [p99_ms[min(size for size in p99_ms if size >= rest)]] * bool(rest)
