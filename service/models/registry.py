"""The models that a server offers, and what the scheduler is told of them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from engines.core.plan import Plan
from engines.core.tensors import size_bytes
from service.admission.interface import CostEstimates, Replica, ScheduledModel, SoloCost
from service.config.schema import ModelConfig
from service.lanes.messages import StageTimes
from service.models.placement import Placement
from service.models.profiles import Profile
from service.telemetry.board import Board

log = logging.getLogger("abreast")


@dataclass(frozen=True)
class ServedModel:
    name: str
    placements: tuple[Placement, ...]
    labels: tuple[str, ...]
    deadline_s: float

    @property
    def config(self) -> ModelConfig:
        return self.placements[0].config

    @property
    def plan(self) -> Plan:
        """The first replica's. They all agree on the task, the inputs and the results."""
        return self.placements[0].artifact.plan

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(str(placement.device) for placement in self.placements)

    @cached_property
    def class_numbers(self) -> dict[str, list[int]]:
        """By label, which two classes may share."""
        numbers: dict[str, list[int]] = {}
        for number, label in enumerate(self.labels):
            numbers.setdefault(label, []).append(number)
        return numbers

    def terms(self) -> ScheduledModel:
        config = self.config
        return ScheduledModel(
            self.name, self.devices, self.deadline_s, config.priority, config.max_slowdown, config.min_rate
        )


def warn_if_unmeetable(model: ServedModel, estimates: CostEstimates) -> None:
    costs = (estimates.solo[Replica(model.name, device)] for device in model.devices)
    least_s = min(cost.prepare_s + cost.run_s + cost.finish_s for cost in costs)
    if least_s > model.deadline_s:
        log.warning(
            "%s takes about %.3g ms alone and its deadline is %g ms, so requests will be refused. Raise deadline_ms.",
            model.name,
            1000 * least_s,
            1000 * model.deadline_s,
        )


def host_bytes(plan: Plan, megapixels: float) -> float:
    """An estimate: the decoded image and the device's input are each written and read, and its outputs read."""
    return 2 * 3e6 * megapixels + 2 * sum(map(size_bytes, plan.inputs)) + sum(map(size_bytes, plan.outputs))


def estimates_from_warm_up(
    placements: Sequence[Placement], times: Mapping[Replica, StageTimes], peak_gbps: float
) -> CostEstimates:
    solo = {}
    for placement in placements:
        replica, plan = Replica(placement.name, str(placement.device)), placement.artifact.plan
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
        if (replica := Replica(placement.name, str(placement.device))) in estimated:
            demand_gbps = _estimated_demand_gbps(placement.artifact.plan, solo[replica].run_s, peak_gbps)
            solo[replica] = replace(solo[replica], demand_gbps=demand_gbps)
    return replace(estimates, solo=solo, peak_gbps=peak_gbps)


def _estimated_demand_gbps(plan: Plan, run_s: float, peak_gbps: float) -> float:
    # Caches serve part of a graph's bytes, so the quotient can pass what the memory is able to move.
    return min(peak_gbps, plan.traffic_bytes / run_s / 1e9)
