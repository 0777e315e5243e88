"""A profile in a terminal."""

from rich.console import Console
from rich.table import Table

from service.models.profiles import Interval, Profile, ReplicaProfile, RunTimes
from service.tools.profiler.chains import PipelineTimes, pipeline_times


def print_summary(profile: Profile, console: Console) -> None:
    for entry in profile.replicas:
        later = profile.later_segments(entry)
        source = "by the counter" if entry.demand_source == "counter" else "by estimate"
        part = ", its first segment," * bool(later)
        console.print(f"{entry.label}{part} in {entry.precision.upper()} on {entry.hardware}", style="bold")
        console.print(
            f"Draws {entry.demand_gbps:.1f} GB/s {source}; "
            f"{entry.prepare_ms:.2f} ms to prepare and {entry.finish_ms:.2f} ms to finish."
            + (f" A run takes {entry.energy_mj:.3g} mJ above idle." if entry.energy_mj else "")
        )
        if later:
            whole_ms = sum(each.prepare_ms + each.alone.mean_ms.value + each.finish_ms for each in (entry, *later))
            console.print(f"With its later segments, a request takes {whole_ms:.2f} ms alone.")
        console.print(_timings(profile, entry), "")
        if entry.batches:
            console.print(_batches(entry), "")
    for pipeline in profile.pipelines:
        _print_pipeline(pipeline_times(profile, pipeline), console)
    console.print(f"Sustainable peak: {profile.peak.gbps:.1f} GB/s ({profile.peak.source}). Load: {profile.generator}.")
    for note in profile.notes:
        console.print(note)


def _table(*headings: str) -> Table:
    table = Table(box=None)
    for heading in ("", *headings):
        table.add_column(heading, justify="right" if heading else "left", overflow="fold")
    return table


def _times(timing: RunTimes) -> list[str]:
    return [f"{each.value:.2f}" for each in (timing.mean_ms, timing.p50_ms, timing.p99_ms)]


def _timings(profile: Profile, entry: ReplicaProfile) -> Table:
    def row(condition: str, timing: RunTimes, slowdown: Interval | None = None) -> None:
        factor = f"{slowdown.value:.2f}x ({slowdown.low:.2f} to {slowdown.high:.2f})" if slowdown else ""
        table.add_row(condition, *_times(timing), factor)

    table = _table("mean ms", "p50 ms", "p99 ms", "slowdown (95% interval)")
    row("alone", entry.alone)
    row(f"alone at {entry.rate_per_s:.3g} a second", entry.paced)
    conditions = [
        *((f"beside {' + '.join(mix.beside)}", mix) for mix in profile.together),
        *(("beside compute only", control) for control in profile.controls),
        *((f"beside {point.outside_gbps:.1f} GB/s", point) for point in profile.loads),
    ]
    for condition, slowed in conditions:
        if slowed.victim == entry.label:
            row(condition, slowed.timing, slowed.slowdown)
    return table


def _batches(entry: ReplicaProfile) -> Table:
    table = _table("mean ms", "p50 ms", "p99 ms", "inputs a second", "GB/s")
    for batch in entry.batches:
        demand = f"{batch.demand_gbps:.1f} ({batch.demand_source})"
        table.add_row(f"batch of {batch.inputs}", *_times(batch.timing), f"{batch.inputs_per_s:.0f}", demand)
    return table


def _print_pipeline(times: PipelineTimes, console: Console) -> None:
    console.print(f"The pipeline {times.name}, by estimate from the p99 of those runs", style="bold")
    table = _table("inputs", "runs", "prepare ms", "run ms", "finish ms", "total ms")
    for stage in times.stages:
        figures = (f"{each:.2f}" for each in (stage.prepare_ms, stage.run_ms, stage.finish_ms, stage.total_ms))
        table.add_row(f"{stage.model}@{stage.device}", str(stage.inputs), str(stage.runs), *figures)
    console.print(table)
    console.print(
        f"Its least deadline is {times.least_ms:.2f} ms with these crops, and {times.least_with_one_crop_ms:.2f} ms "
        "with one for each model." + (f" Its deadline is {times.deadline_ms:g} ms." if times.deadline_ms else ""),
        end="\n\n",
    )
