"""What follows from a profile: the worst co-runners, the curves, and the part that DRAM plays."""

from typing import Literal, TypeVar

import numpy as np
from pydantic import Field

from service.admission.priors import SlowdownPriors
from service.models.profiles import Batch, Interval, Part, Profile, ReplicaProfile, Slowed, Together, UnderLoad
from service.models.stages import segment_name
from service.tools.profiler.chains import PipelineTimes, pipeline_times
from service.tools.profiler.intervals import rounded
from service.tools.report.evidence import dram_share, is_noisy, verdict, was_throttled

Basis = Literal["measured", "estimated", "simulated"]
AnySlowed = TypeVar("AnySlowed", bound=Slowed)

WORTH_ACTING = 1.05  # a slowdown, or a gain in rate
CURVE_POINTS = 41


def display_name(label: str, labels: list[str]) -> str:
    """The model's name, with the device only where the model is on several. A first segment is called one."""
    model, _, device = label.rpartition("@")
    models = [other.rpartition("@")[0] for other in labels]
    is_first = device.startswith("dla") and any(other.startswith(segment_prefix(model)) for other in models)
    name = segment_name(model, 0) if is_first else model
    return name if models.count(model) == 1 else f"{name} on {device}"


def segment_prefix(model: str) -> str:
    return segment_name(model, 0).removesuffix("1)")


class Cause(Part):
    """Of the slowdown beside the worst co-runners. Estimated, by reading their demand off the load points."""

    others_gbps: float
    dram_share: float
    at_least: bool  # they draw more than the heaviest load did, so the share is a lower bound


class ReplicaFigures(ReplicaProfile):
    name: str
    own_memory: bool  # its device does not draw on the memory that the loads and the peak are about
    together: tuple[Together, ...]
    worst: Together | None  # the largest slowdown, and one beyond noise if there is any
    loads: tuple[UnderLoad, ...]  # ascending
    control: Slowed | None
    curve: tuple[tuple[float, float], ...]  # outside GB/s and slowdown, fitted, with the control's part
    load_dram_share: float | None  # of the slowdown at the heaviest load; None if there is none, or no telling
    cause: Cause | None
    cause_unknown: Literal["noise", "throttling"] | None = None  # why a slowdown with loads and a control has no cause
    later: tuple["ReplicaFigures", ...] = Field((), exclude=True)  # the segments that follow a model's first

    @property
    def harmed(self) -> Together | None:
        return self.worst if self.worst and verdict(self.worst) == "slower" else None

    @property
    def unclear(self) -> list[Together]:
        return [mix for mix in self.together if verdict(mix) == "unclear"]

    @property
    def runs_per_s(self) -> float:
        return 1000 / self.alone.mean_ms.value

    @property
    def demand_basis(self) -> Basis:
        return "measured" if self.demand_source == "counter" else "estimated"

    @property
    def title(self) -> str:
        return segment_name(self.model, 0) if self.later else self.model

    @property
    def request_name(self) -> str:
        return self.name.replace(self.title, self.model, 1)

    @property
    def jobs(self) -> tuple["ReplicaFigures", ...]:
        """Of a request that begins here."""
        return (self, *self.later)

    @property
    def host_ms(self) -> float:
        return sum(job.prepare_ms + job.finish_ms for job in self.jobs)

    @property
    def together_p99_ms(self) -> float:
        return max(self.alone_p99_ms, self.harmed.timing.p99_ms.value if self.harmed else 0.0)

    @property
    def alone_latency_ms(self) -> float:
        """Of a request with each run at its 99th percentile, and no wait."""
        return self.host_ms + sum(job.alone_p99_ms for job in self.jobs)

    @property
    def together_latency_ms(self) -> float:
        return self.host_ms + sum(job.together_p99_ms for job in self.jobs)

    @property
    def longest_run_ms(self) -> float:
        """For which it can keep its device from another model."""
        return max((self.together_p99_ms, *(batch.timing.p99_ms.value for batch in self.batches)))

    def batch_gain(self, batch: Batch) -> float:
        return batch.inputs_per_s / self.runs_per_s


class MixThroughput(Part):
    """Replicas that ran back to back at once."""

    labels: tuple[str, ...]
    work: float  # the sum of their speeds; taking turns gives 1
    runs_per_s: float  # of all of them
    noisy: bool


class Figures(Part):
    profile: Profile
    replicas: tuple[ReplicaFigures, ...]
    mixes: tuple[MixThroughput, ...]
    fullest_mix: MixThroughput | None  # the largest set that ran together; of several, the one that did least
    peak_gbps: float  # the profile's, or a load that was above it
    drawing: tuple[str, ...]  # the hungriest replica of each device that draws on the shared memory
    demand_gbps: float  # of those, summed
    pipelines: tuple[PipelineTimes, ...] = ()

    @property
    def requests(self) -> list[ReplicaFigures]:
        """The replicas at which a request begins."""
        return [entry for entry in self.replicas if not entry.segment_of]

    def __getitem__(self, label: str) -> ReplicaFigures:
        return next(entry for entry in self.replicas if entry.label == label)

    def names(self, labels: tuple[str, ...]) -> list[str]:
        return [self[label].name for label in labels]

    def mates(self, entry: ReplicaFigures) -> list[ReplicaFigures]:
        """The other models on its device."""
        return [x for x in self.replicas if x.device == entry.device and x.whole_model != entry.whole_model]

    def mix(self, victim: str, beside: tuple[str, ...]) -> Together | None:
        return next((mix for mix in self[victim].together if set(mix.beside) == set(beside)), None)

    def busy_latency_ms(self, entry: ReplicaFigures) -> float:
        """With a wait before each run for one of another model on the same device, which nothing can interrupt."""
        waits = (max((mate.longest_run_ms for mate in self.mates(job)), default=0.0) for job in entry.jobs)
        return entry.together_latency_ms + sum(waits)

    @property
    def victims(self) -> list[tuple[ReplicaFigures, Together]]:
        """Those that others slow beyond noise, the worst first."""
        pairs = [(entry, entry.harmed) for entry in self.replicas if entry.harmed]
        return sorted(pairs, key=lambda pair: -pair[1].slowdown.value)

    @property
    def demand_basis(self) -> Basis:
        return "measured" if all(self[label].demand_basis == "measured" for label in self.drawing) else "estimated"

    @property
    def is_noisy(self) -> bool:
        return any(is_noisy(mix) for entry in self.replicas for mix in entry.together)

    @property
    def peak_basis(self) -> Basis:
        return "estimated" if self.profile.peak.source == "assumed" else "measured"


def work_out(profile: Profile) -> Figures:
    priors = SlowdownPriors(profile.estimates())
    by_demand = sorted(profile.replicas, key=lambda entry: entry.demand_gbps)
    hungriest = {entry.device: entry for entry in by_demand if not _has_own_memory(profile, entry)}
    drawing = [entry for entry in profile.replicas if hungriest.get(entry.device) is entry]
    own = {entry.label: _replica_figures(profile, entry, priors) for entry in profile.replicas}
    replicas = tuple(
        entry.model_copy(update={"later": tuple(own[each.label] for each in profile.later_segments(entry))})
        for entry in own.values()
    )
    mixes = _mixes(replicas)
    return Figures(
        profile=profile,
        replicas=replicas,
        mixes=mixes,
        fullest_mix=min(mixes, key=lambda mix: (-len(mix.labels), mix.work), default=None),
        peak_gbps=max([profile.peak.gbps, *(load.outside_gbps for load in profile.loads)]),
        drawing=tuple(entry.label for entry in drawing),
        demand_gbps=rounded(sum(entry.demand_gbps for entry in drawing)),
        pipelines=tuple(pipeline_times(profile, pipeline) for pipeline in profile.pipelines),
    )


def _has_own_memory(profile: Profile, entry: ReplicaProfile) -> bool:
    """A whole graphics card, beside a load from the CPU. Parts of one card, such as "gpu:16sm", share its memory."""
    return entry.device == "gpu" and not profile.board.is_jetson and not entry.stand_in


def _replica_figures(profile: Profile, entry: ReplicaProfile, priors: SlowdownPriors) -> ReplicaFigures:
    def own(measured: tuple[AnySlowed, ...]) -> list[AnySlowed]:
        return [_paired(slowed, entry) for slowed in measured if slowed.victim == entry.label]

    together = tuple(mix for mix in own(profile.together) if mix.beside)
    worst = max(together, key=lambda mix: (verdict(mix) == "slower", mix.slowdown.value), default=None)
    loads = sorted(own(profile.loads), key=lambda load: load.outside_gbps)
    control = next(iter(own(profile.controls)), None)
    base = max(1.0, control.slowdown.value) if control else 1.0
    fitted = priors.curve(entry.replica)
    steps = np.linspace(0, loads[-1].outside_gbps, CURVE_POINTS).tolist() if loads and loads[-1].outside_gbps else []
    load_dram_share = cause = None
    cause_unknown: Literal["noise", "throttling"] | None = None
    if loads and control:
        throttled = was_throttled(entry.alone, control.timing, *(load.timing for load in loads))
        if verdict(loads[-1]) == "slower" and not throttled:
            load_dram_share = dram_share(loads[-1].slowdown, loads[-1].outside_gbps, loads, control)
        others = [other for other in profile.replicas if worst and other.label in worst.beside]
        if worst and verdict(worst) == "slower" and not any(_has_own_memory(profile, x) for x in (entry, *others)):
            if throttled or was_throttled(worst.timing):
                cause_unknown = "throttling"
            elif not (cause := _cause(worst, sum(other.demand_gbps for other in others), loads, control)):
                cause_unknown = "noise"
    return ReplicaFigures(
        **dict(entry),
        name=display_name(entry.label, [other.label for other in profile.replicas]),
        own_memory=_has_own_memory(profile, entry),
        together=together,
        worst=worst,
        loads=tuple(loads),
        control=control,
        curve=tuple((rounded(gbps), rounded(base * fitted.slowdown(entry.demand_gbps, gbps))) for gbps in steps),
        load_dram_share=load_dram_share,
        cause=cause,
        cause_unknown=cause_unknown,
    )


def _paired(slowed: AnySlowed, entry: ReplicaProfile) -> AnySlowed:
    """With the mean that its slowdown stands for. Release 0.1.0 pooled all runs, which favours the quick repeats."""
    mean = slowed.timing.mean_ms
    factor = entry.alone.mean_ms.value * slowed.slowdown.value / mean.value
    paired = Interval(**{end: rounded(factor * milliseconds) for end, milliseconds in mean})
    return slowed.model_copy(update={"timing": slowed.timing.model_copy(update={"mean_ms": paired})})


def _cause(mix: Together, others_gbps: float, loads: list[UnderLoad], control: Slowed) -> Cause | None:
    share = dram_share(mix.slowdown, others_gbps, loads, control)
    if share is None:
        return None
    at_least = share < 1 and others_gbps > loads[-1].outside_gbps
    return Cause(others_gbps=rounded(others_gbps), dram_share=share, at_least=at_least)


def _mixes(replicas: tuple[ReplicaFigures, ...]) -> tuple[MixThroughput, ...]:
    members: dict[tuple[str, ...], list[Together]] = {}
    for mix in (mix for entry in replicas for mix in entry.together):
        labels = tuple(entry.label for entry in replicas if entry.label in (mix.victim, *mix.beside))
        members.setdefault(labels, []).append(mix)
    return tuple(
        MixThroughput(
            labels=labels,
            work=rounded(sum(1 / mix.slowdown.value for mix in mixes)),
            runs_per_s=rounded(sum(1000 / mix.timing.mean_ms.value for mix in mixes)),
            noisy=any(map(is_noisy, mixes)),
        )
        for labels, mixes in members.items()
        if len(mixes) == len(labels) > 1
    )
