"""abreast simulate"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from engines.core.errors import AbreastError
from service.admission.interface import POLICIES
from service.cli.options import JsonOption, notes, print_json, results

if TYPE_CHECKING:
    from service.tools.simulator.world import World


def command(
    scenario: Annotated[Path, typer.Argument(metavar="SCENARIO", help="A TOML file, such as those in scenarios/.")],
    policy: Annotated[
        str | None,
        typer.Option(
            metavar="P", help="contention, deadline, turns, fifo, or all to compare them. Without it: the scenario's."
        ),
    ] = None,
    profile: Annotated[
        Path | None,
        typer.Option(metavar="PROFILE.json", help="Take times and slowdowns from this profile, not from the scenario."),
    ] = None,
    fit: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Find how many streams of this model or pipeline fit with every model served."
        ),
    ] = None,
    cores: Annotated[
        int | None,
        typer.Option(min=1, help="The CPU cores that --fit may count on. Without it: the profile's, else 8."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Without it: the scenario's.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Run the server's scheduler against modelled devices, and report what is on time, late and refused.

    Example: abreast simulate scenarios/tight.toml --policy all

    Example, for how many cameras fit: abreast simulate scenarios/site.toml --profile profile.json --fit camera
    """
    from service.config.validation import suggest
    from service.models.profiles import load_profile
    from service.tools.simulator.scenario import load_scenario
    from service.tools.simulator.scenario_routes import with_profiled_pipelines
    from service.tools.simulator.scenario_world import profiled_replicas, world_from

    written = load_scenario(scenario)
    for remark in written.unknown_co_runners():
        notes.print(f"{scenario}: {remark}. That slowdown has no effect.", soft_wrap=True)
    asked = written.admission.policy if policy is None else policy.strip().lower()
    policies = [each for each in POLICIES if asked in (each, "all")]
    if not policies:
        raise AbreastError(f"--policy {policy!r} is not a policy. {suggest(asked, [*POLICIES, 'all'])}.")
    if fit is not None and fit not in written.arrivals:
        known = suggest(fit, written.arrivals)
        raise AbreastError(f"--fit: {scenario} has no model or pipeline {fit!r} with arrivals. {known}.")
    if fit is not None and not written.arrivals[fit].per_second:
        raise AbreastError(f"--fit: the arrivals.per_second of {fit} is 0. Give the rate of one stream.")
    measured = None if profile is None else load_profile(profile)
    written = written if measured is None else with_profiled_pipelines(written, measured)
    try:
        world = world_from(written, None if measured is None else measured.estimates())
    except AbreastError as error:
        raise AbreastError(f"{scenario}: {error}") from error
    world = world if seed is None else replace(world, seed=seed)

    figures = {}
    if measured is not None:
        entries = {entry.replica: entry for entry in measured.replicas}
        for replica, source in profiled_replicas(written, measured.estimates()).items():
            entry = entries[source]
            hardware = entry.hardware + (" (a stand-in, not this device)" if entry.stand_in else "")
            figures[f"{replica.model}@{replica.device}"] = f"{entry.label} as profiled on {hardware}"
    cores = cores or (measured.cpu_cores if measured else None)
    runs = {each: _run(replace(world, settings=replace(world.settings, policy=each)), fit, cores) for each in policies}
    if as_json:
        heading = {"simulated": True, "seconds": world.seconds, "seed": world.seed, "profiled": figures}
        print_json({**heading, **({"policies": runs} if asked == "all" else runs[policies[0]])})
        return
    results.print(f"Simulated: {world.seconds:g} s of {scenario.name}, seed {world.seed}. No device ran.")
    for label, origin in figures.items():
        results.print(f"{label} takes the figures of {origin}.")
    _print_runs(list(runs.values()))


def _run(world: "World", fit: str | None, cores: int | None) -> dict[str, Any]:
    from service.tools.simulator import capacity
    from service.tools.simulator.simulation import simulate

    run: dict[str, Any] = {"policy": world.settings.policy}
    if fit is not None:
        counted = cores or capacity.ASSUMED_CORES
        found = capacity.most_streams(world, fit, counted)
        others_limit = found.unserved and fit not in found.unserved
        regardless = capacity.most_streams(world, fit, counted, [fit]) if others_limit else found
        world = capacity.with_streams(world, fit, max(1, found.streams))
        run["fit"] = {
            "model": fit,
            **asdict(found),
            "streams_ignoring_others": regardless.streams,
            "per_second": world.arrivals[fit].per_second,
            "on_time": capacity.ON_TIME_SHARE,
            "cores": counted,
            "cores_assumed": cores is None,
            "cores_needed": round(capacity.cores_needed(world), 2),
        }
    outcome = simulate(world)
    models = {name: asdict(model) for name, model in outcome.models.items()}
    for name, route in world.routes.items():
        if not route.counts:
            del models[name]["served"], models[name]["crops"]
    return {**run, "models": models, "busy": outcome.busy, "holds": outcome.snapshot.holds}


def _print_runs(runs: list[dict[str, Any]]) -> None:
    from rich.table import Column, Table

    counts = ("offered", "refused", "on_time", "late")
    headings = [*(key.replace("_", " ") for key in counts), "good/s", "p99 ms"]
    numbers = [Column(heading, justify="right", no_wrap=True) for heading in headings]
    table = Table(Column("policy", no_wrap=True), Column("model", overflow="fold"), *numbers, box=None, pad_edge=False)
    for run in runs:
        for name, model in run["models"].items():
            p99 = "-" if model["p99_ms"] is None else f"{model['p99_ms']:.1f}"
            table.add_row(
                run["policy"], name, *(str(model[key]) for key in counts), f"{model['goodput_per_s']:.1f}", p99
            )
    results.print(table)
    for run in runs:
        busy = ", ".join(f"{device} {share:.0%}" for device, share in run["busy"].items())
        results.print(f"{run['policy']}: busy {busy}; {run['holds']} jobs held.")
        for name, model in run["models"].items():
            if (crops := model.get("crops")) and crops["partial"]:
                share = f"{crops['left_out']} of {crops['found']} crops"
                results.print(f"{run['policy']}: {name} left out {share}, in {crops['partial']} of its replies.")
        if fit := run.get("fit"):
            results.print(f"{run['policy']}: {' '.join(_fit_sentences(fit))}")


def _fit_sentences(fit: dict[str, Any]) -> Iterator[str]:
    streams, model = fit["streams"], fit["model"]
    yield (
        f"{streams} stream{'s' * (streams != 1)} of {model} at {fit['per_second']:g} a second "
        f"fit{'s' * (streams == 1)}, with {fit['on_time']:.0%} of every model's requests on time."
    )
    short = "the CPU runs out" if fit["out_of_cores"] else f"that fails for {' and '.join(fit['unserved'])}"
    yield f"With {streams + 1}, {short}."
    if fit["streams_ignoring_others"] > streams:
        yield f"If only {model} has to be served, {fit['streams_ignoring_others']} fit."
    cores = f"{fit['cores']} CPU cores" + " that are assumed; give --cores" * fit["cores_assumed"]
    yield f"The table shows {max(1, streams)}, with {fit['cores_needed']:g} busy of the {cores}."
