"""What a profile calls for. Each rule speaks only where the figures support it, and gives those figures."""

from collections.abc import Iterator

from service.admission.interface import Policy
from service.tools.report.advice import (
    Advice,
    add_core,
    cool_the_board,
    free_core,
    lengthen_deadline,
    lock_clocks,
    model_tables,
    profile_again,
    use_policy,
)
from service.tools.report.evidence import LEAST_RUNS, is_noisy
from service.tools.report.figures import WORTH_ACTING, Figures, ReplicaFigures
from service.tools.report.findings import crop_counts
from service.tools.report.words import bandwidth, counted, factor, listed, longer, number, round_up, setting

DEADLINE_MARGIN = 1.15
SLACK_DEADLINE = 5  # times the latency
NEARLY_FULL = 0.8
LOWEST_PRIORITY = 1000
CALIBRATION_FOLDER = "calibration-images/"


def profile_advice(figures: Figures, policy: Policy | None = None) -> Iterator[Advice]:
    """The most pressing first. `policy` is the server's, where there is one; a profile does not hold it."""
    yield from _real_board(figures)
    if figures.profile.was_throttled:
        yield cool_the_board("Heat or current lowered a clock during the profile.")
    slowest = {entry.model: entry for entry in sorted(figures.requests, key=lambda entry: entry.together_latency_ms)}
    for entry in sorted(slowest.values(), key=lambda entry: entry.priority):
        yield from _deadline(figures, entry, policy)
    yield from _pipeline_deadlines(figures)
    yield from _second_core(figures)
    yield from _int8(figures)
    yield from _useless_dla(figures)
    yield from lock_clocks(figures.profile.board, _cost_of_pauses(figures))
    yield from _longer_profile(figures)


def _real_board(figures: Figures) -> Iterator[Advice]:
    if stand_ins := [entry.name for entry in figures.replicas if entry.stand_in]:
        yield profile_again(
            "Profile on the real board before you change anything",
            f"{listed(stand_ins)} ran on a stand-in, so neither the figures nor any advice from them carry over.",
            figures.profile.origin,
        )


def _deadline(figures: Figures, entry: ReplicaFigures, policy: Policy | None) -> Iterator[Advice]:
    latency_ms = figures.busy_latency_ms(entry)
    fitting_ms = _fitting_ms(latency_ms)
    toml = model_tables({entry.model: {"deadline_ms": fitting_ms}})
    together = f" and {number(latency_ms)} ms with the others busy" if latency_ms > entry.alone_latency_ms else ""
    takes = (
        f"At p99 a request to {entry.model} takes {number(entry.alone_latency_ms)} ms alone{together}, "
        f"and its deadline is {setting(entry.deadline_ms)} ms."
    )
    rivals = [figures[label] for job in entry.jobs if job.harmed for label in job.harmed.beside]
    rivals = [rival for rival in rivals if rival.whole_model != entry.model]
    comes_first = bool(rivals) and all(entry.priority <= rival.priority for rival in rivals)
    if comes_first and entry.alone_latency_ms <= entry.deadline_ms < entry.together_latency_ms:
        yield from _protect(entry, rivals, takes, policy)
        yield Advice(
            title=f"Relax the deadline of {entry.model}, if you can",
            text=f"{takes} With {setting(fitting_ms)} ms it fits even when slowed, and far less has to be held back.",
            toml=toml,
        )
    elif latency_ms > entry.deadline_ms:
        fits = f"With {setting(fitting_ms)} ms, one that does not queue is on time."
        yield lengthen_deadline(entry.model, f"{takes} {fits}", fitting_ms)
    elif comes_first and entry.deadline_ms > SLACK_DEADLINE * latency_ms and _suffers_most(figures, entry):
        yield Advice(
            title=f"Tell admission how soon {entry.model} is needed",
            text=f"{takes} Admission protects only what a deadline asks for, and {setting(fitting_ms)} ms can be met.",
            toml=toml,
        )


def _fitting_ms(latency_ms: float) -> float:
    fitting_ms = round_up(DEADLINE_MARGIN * latency_ms)
    return int(fitting_ms) if fitting_ms.is_integer() else fitting_ms


def _pipeline_deadlines(figures: Figures) -> Iterator[Advice]:
    for pipeline in figures.pipelines:
        if pipeline.deadline_ms is not None and pipeline.least_ms > pipeline.deadline_ms:
            one_ms = pipeline.least_with_one_crop_ms
            outcome = "Crops will be left out." if one_ms <= pipeline.deadline_ms else "That is too short even for one."
            yield Advice(
                title=f"Give {pipeline.name} time for its crops",
                text=f"It needs {number(pipeline.least_ms)} ms for {crop_counts(pipeline)}, and its deadline is "
                f"{setting(pipeline.deadline_ms)} ms. {outcome}",
                toml=model_tables({pipeline.name: {"deadline_ms": _fitting_ms(pipeline.least_ms)}}, "pipelines"),
            )


def _suffers_most(figures: Figures, entry: ReplicaFigures) -> bool:
    victims = [victim for victim, mix in figures.victims if mix.slowdown.value >= WORTH_ACTING]
    first = min(victims, key=lambda victim: victim.priority, default=None)
    return first is not None and first.label in (job.label for job in entry.jobs)


def _protect(
    entry: ReplicaFigures, rivals: list[ReplicaFigures], takes: str, policy: Policy | None
) -> Iterator[Advice]:
    holds = (
        f"holds {listed(rival.whole_model for rival in rivals)} back whenever running would make {entry.model} late."
    )
    is_other_policy = policy not in (None, "contention")  # unknown is most likely the default
    if equals := [rival.whole_model for rival in rivals if rival.priority == entry.priority]:
        higher = min(entry.priority, LOWEST_PRIORITY - 1)
        tables = {entry.model: {"priority": higher}} | {model: {"priority": higher + 1} for model in equals}
        yield Advice(
            title=f"Give {entry.model} the higher priority",
            text=f"{takes} With the higher priority, the contention policy {holds}",
            toml='[admission]\npolicy = "contention"\n\n' * is_other_policy + model_tables(tables),
        )
    elif is_other_policy:
        yield use_policy("contention", f"{takes} This policy, which is the default, {holds}")


def _second_core(figures: Figures) -> Iterator[Advice]:
    core = free_core(figures.profile.board, (entry.device for entry in figures.replicas))
    if core is None:
        return
    on_dla = [entry for entry in figures.requests if entry.device.startswith("dla")]
    for entry in sorted(on_dla, key=lambda entry: entry.priority)[::-1]:
        devices = [other.device for other in figures.replicas if other.model == entry.model]
        on_core = [job for job in entry.jobs if job.device == entry.device]
        runs_ms = [(job.harmed.timing if job.harmed else job.alone).mean_ms.value for job in on_core]
        if mates := [mate.name for mate in figures.mates(entry)]:
            moved = [core if device == entry.device else device for device in devices]
            yield Advice(
                title=f"Move {entry.model} to the other DLA core",
                text=f"It takes turns with {listed(mates)} on {entry.device}, while {core} is idle.",
                toml=model_tables({entry.model: {"devices": moved}}),
            )
            return
        if entry.rate_per_s * sum(runs_ms) / 1000 / len(devices) >= NEARLY_FULL:
            takes = f"{' + '.join(map(number, runs_ms))} ms a {'request' if entry.later else 'run'}"
            evidence = f"At {setting(entry.rate_per_s)} a second and {takes}, it leaves little room."
            yield add_core(entry.model, devices, core, evidence)
            return


def _int8(figures: Figures) -> Iterator[Advice]:
    for victim, mix in figures.victims:
        if mix.slowdown.value < WORTH_ACTING or victim.cause is None or victim.cause.dram_share < 0.5:
            continue
        rivals = [figures[label] for label in mix.beside]
        able = [rival for rival in rivals if _has_models_precision(rival)]
        if wide := [rival for rival in able if rival.precision != "int8"]:
            rival = max(wide, key=lambda rival: rival.demand_gbps)
            yield Advice(
                title=f"Try INT8 for {rival.whole_model}",
                text=f"It draws {bandwidth(rival.demand_gbps)} GB/s in {rival.precision.upper()}, and DRAM is the main "
                f"reason why {victim.name} takes {longer(mix.slowdown.value)}. INT8 moves fewer bytes for each "
                "request. Put typical frames into the calibration folder, and check the accuracy with abreast eval.",
                toml=model_tables({rival.whole_model: {"precision": "int8", "calibration": CALIBRATION_FOLDER}}),
            )
            return


def _has_models_precision(entry: ReplicaFigures) -> bool:
    """The CPU computes in FP32, and a DLA model's GPU segment in FP16."""
    return entry.device.startswith("dla") or (entry.device == "gpu" and not entry.segment_of)


def _useless_dla(figures: Figures) -> Iterator[Advice]:
    """A model with replicas on both can run less often in all than on the GPU alone."""
    for gpu in (entry for entry in figures.replicas if entry.device == "gpu"):
        replicas = [entry for entry in figures.replicas if entry.model == gpu.model]
        cores = [entry for entry in replicas if entry.device.startswith("dla")]
        labels = {entry.label for entry in (gpu, *cores)}
        mix = next((mix for mix in figures.mixes if set(mix.labels) == labels and not mix.noisy), None)
        if (
            mix
            and not any(core.later for core in cores)
            and (total := mix.runs_per_s) < WORTH_ACTING * (alone := gpu.runs_per_s)
        ):
            yield Advice(
                title=f"Take {gpu.model} off the DLA, unless power matters",
                text=f"The GPU alone runs it {number(alone)} times a second, and GPU and DLA together {number(total)}.",
                toml=model_tables({gpu.model: {"devices": [each.device for each in replicas if each not in cores]}}),
            )


def _cost_of_pauses(figures: Figures) -> str:
    for entry in figures.replicas:
        alone, paced = entry.alone.mean_ms, entry.paced.mean_ms
        if paced.value >= WORTH_ACTING * alone.value and paced.low > alone.high:
            return (
                f"{entry.name} takes {number(alone.value)} ms back to back, "
                f"but {number(paced.value)} ms at {setting(entry.rate_per_s)} a second. "
            )
    return ""


def _longer_profile(figures: Figures) -> Iterator[Advice]:
    mixes = [mix for entry in figures.replicas for mix in entry.together]
    others = [slowed for entry in figures.replicas for slowed in (*entry.loads[-1:], entry.control) if slowed]
    if few := [each for each in (*mixes, *others) if each.timing.runs < LEAST_RUNS]:
        evidence = f"One slowdown rests on only {counted(few[0].timing.runs, 'run')}."
    elif wide := [each.slowdown for each in (*mixes, *others) if is_noisy(each)]:
        evidence = f"One slowdown is known only to lie between {factor(wide[0].low)} and {factor(wide[0].high)}."
    else:
        return
    seconds = min(86_400, round_up(max(90, 3 * figures.profile.seconds)))
    title = "Measure for longer, on an idle machine"
    yield profile_again(title, evidence, figures.profile.origin, "--seconds", f"{seconds:.0f}")
