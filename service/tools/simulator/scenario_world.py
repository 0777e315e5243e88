"""From a scenario, and perhaps a profile that stands in for its figures, to the world that is simulated."""

import itertools
from collections.abc import Iterable, Mapping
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
from service.tools.simulator.scenario import ChangeTable, ModelTable, Scenario
from service.tools.simulator.world import Arrivals, Change, World

_DLA_CORES = ("dla:0", "dla:1")


def world_from(scenario: Scenario, profile: CostEstimates | None = None) -> World:
    truth = _written_figures(scenario) if profile is None else _profiled_figures(scenario, profile)
    admission = scenario.admission
    return World(
        models=[_scheduled_model(name, table, truth) for name, table in scenario.models.items()],
        truth=truth,
        estimates=_estimates(scenario, truth),
        arrivals={name: Arrivals(**dict(table.arrivals)) for name, table in scenario.models.items()},
        seconds=scenario.seconds,
        settings=SchedulerSettings(**dict(admission)),
        seed=scenario.seed,
        noise=scenario.noise,
        host_noise=scenario.host_noise,
        changes=[_change(change, {replica.device for replica in truth.solo}) for change in scenario.changes],
        meter=scenario.meter,
    )


def profiled_replicas(scenario: Scenario, profile: CostEstimates) -> dict[Replica, Replica]:
    """For each replica of the scenario, the one in the profile whose figures it takes."""
    listing = ", ".join(f"{model} on {device}" for model, device in profile.solo)
    names = sorted({replica.model for replica in profile.solo})
    sources = {}
    for name, table in scenario.models.items():
        if table.profiled_as is not None and table.profiled_as not in names:
            known = suggest(table.profiled_as, names)
            raise AbreastError(f"models.{name}.profiled_as: the profile has no model {table.profiled_as!r}. {known}.")
        model = table.profiled_as or (name if name in names else None)
        found = [
            replica
            for replica in profile.solo
            if model in (None, replica.model)
            and (not table.device or any(_covers(device, replica.device) for device in table.device))
        ]
        if len({replica.model for replica in found}) != 1:
            raise AbreastError(
                f"models.{name} matches {'several models' if found else 'nothing'} in the profile, which has "
                f"{listing}. Name one with profiled_as, and give one of its devices or leave device out."
            )
        sources.update({Replica(name, replica.device): replica for replica in found})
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
        cost = SoloCost(table.run_ms / 1e3, table.demand_gbps, table.prepare_ms / 1e3, finish_s=table.finish_ms / 1e3)
        for device in map(str, table.device):
            for lane in _DLA_CORES if device == "dla" else [next(spare_cpus) if device == "cpu" else device]:
                solo[Replica(name, lane)] = cost
    slowdowns = {
        (victim, frozenset([other])): scenario.models[victim.model].slowdown.get(other.model, 1.0)
        for victim, other in itertools.permutations(solo, 2)
        if victim.device != other.device
    }
    return CostEstimates(solo, scenario.peak_gbps, slowdowns)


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
    errors = {name: table.believed for name, table in scenario.models.items()}
    return replace(
        truth,
        solo={
            replica: replace(
                cost,
                run_s=cost.run_s * errors[replica.model].run,
                prepare_s=cost.prepare_s * errors[replica.model].prepare,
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
    costs: Mapping[str, SoloCost] = {r.device: cost for r, cost in truth.solo.items() if r.model == name}
    deadline_s = deadline_of(table.deadline_ms, max(cost.run_s for cost in costs.values()))
    return ScheduledModel(name, tuple(costs), deadline_s, table.priority, table.max_slowdown, table.min_rate)


def _change(change: ChangeTable, lanes: Iterable[str]) -> Change:
    speed = {}
    for device, factor in change.speed.items():
        affected = [lane for lane in lanes if _covers(Device.parse(device), lane)]
        if not affected:
            raise AbreastError(f"changes.speed: no model runs on {device}. {suggest(device, sorted(lanes))}.")
        speed.update(dict.fromkeys(affected, factor))
    return Change(change.at_s, speed, change.outside_gbps)
