"""What a request costs on one replica, learned from live timings."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Final, TypeVar

from service.admission.corrections import SOLO, Corrections
from service.admission.interface import Replica, ScheduledModel, SlowdownSource, SoloCost
from service.admission.runs import RunTime
from service.admission.tracker import Tracker

_MIX_DOUBT: Final = {"measured": 0.1, "curve": 0.2, "prior": 0.4}  # relative deviation of a believed slowdown
_TELLING_SHARE: Final = 0.25  # of a run: what a briefer overlap seems to show is mostly the host's jitter
# Noise is not taken for a slowdown, least of all where none was expected: the solo time absorbs it.
_LEAST_SLOWDOWN: Final = 1.015
_LEAST_SURPRISE: Final = 1.06
# Of a believed slowdown. Far beyond it a run would seem to do no work beside the others, and so never show the error.
_MOST_CORRECTION: Final = 4.0
_SHOWN_GAIN: Final = 0.05
_SIZES_KEPT: Final = 32

Value = TypeVar("Value")
ImageKind = tuple[float | None, str | None]  # megapixels and format


class Memo(dict[int, Value]):
    """Computes a value on first use. A hit costs no call, which the forecast's inner loop needs."""

    def __init__(self, compute: Callable[[int], Value]) -> None:
        super().__init__()
        self._compute = compute

    def __missing__(self, key: int) -> Value:
        value = self[key] = self._compute(key)
        return value


@dataclass(slots=True)
class Mix:
    """A replica beside one set of co-runners."""

    believed: float
    source: SlowdownSource
    observed: float | None = None
    runs: int = 0  # behind `observed`


class ReplicaCost:
    """Sets of running replicas are masks of their bits; those given to a replica include its own."""

    def __init__(
        self,
        replica: Replica,
        model: ScheduledModel,
        solo: SoloCost,
        bit: int,
        believe: Callable[["ReplicaCost", int], Mix],
    ) -> None:
        self.replica = replica
        self.model = model
        self.solo = solo
        self.bit = bit
        self.mixes = Memo(lambda mask: believe(self, mask))
        self.slowdown = Memo(lambda mask: 1.0 if mask == bit else self._predict(mask))
        self.outside_slowdown = 1.0
        self.corrections = Corrections()
        self.handover = Tracker(0.0)  # from when it could start to when it does
        self.finish = Tracker(solo.finish_s)
        self._prepare: defaultdict[tuple[int, str | None], Tracker] = defaultdict(lambda: Tracker(solo.prepare_s))
        self.cropping = Tracker(solo.each_crop_s)  # preparing one crop
        self.max_batch = solo.max_batch
        self.single = RunTime(1, 1)
        self._several: dict[int, RunTime] = {}  # by the number of inputs
        self.predicted_slowdown = 1.0
        self.observed_slowdown: float | None = None
        self.refresh()

    def refresh(self) -> None:
        self.solo_s = max(self.solo.run_s, 1e-6) * self.corrections.factor(SOLO)
        self._time(
            self.single, self.solo_s * self.outside_slowdown, self.corrections.spread, self.corrections.solo_doubt
        )
        if self._several:
            for run in self._several.values():
                self._time_several(run)

    def run_of(self, inputs: int) -> RunTime:
        """More than a batch holds take several runs."""
        if inputs == 1:
            return self.single
        if (run := self._several.get(inputs)) is None:
            run = self._several[inputs] = RunTime(inputs, math.ceil(inputs / self.max_batch))
            self._time_several(run)
        return run

    def gigabytes(self, inputs: int = 1) -> float:
        """The DRAM traffic of one run, the host's included."""
        solo = self.solo
        if inputs == 1:
            return solo.demand_gbps * solo.run_s + solo.host_bytes / 1e9
        return solo.batch_demand_gbps(inputs) * solo.run_s * solo.batch_ratio(inputs) + inputs * solo.host_bytes / 1e9

    def preparation(self, image: ImageKind) -> tuple[Tracker, float]:
        """The tracker for images of this format and about this size, and the factor from its unit to this image.

        They are learned apart, so that one client's huge PNGs say nothing about another's small JPEGs.
        """
        megapixels, image_format = image
        size = megapixels / self.solo.megapixels if megapixels and self.solo.megapixels else 1.0
        scale = max(size, 0.5 + size / 2)  # a small image still has to be resized to the model's input
        return self._prepare[round(math.log2(scale) * 2), image_format], scale

    def learn_run(self, run_s: float, exposure: Mapping[int, float], at: float, inputs: int, *, mixes: bool) -> None:
        """`exposure` holds the run's time beside each set of co-runners. Without `mixes`, solo time is blamed."""
        total = sum(exposure.values())
        shares = {mask: spent / total for mask, spent in exposure.items() if spent > 0} or {self.bit: 1.0}
        work = {mask: share / self.slowdown[mask] for mask, share in shares.items()}
        speed = sum(work.values())
        observed = max(run_s, 1e-6) / self.run_of(inputs).device_s
        self._show(1 / speed, observed, shares)
        surprising = observed * speed > _LEAST_SURPRISE
        mixed = {
            mask: done / speed
            for mask, done in work.items()
            if mixes and mask != self.bit and shares[mask] > _TELLING_SHARE and (surprising or self.slowdown[mask] > 1)
        }
        for mask in mixed:
            self.corrections.include(mask, _MIX_DOUBT[self.mixes[mask].source])
        spread = self.corrections.spread if inputs == 1 else self.corrections.batched_spread
        self.corrections.add(observed * speed * math.exp(spread**2 / 2), mixed, at, inputs)
        for mask in mixed:  # a co-runner never helps by more than noise
            factor, least = self.corrections.factor(mask), 1 / (_LEAST_SURPRISE * self.mixes[mask].believed)
            self.corrections.rescale(mask, min(max(factor, least), _MOST_CORRECTION) / factor)
        self.slowdown.clear()
        self.refresh()

    def doubt(self, preparation: Tracker) -> None:
        for estimate in (self.corrections, self.handover, self.finish, preparation):
            estimate.doubt()
        self.refresh()

    def expire(self, now: float) -> None:
        self.corrections.expire(now)
        if len(self._several) > _SIZES_KEPT:  # each is refreshed after every run. Queued jobs keep their last estimate
            self._several = {}
        for tracker in (self.handover, self.finish, self.cropping, *self._prepare.values()):
            tracker.expire(now)
        self.slowdown.clear()
        self.refresh()

    def _time(self, run: RunTime, device_s: float, spread: float, doubt: float) -> None:
        deviation = device_s * spread
        run.handover_s = run.count * self.handover.mean
        run.typical_s = device_s + run.handover_s
        run.device_s = device_s
        run.least_s = max(device_s - 2 * deviation, device_s / 2)
        run.run_variance = deviation**2 / run.count
        run.variance = run.run_variance + run.count * self.handover.deviation**2
        run.doubt_s = device_s * doubt

    def _time_several(self, run: RunTime) -> None:
        full, rest = divmod(run.inputs, self.max_batch)
        solo_s = full * self._batch_s(self.max_batch) + (self._batch_s(rest) if rest else 0.0)
        corrections, device_s = self.corrections, solo_s * self.outside_slowdown
        if self.max_batch > 1:
            self._time(run, device_s, corrections.batched_spread, corrections.batched_doubt)
        else:
            self._time(run, device_s, corrections.spread, corrections.solo_doubt)

    def _batch_s(self, inputs: int) -> float:
        if inputs == 1:
            return self.solo_s
        return max(self.solo.run_s, 1e-6) * self.solo.batch_ratio(inputs) * self.corrections.batch_factor(inputs)

    def _predict(self, mask: int) -> float:
        believed = self.mixes[mask].believed
        slowdown = believed * self.corrections.factor(mask)
        return slowdown if slowdown > (_LEAST_SLOWDOWN if believed > _LEAST_SLOWDOWN else _LEAST_SURPRISE) else 1.0

    def _show(self, predicted: float, observed: float, shares: Mapping[int, float]) -> None:
        self.predicted_slowdown = _smooth(self.observed_slowdown and self.predicted_slowdown, predicted)
        self.observed_slowdown = _smooth(self.observed_slowdown, observed)
        alone = shares.get(self.bit, 0.0)
        for mask, share in shares.items():
            if mask != self.bit and share > 0.4 and share + alone > 0.95 and 1 / observed > alone:
                mix = self.mixes[mask]
                mix.runs += 1
                mix.observed = _smooth(mix.observed, share / max(1 / observed - alone, 0.25 * share / observed))


def _smooth(shown: float | None, sample: float) -> float:
    return sample if shown is None else shown + _SHOWN_GAIN * (sample - shown)
