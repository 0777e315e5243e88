"""What the scheduler is told of each replica's cost: by a profile where one fits, else by the warm-up."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from engines.core.plan import Plan
from engines.core.tensors import size_bytes
from engines.tasks.warm_up import StageTimes
from service.admission.interface import CostEstimates, Replica, SoloCost
from service.config.home import abreast_home
from service.models.placement import Placement
from service.models.profiles import FoundProfile, PeakSource, Profile, find_partial_profile, find_profile
from service.telemetry.board import Board

log = logging.getLogger("abreast")


class ProfileChoice(NamedTuple):
    found: FoundProfile
    usable: Profile | None  # the one that was found, or else one that holds for the models that have not changed


def choose_profile(placements: Sequence[Placement], board: Board) -> ProfileChoice:
    found = find_profile(abreast_home(), placements, board)
    if found.profile is not None or (usable := find_partial_profile(abreast_home(), placements, board)) is None:
        return ProfileChoice(found, found.profile)
    names = ", ".join(dict.fromkeys(each.name for each in placements if usable.has_measured(each)))
    reason = f"{found.stale_reason} Until then, the measurements of {names} stay in use."
    return ProfileChoice(FoundProfile(None, reason), usable)


class CostSources:
    def __init__(self) -> None:
        self.found = FoundProfile(None, None)
        self.warm_up: dict[Replica, StageTimes] = {}
        self._in_use: Profile | None = None  # what admission goes by; it may have gone stale since

    @property
    def peak_source(self) -> PeakSource:
        return self._in_use.peak.source if self._in_use else "assumed"

    def adopt(self, choice: ProfileChoice, *, or_keep: bool) -> None:
        """With `or_keep`, the profile in use stays where there is no other, and live timings correct it."""
        found, usable = choice
        if found.stale_reason and found.stale_reason != self.found.stale_reason:
            log.warning("%s", found.stale_reason)
        if found.profile is not None and found.profile != self.found.profile:
            log.info("Admission goes by the profile of %s", f"{found.profile.created:%Y-%m-%d}")
        self.found = found
        if usable is not None or not or_keep:
            self._in_use = usable

    def estimates(self, placements: Sequence[Placement], board: Board) -> CostEstimates:
        """A replica that the profile has not measured goes by its warm-up."""
        profile = self._in_use
        if profile is None:
            return estimates_from_warm_up(placements, self.warm_up, board.assumed_peak_gbps())
        profiled = [placement for placement in placements if profile.has_measured(placement)]
        by_name = estimates_from_profile(profile, [replace(each, reload=0) for each in profiled], board)
        measured = _by_key(by_name, profiled)
        timed = estimates_from_warm_up(placements, self.warm_up, measured.peak_gbps)
        solo = {replica: _with_batches(measured.solo.get(replica, cost), cost) for replica, cost in timed.solo.items()}
        return replace(measured, solo=solo)


def _with_batches(cost: SoloCost, timed: SoloCost) -> SoloCost:
    """The scheduler must know just the sizes that the engine takes, which a profile may not have measured."""
    if len(cost.batch_s) == len(timed.batch_s):
        return cost
    return replace(cost, batch_s=tuple(each * cost.run_s / timed.run_s for each in timed.batch_s), batch_gbps=())


def _by_key(estimates: CostEstimates, placements: Sequence[Placement]) -> CostEstimates:
    """Of these placements alone. Two have the same measurements while one replaces the other with the same build."""
    keyed: dict[Replica, list[Replica]] = {}
    for each in placements:
        keyed.setdefault(Replica(each.name, str(each.device)), []).append(each.replica)
    estimates = estimates.of(keyed.keys())
    return CostEstimates(
        {replica: cost for named, cost in estimates.solo.items() for replica in keyed[named]},
        estimates.peak_gbps,
        {
            (victim, frozenset(beside)): slowdown
            for (named, others), slowdown in estimates.slowdowns.items()
            for victim, *beside in itertools.product(keyed[named], *(keyed[other] for other in others))
        },
        tuple(replace(point, replica=replica) for point in estimates.points for replica in keyed[point.replica]),
    )


def host_bytes(plan: Plan, megapixels: float) -> float:
    """An estimate: the decoded image and the device's input are each written and read, and its outputs read."""
    return 2 * 3e6 * megapixels + 2 * sum(map(size_bytes, plan.inputs)) + sum(map(size_bytes, plan.outputs))


def estimates_from_warm_up(
    placements: Sequence[Placement], times: Mapping[Replica, StageTimes], peak_gbps: float
) -> CostEstimates:
    solo = {}
    for placement in placements:
        measured = times[placement.replica]
        solo[placement.replica] = SoloCost(
            run_s=measured.run_s,
            demand_gbps=_estimated_demand_gbps(placement, measured.run_s, peak_gbps),
            prepare_s=measured.prepare_s,
            megapixels=measured.megapixels or SoloCost.megapixels,
            finish_s=measured.finish_s,
            host_bytes=0.0 if placement.segment else host_bytes(placement.artifact.plan, measured.megapixels),
            batch_s=measured.batch_s,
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
            demand_gbps = _estimated_demand_gbps(placement, solo[replica].run_s, peak_gbps)
            solo[replica] = replace(solo[replica], demand_gbps=demand_gbps)
    return replace(estimates, solo=solo, peak_gbps=peak_gbps)


def _estimated_demand_gbps(placement: Placement, run_s: float, peak_gbps: float) -> float:
    # Caches serve part of a graph's bytes, so the quotient can pass what the memory is able to move.
    return min(peak_gbps, placement.traffic_bytes / run_s / 1e9)
