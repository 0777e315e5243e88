"""What a profile shows, in sentences. Each number in them is also in one of the page's tables."""

from collections.abc import Iterator

from service.admission.interface import Policy
from service.models.profiles import Part, Together
from service.tools.profiler.chains import PipelineTimes
from service.tools.report.capacity import ON_TIME, Capacity
from service.tools.report.evidence import LEAST_RUNS, judge, verdict, was_throttled
from service.tools.report.figures import WORTH_ACTING, Basis, Figures, ReplicaFigures
from service.tools.report.words import bandwidth, counted, factor, listed, longer, number, percent, setting

NO_CONTENTION = "No contention beyond noise"
TOO_NOISY = "Too noisy to tell"
MOST_VICTIMS = 3  # the tables have the rest


class Conclusion(Part):
    text: str
    basis: Basis


def profile_headline(figures: Figures) -> str:
    if figures.victims:
        entry, mix = figures.victims[0]
        throttled = ", with a throttled clock" * was_throttled(entry.alone, mix.timing)
        return f"{entry.name} takes {longer(mix.slowdown.value)} beside {listed(figures.names(mix.beside))}{throttled}"
    if any(entry.together for entry in figures.replicas):
        return TOO_NOISY if any(entry.unclear for entry in figures.replicas) else NO_CONTENTION
    loaded = [entry for entry in figures.replicas if entry.loads]
    if slowed := [entry for entry in loaded if verdict(entry.loads[-1]) == "slower"]:
        entry = max(slowed, key=lambda entry: entry.loads[-1].slowdown.value)
        load = entry.loads[-1]
        return f"{entry.name} takes {longer(load.slowdown.value)} beside a load of {bandwidth(load.outside_gbps)} GB/s"
    if any(verdict(entry.loads[-1]) == "unclear" for entry in loaded):
        return TOO_NOISY
    return NO_CONTENTION if loaded else f"{listed(entry.name for entry in figures.replicas)}: measured alone only"


def profile_findings(figures: Figures, capacity: Capacity | None) -> Iterator[Conclusion]:
    if figures.victims:
        yield Conclusion(text=" ".join(_slowdowns(figures)), basis="measured")
        yield from _throttling(figures)
        yield from _cause(figures, *figures.victims[0])
    elif any(entry.together for entry in figures.replicas):
        yield Conclusion(text=" ".join(_no_slowdown(figures)), basis="measured")
    else:
        yield Conclusion(text=" ".join(_alone(figures)), basis="measured")
    if not figures.victims:
        yield from _under_load(figures)
    if text := " ".join(_deadlines(figures)):
        yield Conclusion(text=text, basis="estimated")
    if text := " ".join(_batches(figures)):
        yield Conclusion(text=text, basis="measured")
    if text := " ".join(_pipelines(figures)):
        yield Conclusion(text=text, basis="estimated")
    if capacity is not None and capacity.rows:
        yield Conclusion(
            text=_rates(capacity) + " That rests on noisy slowdowns." * figures.is_noisy, basis="simulated"
        )
    if text := " ".join(_energy(figures)):
        yield Conclusion(text=text, basis="measured")


def _slowdowns(figures: Figures) -> Iterator[str]:
    for entry, mix in figures.victims[:MOST_VICTIMS]:
        slowdown = mix.slowdown
        doubt = f", but anywhere from {factor(slowdown.low)} to {factor(slowdown.high)}" * slowdown.is_wide
        yield (
            f"{entry.name} runs in a mean of {number(entry.alone.mean_ms.value)} ms alone and "
            f"{number(mix.timing.mean_ms.value)} ms beside {listed(figures.names(mix.beside))} "
            f"({factor(slowdown.value)}{doubt})."
        )
    unharmed = [entry for entry in figures.replicas if entry.together and not entry.harmed]
    if spared := [entry.name for entry in unharmed if not entry.unclear]:
        yield f"{listed(spared)} {'is' if len(spared) == 1 else 'are'} not slowed beyond noise."
    if unclear := [entry.name for entry in unharmed if entry.unclear]:
        yield f"For {listed(unclear)} it is too noisy to tell."
    if not (fullest := figures.fullest_mix) or fullest.noisy:
        return
    if fullest.work >= WORTH_ACTING:
        yield f"Running at once still does {fullest.work:.2f} times the work of taking turns."
    else:
        yield f"Running at once gains little or nothing: it does {fullest.work:.2f} times the work of taking turns."


def _no_slowdown(figures: Figures) -> Iterator[str]:
    names = listed(entry.name for entry in figures.replicas if entry.together)
    mixes = [mix for entry in figures.replicas for mix in entry.together]
    highest = factor(max(mix.slowdown.high for mix in mixes))
    if any(mix.timing.runs < LEAST_RUNS for mix in mixes):
        yield f"{names} had too few runs together to tell whether they slow each other."
    elif any(entry.unclear for entry in figures.replicas):
        yield f"It is too noisy to tell whether {names} slow each other: the noise could hide up to {highest}."
    else:
        yield f"{names} do not slow each other beyond noise. The intervals rule out more than {highest}."
    if faster := [entry.name for entry in figures.replicas if "faster" in map(verdict, entry.together)]:
        yield f"Beside another model, {listed(faster)} even ran faster, as happens when load raises the clocks."


def _alone(figures: Figures) -> Iterator[str]:
    for entry in figures.replicas[:MOST_VICTIMS]:
        yield f"{entry.name} runs in a mean of {number(entry.alone.mean_ms.value)} ms alone."
    if len(figures.replicas) > 1 and len({entry.device for entry in figures.replicas}) == 1:
        yield "They share one device, so they wait for each other and never run at once."
    else:
        yield "No other model ran at the same time."


def _under_load(figures: Figures) -> Iterator[Conclusion]:
    sentences, shares = [], []
    for entry in [entry for entry in figures.replicas if entry.loads][:MOST_VICTIMS]:
        load, share = entry.loads[-1], entry.load_dram_share
        effect = {"slower": f"takes {longer(load.slowdown.value)}", "unclear": "is too noisy to judge"}
        words = effect.get(verdict(load), "is not slowed beyond noise")
        throttled = ", with a throttled clock" * was_throttled(entry.alone, load.timing)
        sentences.append(f"Beside a load of {bandwidth(load.outside_gbps)} GB/s, {entry.name} {words}{throttled}.")
        if share is not None:
            shares.append(f"For {entry.name}, the control puts {percent(share)} of that down to DRAM.")
    if sentences:
        yield Conclusion(text=" ".join(sentences), basis="measured")
    if shares:
        yield Conclusion(text=" ".join(shares), basis="estimated")


def _throttling(figures: Figures) -> Iterator[Conclusion]:
    for entry, mix in figures.victims[:MOST_VICTIMS]:
        if not was_throttled(entry.alone, mix.timing):
            continue
        text = f"Heat or current lowered a clock while {entry.name} was measured. "
        if mix.unthrottled is None:
            text += "Too few repeats were free of that to tell it from contention."
        else:
            meaning = {"slower": "which is contention", "unclear": "which is too noisy to tell from none"}
            words = meaning.get(judge(mix.unthrottled), "so it is throttling and not contention")
            text += f"In the other repeats the slowdown is {factor(mix.unthrottled.value)}, {words}."
        yield Conclusion(text=text, basis="measured")


def _energy(figures: Figures) -> Iterator[str]:
    runs = [
        f"{number(entry.energy_mj)} mJ for {entry.title} on {entry.device}"
        for entry in figures.replicas
        if entry.energy_mj
    ]
    if runs:
        yield f"Above the idle module's power, a run takes {listed(runs)}."


def _cause(figures: Figures, entry: ReplicaFigures, mix: Together) -> Iterator[Conclusion]:
    cause, others = entry.cause, listed(figures.names(mix.beside))
    if cause is None:
        if apart := [figures[label].name for label in (entry.label, *mix.beside) if figures[label].own_memory]:
            text = f"The device of {listed(apart)} has memory of its own, so the cause is unlikely to be shared DRAM."
            yield Conclusion(text=text, basis="estimated")
        elif entry.cause_unknown == "noise":
            yield Conclusion(text=f"It is too noisy to tell how much DRAM slows {entry.name}.", basis="estimated")
        return
    share, demand = percent(cause.dram_share), f"{bandwidth(cause.others_gbps)} GB/s"
    slowdown = f"the slowdown of {entry.name}"
    if cause.at_least:
        heaviest = f"{bandwidth(entry.loads[-1].outside_gbps)} GB/s"
        explained = f"at least {share}" if cause.dram_share else "an unknown part"
        text = (
            f"DRAM explains {explained} of {slowdown}: "
            f"the demand of {others}, {demand}, is above the heaviest load that was tried, {heaviest}."
        )
    elif cause.dram_share >= 0.5:
        part = "all" if cause.dram_share == 1 else f"about {share}"
        text = f"DRAM is the main cause: the demand of {others}, {demand}, explains {part} of {slowdown}."
    else:
        part = f"only about {share}" if cause.dram_share else "none"
        text = (
            f"DRAM is not the main cause: the demand of {others}, {demand}, explains {part} of {slowdown}. "
            "The rest is other sharing, such as of cores, caches or power."
        )
    yield Conclusion(text=text, basis="estimated")


def _deadlines(figures: Figures) -> Iterator[str]:
    missing = [entry for entry in figures.requests if entry.together_latency_ms > entry.deadline_ms]
    for entry in missing[:MOST_VICTIMS]:
        deadline, alone = f"its deadline of {setting(entry.deadline_ms)} ms", number(entry.alone_latency_ms)
        if entry.alone_latency_ms > entry.deadline_ms:
            yield f"{entry.request_name} misses {deadline} even alone: a whole request takes {alone} ms at p99."
        else:
            yield (
                f"The slowdown costs {entry.request_name} {deadline}: a whole request takes {alone} ms alone and "
                f"{number(entry.together_latency_ms)} ms together, at p99."
            )
    if figures.victims and not missing:
        kind = "request to a model" if figures.pipelines else "request"
        yield f"Even when slowed, a {kind} that does not have to queue meets its deadline."
    for entry in [entry for entry in figures.requests if entry.later and entry not in missing][:MOST_VICTIMS]:
        alone = number(entry.alone_latency_ms)
        yield f"With all its segments, a request to {entry.request_name} takes {alone} ms alone, at p99."


def _batches(figures: Figures) -> Iterator[str]:
    for entry in [entry for entry in figures.replicas if entry.batches][:MOST_VICTIMS]:
        full = entry.batches[-1]
        mean = full.timing.mean_ms
        doubt = " That is a noisy figure." * (mean.is_wide or entry.alone.mean_ms.is_wide)
        yield (
            f"A batch of {full.inputs} takes {entry.name} a mean of {number(mean.value)} ms, "
            f"which gives {entry.batch_gain(full):.2f} times the inputs a second of single runs.{doubt}"
        )


def _pipelines(figures: Figures) -> Iterator[str]:
    for pipeline in figures.pipelines[:MOST_VICTIMS]:
        deadline = f", and its deadline is {setting(pipeline.deadline_ms)} ms" if pipeline.deadline_ms else ""
        yield (
            f"With {crop_counts(pipeline)} and nothing else running, "
            f"the pipeline {pipeline.name} needs {number(pipeline.least_ms)} ms{deadline}."
        )


def crop_counts(pipeline: PipelineTimes) -> str:
    return listed(f"{counted(stage.inputs, 'crop')} for {stage.model}" for stage in pipeline.stages[1:])


def _rates(capacity: Capacity) -> str:
    row = capacity.rows[capacity.typical]
    opening = f"With {capacity.lead} at {setting(row.lead_per_s)} a second"
    rates = row.others_per_s["contention"]
    if not any(row.total(policy) for policy in row.others_per_s):
        return f"{opening}, no policy keeps every deadline while {listed(capacity.others)} runs too."
    held = listed(f"{name} can hold {setting(rates[name]) if rates else 'none'}" for name in capacity.others)
    text = f"{opening} and {percent(ON_TIME)} of requests on time, {held} a second under the contention policy"
    if len(capacity.others) > 1:
        return f"{text}."
    baselines: tuple[Policy, ...] = ("turns", "fifo")
    turns, fifo = (setting(row.total(policy)) if row.others_per_s[policy] else "none" for policy in baselines)
    return f"{text}, against {turns} by taking turns and {fifo} with no admission."
