"""What the scheduler is told of each replica's cost: by a profile where one fits, else by the warm-up."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from engines.core.plan import Plan
from engines.core.tensors import size_bytes
from engines.tasks.warm_up import StageTimes
from service.admission.interface import CostEstimates, Replica, SoloCost
from service.config.home import abreast_home
from service.models.placement import Placement
from service.models.profiles import FoundProfile, PeakSource, Profile, find_profile
from service.telemetry.board import Board

log = logging.getLogger("abreast")


class CostSources:
    def __init__(self) -> None:
        self.found = FoundProfile(None, None)
        self.warm_up: dict[Replica, StageTimes] = {}
        self._in_use = self.found  # what admission goes by; it may have gone stale since

    @property
    def peak_source(self) -> PeakSource:
        return self._in_use.peak_source

    def find_profile(self, placements: Sequence[Placement], board: Board) -> None:
        found = find_profile(abreast_home(), placements, board)
        if found.stale_reason and found.stale_reason != self.found.stale_reason:
            log.warning("%s", found.stale_reason)
        self.found = found

    def use_found_profile(self) -> None:
        profile = self.found.profile
        if profile is not None and profile != self._in_use.profile:
            log.info("Admission goes by the profile of %s", f"{profile.created:%Y-%m-%d}")
        self._in_use = self.found

    def estimates(self, placements: Sequence[Placement], board: Board) -> CostEstimates:
        """A replica that has joined since the profile was found goes by its warm-up, and the others keep theirs."""
        profile = self._in_use.profile
        if profile is None:
            return estimates_from_warm_up(placements, self.warm_up, board.assumed_peak_gbps())
        profiled = [placement for placement in placements if profile.has_measured(placement)]
        measured = estimates_from_profile(profile, profiled, board).of({placement.replica for placement in profiled})
        timed = estimates_from_warm_up(placements, self.warm_up, measured.peak_gbps)
        return replace(measured, solo={**timed.solo, **measured.solo})


def host_bytes(plan: Plan, megapixels: float) -> float:
    """An estimate: the decoded image and the device's input are each written and read, and its outputs read."""
    return 2 * 3e6 * megapixels + 2 * sum(map(size_bytes, plan.inputs)) + sum(map(size_bytes, plan.outputs))


def estimates_from_warm_up(
    placements: Sequence[Placement], times: Mapping[Replica, StageTimes], peak_gbps: float
) -> CostEstimates:
    solo = {}
    for placement in placements:
        replica, plan = placement.replica, placement.artifact.plan
        measured = times[replica]
        solo[replica] = SoloCost(
            run_s=measured.run_s,
            demand_gbps=_estimated_demand_gbps(plan, measured.run_s, peak_gbps),
            prepare_s=measured.prepare_s,
            megapixels=measured.megapixels or SoloCost.megapixels,
            finish_s=measured.finish_s,
            host_bytes=host_bytes(plan, measured.megapixels),
        )
    return CostEstimates(solo, peak_gbps)


def estimates_from_profile(profile: Profile, placements: Sequence[Placement], board: Board) -> CostEstimates:
    """What the profile measured stands. What it only assumed follows the board, which may be better known by now."""
    estimates, board = profile.estimates(), board.filled_from(profile.board)
    if profile.peak.source != "assumed" or board.peak_gbps == profile.board.peak_gbps:
        return estimates
    solo, peak_gbps = dict(estimates.solo), board.assumed_peak_gbps()
    estimated = {entry.replica for entry in profile.replicas if entry.demand_source == "estimate"}
    for placement in placements:
        if (replica := placement.replica) in estimated:
            demand_gbps = _estimated_demand_gbps(placement.artifact.plan, solo[replica].run_s, peak_gbps)
            solo[replica] = replace(solo[replica], demand_gbps=demand_gbps)
    return replace(estimates, solo=solo, peak_gbps=peak_gbps)


def _estimated_demand_gbps(plan: Plan, run_s: float, peak_gbps: float) -> float:
    # Caches serve part of a graph's bytes, so the quotient can pass what the memory is able to move.
    return min(peak_gbps, plan.traffic_bytes / run_s / 1e9)
