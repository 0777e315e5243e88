"""From a scenario, and perhaps a profile that stands in for its figures, to the world that is simulated."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from engines.core.devices import Device
from engines.core.errors import AbreastError
from service.admission.interface import (
    CostEstimates,
    LoadPoint,
    Replica,
    ScheduledModel,
    SchedulerSettings,
    SoloCost,
    deadline_of,
)
from service.config.validation import suggest
from service.models.stages import segment_name
from service.tools.simulator.routes import later_segments, owner_of
from service.tools.simulator.scenario import ChangeTable, ModelTable, Scenario
from service.tools.simulator.scenario_routes import check_routes, staged_routes
from service.tools.simulator.world import Arrivals, Change, World

_DLA_CORES = ("dla:0", "dla:1")


def world_from(scenario: Scenario, profile: CostEstimates | None = None) -> World:
    check_routes(scenario)
    truth = _written_figures(scenario) if profile is None else _profiled_figures(scenario, profile)
    admission = scenario.admission
    names = dict.fromkeys(replica.model for replica in truth.solo)
    models = [_scheduled_model(name, scenario.models[owner_of(name)], truth) for name in names]
    return World(
        models=models,
        truth=truth,
        estimates=_estimates(scenario, truth),
        arrivals={name: Arrivals(**dict(table)) for name, table in scenario.arrivals.items()},
        seconds=scenario.seconds,
        settings=SchedulerSettings(**dict(admission)),
        seed=scenario.seed,
        noise=scenario.noise,
        host_noise=scenario.host_noise,
        changes=[_change(change, {replica.device for replica in truth.solo}) for change in scenario.changes],
        meter=scenario.meter,
        staged=staged_routes(scenario, models, truth),
    )


def profiled_replicas(scenario: Scenario, profile: CostEstimates) -> dict[Replica, Replica]:
    """For each replica of the scenario, the one in the profile whose figures it takes."""
    firsts = [replica for replica in profile.solo if owner_of(replica.model) == replica.model]
    listing = ", ".join(f"{model} on {device}" for model, device in firsts)
    names = sorted({replica.model for replica in firsts})
    sources = {}
    for name, table in scenario.models.items():
        if table.profiled_as is not None and table.profiled_as not in names:
            known = suggest(table.profiled_as, names)
            raise AbreastError(f"models.{name}.profiled_as: the profile has no model {table.profiled_as!r}. {known}.")
        model = table.profiled_as or (name if name in names else None)
        found = [
            replica
            for replica in firsts
            if model in (None, replica.model)
            and (not table.device or any(_covers(device, replica.device) for device in table.device))
        ]
        if len({replica.model for replica in found}) != 1:
            raise AbreastError(
                f"models.{name} matches {'several models' if found else 'nothing'} in the profile, which has "
                f"{listing}. Name one with profiled_as, and give one of its devices or leave device out."
            )
        sources.update({Replica(name, replica.device): replica for replica in found})
        cores = [replica.device for replica in found if replica.device.startswith("dla")]
        segments = later_segments(found[0].model, profile.solo) if cores else []
        for replica in profile.solo:
            if replica.model in segments and replica.device in (*cores, "gpu"):
                sources[Replica(name + replica.model.removeprefix(found[0].model), replica.device)] = replica
    return sources


def _covers(device: Device, lane: str) -> bool:
    return lane == str(device) or (device.index is None and lane.partition(":")[0] == device.kind)


def _written_figures(scenario: Scenario) -> CostEstimates:
    taken = {str(device) for table in scenario.models.values() for device in table.device}
    spare_cpus = (lane for index in itertools.count() if (lane := f"cpu:{index}") not in taken)
    solo = {}
    for name, table in scenario.models.items():
        if not table.device or table.run_ms is None:
            key = "run_ms" if table.device else "device"
            raise AbreastError(f"models.{name}.{key} is missing. Add it, or take the figures from a --profile.")
        lanes = [
            lane
            for device in map(str, table.device)
            for lane in (_DLA_CORES if device == "dla" else [next(spare_cpus) if device == "cpu" else device])
        ]
        solo.update(_written_costs(name, table, table.run_ms, lanes))
    slowdowns = {
        (victim, frozenset([other])): scenario.models[owner_of(victim.model)].slowdown.get(owner_of(other.model), 1.0)
        for victim, other in itertools.permutations(solo, 2)
        if victim.device != other.device
    }
    return CostEstimates(solo, scenario.peak_gbps, slowdowns)


def _written_costs(name: str, table: ModelTable, run_ms: float, lanes: list[str]) -> dict[Replica, SoloCost]:
    """Of a model and its later segments. The last of them does the finishing."""
    finish_s, crop_s = table.finish_ms / 1e3, None if table.crop_ms is None else table.crop_ms / 1e3
    cost = SoloCost(run_ms / 1e3, table.demand_gbps, table.prepare_ms / 1e3, crop_s=crop_s)
    costs = {Replica(name, lane): replace(cost, finish_s=0.0 if table.segments else finish_s) for lane in lanes}
    if table.batch_ms is not None:
        full_gbps = table.demand_gbps if table.batch_gbps is None else table.batch_gbps
        shares = [count / (table.max_batch - 1) for count in range(table.max_batch)]
        costs[Replica(name, "gpu")] = replace(
            costs[Replica(name, "gpu")],
            batch_s=tuple((run_ms + share * (table.batch_ms - run_ms)) / 1e3 for share in shares),
            batch_gbps=tuple(table.demand_gbps + share * (full_gbps - table.demand_gbps) for share in shares),
        )
    for index, segment in enumerate(table.segments, 1):
        cost = SoloCost(segment.run_ms / 1e3, table.demand_gbps, segment.cpu_ms / 1e3)
        for lane in ["gpu"] if segment.device == "gpu" else lanes:
            costs[Replica(segment_name(name, index), lane)] = replace(
                cost, finish_s=finish_s * (index == len(table.segments))
            )
    return costs


def _profiled_figures(scenario: Scenario, profile: CostEstimates) -> CostEstimates:
    sources = profiled_replicas(scenario, profile)

    def copies(original: Replica) -> list[Replica]:
        return [replica for replica, source in sources.items() if source == original]

    return CostEstimates(
        solo={replica: profile.solo[source] for replica, source in sources.items()},
        peak_gbps=profile.peak_gbps,
        slowdowns={
            (victim, frozenset(others)): slowdown
            for (original, beside), slowdown in profile.slowdowns.items()
            for victim, *others in itertools.product(copies(original), *map(copies, beside))
        },
        points=tuple(
            LoadPoint(replica, point.outside_gbps, point.slowdown)
            for point in profile.points
            for replica in copies(point.replica)
        ),
    )


def _estimates(scenario: Scenario, truth: CostEstimates) -> CostEstimates:
    errors = {replica.model: scenario.models[owner_of(replica.model)].believed for replica in truth.solo}
    return replace(
        truth,
        solo={
            replica: replace(
                cost,
                run_s=cost.run_s * errors[replica.model].run,
                prepare_s=cost.prepare_s * errors[replica.model].prepare,
                crop_s=cost.each_crop_s * errors[replica.model].prepare,
            )
            for replica, cost in truth.solo.items()
        },
        slowdowns={
            mix: max(1.0, slowdown * errors[mix[0].model].slowdown)
            for mix, slowdown in truth.slowdowns.items()
            if errors[mix[0].model].profiled
        },
        points=tuple(point for point in truth.points if errors[point.replica.model].profiled),
    )


def _scheduled_model(name: str, table: ModelTable, truth: CostEstimates) -> ScheduledModel:
    lanes = tuple(replica.device for replica in truth.solo if replica.model == name)
    parts = owner_of(name), *later_segments(owner_of(name), truth.solo)
    solo_s = sum(max(cost.run_s for r, cost in truth.solo.items() if r.model == part) for part in parts)
    min_rate = table.min_rate if name == owner_of(name) else None
    return ScheduledModel(
        name, lanes, deadline_of(table.deadline_ms, solo_s), table.priority, table.max_slowdown, min_rate
    )


def _change(change: ChangeTable, lanes: Iterable[str]) -> Change:
    speed = {}
    for device, factor in change.speed.items():
        affected = [lane for lane in lanes if _covers(Device.parse(device), lane)]
        if not affected:
            raise AbreastError(f"changes.speed: no model runs on {device}. {suggest(device, sorted(lanes))}.")
        speed.update(dict.fromkeys(affected, factor))
    return Change(change.at_s, speed, change.outside_gbps)
