"""What follows from a profile: the worst co-runners, the curves, and the part that DRAM plays."""

from typing import Literal

import numpy as np

from service.admission.priors import SlowdownPriors
from service.models.profiles import Interval, Part, Profile, ReplicaProfile, Slowed, Together, UnderLoad
from service.tools.profiler.intervals import rounded

Basis = Literal["measured", "estimated", "simulated"]

# An interval can be narrower than the drift between two profiles, so a smaller change is never trusted.
LEAST_CHANGE = 1.01
WORTH_ACTING = 1.05  # a slowdown, or a gain in rate
CURVE_POINTS = 41


def is_slower(slowdown: Interval) -> bool:
    return slowdown.low > 1 and slowdown.value >= LEAST_CHANGE


def is_faster(slowdown: Interval) -> bool:
    return slowdown.high < 1 and slowdown.value <= 1 / LEAST_CHANGE


def display_name(label: str, labels: list[str]) -> str:
    """The model's name, with the device only where the model is on several."""
    model, _, device = label.rpartition("@")
    return model if sum(other.rpartition("@")[0] == model for other in labels) == 1 else f"{model} on {device}"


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
    load_dram_share: float | None  # of the slowdown at the heaviest load; None if there is none, or no control
    cause: Cause | None

    @property
    def harmed(self) -> Together | None:
        return self.worst if self.worst and is_slower(self.worst.slowdown) else None

    @property
    def demand_basis(self) -> Basis:
        return "measured" if self.demand_source == "counter" else "estimated"

    @property
    def alone_latency_ms(self) -> float:
        """Of a request at the 99th percentile, with no wait."""
        return self.prepare_ms + max(self.alone.p99_ms.value, self.paced.p99_ms.value) + self.finish_ms

    @property
    def together_latency_ms(self) -> float:
        run_ms = self.harmed.timing.p99_ms.value if self.harmed else 0.0
        return max(self.alone_latency_ms, self.prepare_ms + run_ms + self.finish_ms)


class MixThroughput(Part):
    """Replicas that ran back to back at once."""

    labels: tuple[str, ...]
    work: float  # the sum of their speeds; taking turns gives 1


class Figures(Part):
    profile: Profile
    replicas: tuple[ReplicaFigures, ...]
    fullest_mix: MixThroughput | None
    drawing: tuple[str, ...]  # the hungriest replica of each device that draws on the shared memory
    demand_gbps: float  # of those, summed

    def __getitem__(self, label: str) -> ReplicaFigures:
        return next(entry for entry in self.replicas if entry.label == label)

    def names(self, labels: tuple[str, ...]) -> list[str]:
        return [self[label].name for label in labels]

    def mates(self, entry: ReplicaFigures) -> list[ReplicaFigures]:
        """The other models on its device."""
        return [other for other in self.replicas if other.device == entry.device and other is not entry]

    def slowdown(self, victim: str, beside: tuple[str, ...]) -> Interval | None:
        return next((mix.slowdown for mix in self[victim].together if set(mix.beside) == set(beside)), None)

    @property
    def victims(self) -> list[tuple[ReplicaFigures, Together]]:
        """Those that others slow beyond noise, the worst first."""
        pairs = [(entry, entry.harmed) for entry in self.replicas if entry.harmed]
        return sorted(pairs, key=lambda pair: -pair[1].slowdown.value)

    @property
    def demand_basis(self) -> Basis:
        return "measured" if all(self[label].demand_basis == "measured" for label in self.drawing) else "estimated"

    @property
    def peak_basis(self) -> Basis:
        return "estimated" if self.profile.peak.source == "assumed" else "measured"


def work_out(profile: Profile) -> Figures:
    priors = SlowdownPriors(profile.estimates())
    by_demand = sorted(profile.replicas, key=lambda entry: entry.demand_gbps)
    hungriest = {entry.device: entry for entry in by_demand if not _has_own_memory(profile, entry)}
    drawing = [entry for entry in profile.replicas if hungriest.get(entry.device) is entry]
    return Figures(
        profile=profile,
        replicas=tuple(_replica_figures(profile, entry, priors) for entry in profile.replicas),
        fullest_mix=_fullest_mix(profile),
        drawing=tuple(entry.label for entry in drawing),
        demand_gbps=rounded(sum(entry.demand_gbps for entry in drawing)),
    )


def _has_own_memory(profile: Profile, entry: ReplicaProfile) -> bool:
    """A whole graphics card, beside a load from the CPU. Parts of one card, such as "gpu:16sm", share its memory."""
    return entry.device == "gpu" and not profile.board.is_jetson and not entry.stand_in


def _replica_figures(profile: Profile, entry: ReplicaProfile, priors: SlowdownPriors) -> ReplicaFigures:
    together = tuple(mix for mix in profile.together if mix.victim == entry.label and mix.beside)
    worst = max(together, key=lambda mix: (is_slower(mix.slowdown), mix.slowdown.value), default=None)
    loads = sorted((load for load in profile.loads if load.victim == entry.label), key=lambda load: load.outside_gbps)
    control = next((control for control in profile.controls if control.victim == entry.label), None)
    base = max(1.0, control.slowdown.value) if control else 1.0
    fitted = priors.curve(entry.replica)
    steps = np.linspace(0, loads[-1].outside_gbps, CURVE_POINTS).tolist() if loads and loads[-1].outside_gbps else []
    load_dram_share = cause = None
    if loads and control and is_slower(loads[-1].slowdown):
        load_dram_share = _share(_dram_part(profile, loads[-1], control), loads[-1].slowdown.value)
    if loads and control and worst and is_slower(worst.slowdown):
        cause = _cause(profile, entry, worst, loads, control)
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
    )


def _cause(
    profile: Profile, entry: ReplicaProfile, mix: Together, loads: list[UnderLoad], control: Slowed
) -> Cause | None:
    others = [other for other in profile.replicas if other.label in mix.beside]
    if any(_has_own_memory(profile, each) for each in (entry, *others)):
        return None
    others_gbps = sum(other.demand_gbps for other in others)
    by_dram = np.interp(
        others_gbps,
        [0.0, *(load.outside_gbps for load in loads)],
        [1.0, *(_dram_part(profile, load, control) for load in loads)],
    )
    share = _share(float(by_dram), mix.slowdown.value)
    return Cause(
        others_gbps=rounded(others_gbps), dram_share=share, at_least=share < 1 and others_gbps > loads[-1].outside_gbps
    )


def _dram_part(profile: Profile, load: UnderLoad, control: Slowed) -> float:
    """DRAM is blamed only where the load slows the model beyond noise, and more than the control's interval allows."""
    beyond_control = is_slower(load.slowdown) and load.slowdown.value > control.slowdown.high
    return profile.dram_slowdown(load) if beyond_control else 1.0


def _share(part: float, whole: float) -> float:
    """Slowdowns multiply, so their logarithms add up."""
    return round(min(1.0, float(np.log(part) / np.log(whole))), 2)


def _fullest_mix(profile: Profile) -> MixThroughput | None:
    """The largest set that ran together; of several, the one that did least."""
    speeds: dict[tuple[str, ...], dict[str, float]] = {}
    for mix in profile.together:
        labels = tuple(entry.label for entry in profile.replicas if entry.label in (mix.victim, *mix.beside))
        speeds.setdefault(labels, {})[mix.victim] = 1 / mix.slowdown.value
    whole = [
        MixThroughput(labels=labels, work=rounded(sum(each.values())))
        for labels, each in speeds.items()
        if len(each) == len(labels) > 1
    ]
    return min(whole, key=lambda mix: (-len(mix.labels), mix.work), default=None)
