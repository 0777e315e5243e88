"""The opening of the report: what was found, in sentences."""

from collections.abc import Iterator

from service.models.profiles import Part, Together
from service.tools.report.capacity import ON_TIME, Capacity
from service.tools.report.figures import WORTH_ACTING, Basis, Figures, ReplicaFigures, is_faster, is_slower
from service.tools.report.server import LIVE_NOISE, Server
from service.tools.report.words import duration, factor, listed, longer, number, percent, setting

NO_CONTENTION = "No contention beyond noise"
MOST_VICTIMS = 3  # the tables have the rest
UNCERTAIN = 1.1  # an interval that reaches this far could hide contention that matters


class Conclusion(Part):
    text: str
    basis: Basis


def headline(figures: Figures | None, server: Server | None) -> str:
    if figures is not None:
        return _profile_headline(figures)
    assert server is not None
    if not server.observed:
        return "No two models have run together on this server yet"
    entry, mix, slowdown = server.observed[0]
    if slowdown < LIVE_NOISE:
        return NO_CONTENTION
    return f"{server.name(entry)} takes {longer(slowdown)} beside {listed(server.beside(mix))}"


def _profile_headline(figures: Figures) -> str:
    if figures.victims:
        entry, mix = figures.victims[0]
        return f"{entry.name} takes {longer(mix.slowdown.value)} beside {listed(figures.names(mix.beside))}"
    if any(entry.together for entry in figures.replicas):
        return NO_CONTENTION
    loaded = [entry for entry in figures.replicas if entry.loads]
    if slowed := [entry for entry in loaded if is_slower(entry.loads[-1].slowdown)]:
        entry = max(slowed, key=lambda entry: entry.loads[-1].slowdown.value)
        load = entry.loads[-1]
        return f"{entry.name} takes {longer(load.slowdown.value)} beside a load of {number(load.outside_gbps)} GB/s"
    return NO_CONTENTION if loaded else f"{listed(entry.name for entry in figures.replicas)}: measured alone only"


def profile_findings(figures: Figures, capacity: Capacity | None) -> Iterator[Conclusion]:
    if figures.victims:
        yield Conclusion(text=" ".join(_slowdowns(figures)), basis="measured")
        yield from _cause(figures, *figures.victims[0])
    elif any(entry.together for entry in figures.replicas):
        yield Conclusion(text=" ".join(_no_slowdown(figures)), basis="measured")
    else:
        yield Conclusion(text=" ".join(_alone(figures)), basis="measured")
    if not figures.victims and (text := " ".join(_under_load(figures))):
        yield Conclusion(text=text, basis="measured")
    if text := " ".join(_deadlines(figures)):
        yield Conclusion(text=text, basis="estimated")
    if capacity is not None and capacity.rows:
        yield Conclusion(text=_rates(capacity), basis="simulated")


def _slowdowns(figures: Figures) -> Iterator[str]:
    for entry, mix in figures.victims[:MOST_VICTIMS]:
        yield (
            f"{entry.name} runs in {number(entry.alone.mean_ms.value)} ms alone and "
            f"{number(mix.timing.mean_ms.value)} ms beside {listed(figures.names(mix.beside))} "
            f"({factor(mix.slowdown.value)})."
        )
    if spared := [entry.name for entry in figures.replicas if entry.together and not entry.harmed]:
        yield f"{listed(spared)} {'is' if len(spared) == 1 else 'are'} not slowed beyond noise."
    if (fullest := figures.fullest_mix) and fullest.work >= WORTH_ACTING:
        yield f"Running at once still does {fullest.work:.2f} times the work of taking turns."
    elif fullest:
        yield f"Running at once gains little or nothing: it does {fullest.work:.2f} times the work of taking turns."


def _no_slowdown(figures: Figures) -> Iterator[str]:
    yield f"{listed(entry.name for entry in figures.replicas if entry.together)} do not slow each other beyond noise."
    highest = max(mix.slowdown.high for entry in figures.replicas for mix in entry.together)
    if highest >= UNCERTAIN:
        yield f"The noise is large, though: it could hide a slowdown of up to {factor(highest)}."
    elif highest > 1:
        yield f"The intervals rule out more than {percent(highest - 1)}."
    if faster := [entry.name for entry in figures.replicas if any(is_faster(mix.slowdown) for mix in entry.together)]:
        yield f"Beside another model, {listed(faster)} even ran faster, as happens when load raises the clocks."


def _alone(figures: Figures) -> Iterator[str]:
    for entry in figures.replicas[:MOST_VICTIMS]:
        yield f"{entry.name} runs in {number(entry.alone.mean_ms.value)} ms alone."
    if len(figures.replicas) > 1 and len({entry.device for entry in figures.replicas}) == 1:
        yield "They share one device, so they wait for each other and never run at once."
    else:
        yield "No other model ran at the same time."


def _under_load(figures: Figures) -> Iterator[str]:
    loaded = [entry for entry in figures.replicas if entry.loads]
    slowed = [entry for entry in loaded if is_slower(entry.loads[-1].slowdown)]
    for entry in slowed[:MOST_VICTIMS]:
        load, share = entry.loads[-1], entry.load_dram_share
        cause = "" if share is None else f", and the control puts {percent(share)} of that down to DRAM"
        takes = longer(load.slowdown.value)
        yield f"Beside a load of {number(load.outside_gbps)} GB/s, {entry.name} takes {takes}{cause}."
    if loaded and not slowed:
        heaviest = min(entry.loads[-1].outside_gbps for entry in loaded)
        yield f"A load of {number(heaviest)} GB/s does not slow {listed(entry.name for entry in loaded)} beyond noise."


def _cause(figures: Figures, entry: ReplicaFigures, mix: Together) -> Iterator[Conclusion]:
    cause, others = entry.cause, listed(figures.names(mix.beside))
    if cause is None:
        if apart := [figures[label].name for label in (entry.label, *mix.beside) if figures[label].own_memory]:
            text = f"The device of {listed(apart)} has memory of its own, so the cause is unlikely to be shared DRAM."
            yield Conclusion(text=text, basis="estimated")
        return
    share, demand = percent(cause.dram_share), f"{number(cause.others_gbps)} GB/s"
    slowdown = f"the slowdown of {entry.name}"
    if cause.at_least:
        heaviest = f"{number(entry.loads[-1].outside_gbps)} GB/s"
        explained = f"at least {share}" if cause.dram_share else "an unknown part"
        text = (
            f"DRAM explains {explained} of {slowdown}: "
            f"the demand of {others}, {demand}, is above the heaviest load that was tried, {heaviest}."
        )
    elif cause.dram_share >= 0.5:
        part = "all" if cause.dram_share >= 0.95 else f"about {share}"
        text = f"DRAM is the main cause: the demand of {others}, {demand}, explains {part} of {slowdown}."
    else:
        part = f"only about {share}" if cause.dram_share else "none"
        text = (
            f"DRAM is not the main cause: the demand of {others}, {demand}, explains {part} of {slowdown}. "
            "The rest is other sharing, such as of cores, caches or power."
        )
    yield Conclusion(text=text, basis="estimated")


def _deadlines(figures: Figures) -> Iterator[str]:
    missing = [entry for entry in figures.replicas if entry.together_latency_ms > entry.deadline_ms]
    for entry in missing[:MOST_VICTIMS]:
        deadline, alone = f"its deadline of {setting(entry.deadline_ms)} ms", number(entry.alone_latency_ms)
        if entry.alone_latency_ms > entry.deadline_ms:
            yield f"{entry.name} misses {deadline} even alone: a whole request takes {alone} ms at p99."
        else:
            yield (
                f"The slowdown costs {entry.name} {deadline}: a whole request takes {alone} ms alone and "
                f"{number(entry.together_latency_ms)} ms together, at p99."
            )
    if figures.victims and not missing:
        yield "Even when slowed, a request that does not have to queue meets its deadline."


def _rates(capacity: Capacity) -> str:
    row = capacity.rows[capacity.typical]
    opening = f"With {capacity.lead} at {setting(row.lead_per_s)} a second"
    rates = row.others_per_s["contention"]
    if not any(row.total(policy) for policy in row.others_per_s):
        return f"{opening}, no policy keeps every deadline while {listed(capacity.others)} runs too."
    held = listed(f"{name} can hold {setting((rates or {}).get(name, 0))}" for name in capacity.others)
    text = f"{opening} and {percent(ON_TIME)} of requests on time, {held} a second under the contention policy"
    if len(capacity.others) > 1:
        return f"{text}."
    turns, fifo = setting(row.total("turns")), setting(row.total("fifo"))
    return f"{text}, against {turns} by taking turns and {fifo} with no admission."


def server_findings(server: Server) -> Iterator[Conclusion]:
    live = server.contention
    slowed = [found for found in server.observed if found[2] >= LIVE_NOISE]
    sentences = [
        f"On the server, {server.name(entry)} takes {longer(slowdown)} beside {listed(server.beside(mix))}."
        for entry, mix, slowdown in slowed[:MOST_VICTIMS]
    ]
    if server.observed and not slowed:
        sentences = [
            f"On the server no model slows another by {percent(LIVE_NOISE - 1)}, below which it counts as noise."
        ]
    if sentences:
        yield Conclusion(text=" ".join(sentences), basis="measured")
    on_time, missed = (
        sum(model.on_time for model in live.models),
        sum(model.late + model.dropped for model in live.models),
    )
    refused, failed = sum(model.refused for model in live.models), sum(model.failed for model in live.models)
    text = f"In {duration(live.uptime_s)} under the {live.policy} policy, the server has "
    if on_time + missed + refused + failed:
        text += f"answered {on_time:,} of {on_time + missed:,} admitted requests on time and refused {refused:,}."
        text += f" {failed:,} failed because their lane was down." if failed else ""
    else:
        text += "run no request."
    yield Conclusion(text=text, basis="measured")
