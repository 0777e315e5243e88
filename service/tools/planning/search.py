"""The most cameras that a site holds, what stops one more, and deadlines that can be held."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Literal, NamedTuple

from service.common.percentiles import nearest_rank
from service.tools.planning.site import Site, Workload
from service.tools.planning.trials import SiteTrial, try_cameras
from service.tools.simulator.capacity import USABLE_CORE_SHARE
from service.tools.simulator.routes import lone_s, mean_inputs

_RESOLUTION = 25  # a large number of cameras is found to within one in so many
_HANDICAP = 0.9  # another cause is named only if, without it, even devices of this speed would do
_DEADLINE_MARGIN, _DEADLINE_STEP, _DEADLINE_TRIES = 1.15, 1.25, 6
_AMPLE_PERIODS, _AMPLE_SOLOS = 4, 10  # a camera has no more frames than that under way

Resource = Literal["dla", "gpu", "dram", "turns", "cpu", "front", "decoder", "deadline"]


class Shortage(NamedTuple):
    resource: Resource
    device: str | None = None
    workloads: tuple[int, ...] = ()  # that it leaves unserved, where that is known


class CameraSearch:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._trials: dict[int, SiteTrial] = {}

    def trial(self, cameras: int) -> SiteTrial:
        if cameras not in self._trials:
            self._trials[cameras] = try_cameras(self.site, cameras)
        return self._trials[cameras]

    def holds(self, cameras: int) -> bool:
        return self._host_shortage(cameras) is None and self.trial(cameras).holds

    def bounds(self, limit: int) -> tuple[int, int]:
        """The most cameras that were found to fit, or 0; and the fewest that do not, or one over the limit."""
        fitting, too_many = 0, limit + 1
        cameras = max(1, len(self.site.configured))
        while too_many - fitting > (1 if too_many > limit else max(1, fitting // _RESOLUTION)):
            if self.holds(cameras):
                fitting = cameras
                filling = math.floor(cameras / max(1e-3, *self.trial(cameras).busy.values())) + 1
                cameras = min(max(filling, cameras + 1 + cameras // 8), (fitting + too_many + 1) // 2)
            else:  # a trial that fails ends early, so the next stays on that side
                too_many = cameras
                cameras = too_many - max(1, (too_many - fitting) // 4)
        return fitting, too_many

    def shortage(self, cameras: int) -> Shortage:
        """With a number that does not hold."""
        if found := self._host_shortage(cameras):
            return found
        site, short = self.site, self.trial(cameras).short
        if hopeless := [index for index in short if _least_s(site, site.workloads[index]) > _deadline_s(site, index)]:
            return Shortage("deadline", None, tuple(hopeless))
        if try_cameras(_without_contention(site), cameras, speed=_HANDICAP).holds:
            return Shortage("turns" if site.settings.policy == "turns" else "dram", None, short)
        unlimited = replace(site, settings=replace(site.settings, prepare_workers=None))
        if try_cameras(unlimited, cameras, speed=_HANDICAP).holds:
            return Shortage("cpu", None, short)
        device = _fullest_device(site, cameras, short)
        return Shortage("dla" if device.startswith("dla") else "gpu" if device == "gpu" else "cpu", device, short)

    def with_ample_deadlines(self) -> "CameraSearch":
        site = self.site
        ample = (max(each.route.deadline_s, _ample_s(site, each)) for each in site.workloads)
        return CameraSearch(site.with_deadlines(dict(enumerate(ample))))

    def short_deadlines_s(self, cameras: int) -> dict[int, float]:
        """By workload, for a number that holds."""
        site, trial = self.site, self.trial(cameras)
        held = {index: _deadline_s(site, index) for index in site.senders(cameras)}
        wanted = {
            index: _DEADLINE_MARGIN * nearest_rank(ages or [held[index]], 99) for index, ages in trial.ages_s.items()
        }
        for _ in range(_DEADLINE_TRIES):
            tried = {index: min(held[index], _rounded_up(each)) for index, each in wanted.items()}
            short = try_cameras(site.with_deadlines(tried), cameras).short
            if not short:
                return tried
            # One that has all its time already is short because the others are pressed.
            for index in [index for index in short if tried[index] < held[index]] or wanted:
                wanted[index] *= _DEADLINE_STEP
        return held

    def _host_shortage(self, cameras: int) -> Shortage | None:
        """The simulation has no CPU, so its time is summed here."""
        site = self.site
        for index in site.senders(cameras):
            if (source := site.workloads[index].source) and source.fps * source.decode_s > USABLE_CORE_SHARE:
                return Shortage("decoder", None, (index,))
        cores = sum(site.busy_cores(cameras).values()) / site.cores
        if max(cores, front := site.front_share(cameras)) > USABLE_CORE_SHARE:
            return Shortage("front" if front > cores else "cpu")
        return None


def _deadline_s(site: Site, index: int) -> float:
    return site.workloads[index].route.deadline_s


def _least_s(site: Site, workload: Workload) -> float:
    """With the margin that admission keeps."""
    decode_s = workload.source.decode_s if workload.source else 0.0
    return _DEADLINE_MARGIN * (lone_s(workload.route, site.estimates.solo) + workload.jobs * site.front_s + decode_s)


def _ample_s(site: Site, workload: Workload) -> float:
    return _rounded_up(max(min(1.0, _AMPLE_PERIODS / workload.per_second), _AMPLE_SOLOS * _least_s(site, workload)))


def _rounded_up(value: float) -> float:
    """To two digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / step) * step:.3g}")


def _without_contention(site: Site) -> Site:
    solo = {
        replica: replace(cost, demand_gbps=0.0, batch_gbps=(), host_bytes=0.0)
        for replica, cost in site.estimates.solo.items()
    }
    workloads = (replace(each, source=each.source and replace(each.source, gbps=0.0)) for each in site.workloads)
    estimates = replace(site.estimates, solo=solo, slowdowns={}, points=())
    settings = replace(site.settings, policy="contention") if site.settings.policy == "turns" else site.settings
    return replace(site, estimates=estimates, settings=settings, workloads=tuple(workloads))


def _fullest_device(site: Site, cameras: int, short: tuple[int, ...]) -> str:
    """Of those that the unserved workloads need, by the work that is offered to it."""
    offered: defaultdict[str, float] = defaultdict(float)
    needed: set[str] = set()
    for index in site.senders(cameras):
        workload = site.workloads[index]
        for model, inputs in mean_inputs(workload.route):
            costs = {replica.device: cost for replica, cost in site.estimates.solo.items() if replica.model == model}
            sizes = {device: min(cost.max_batch, max(1, round(inputs))) for device, cost in costs.items()}
            speed = sum(size / costs[device].run_s / costs[device].batch_ratio(size) for device, size in sizes.items())
            for device in costs:
                offered[device] += workload.per_second * inputs / speed
            needed |= costs.keys() if index in short else set()
    return max(sorted(needed), key=offered.__getitem__)
