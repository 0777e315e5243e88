"""What a running server's figures show, in sentences."""

from collections.abc import Iterator

from service.tools.report.findings import MOST_VICTIMS, NO_CONTENTION, Conclusion
from service.tools.report.server import LIVE_NOISE, Server
from service.tools.report.words import duration, listed, longer, number, percent

_ENDINGS = {
    "late": "were late",
    "dropped": "were dropped",
    "refused": "were refused",
    "failed": "failed in the server",
    "invalid": "were invalid",
    "abandoned": "were given up by their clients",
}


def fault_headline(server: Server) -> str | None:
    faults = []
    if down := [lane.device for lane in server.lanes_down]:
        faults.append(f"{listed(down)} {'is' if len(down) == 1 else 'are'} down")
    if failing := server.often("failed"):
        worst = max(failing, key=lambda model: model.failed / model.offered)
        faults.append(f"{percent(worst.failed / worst.offered)} of the requests to {worst.name} have failed")
    return ", and ".join(faults) or None


def server_headline(server: Server) -> str:
    if not server.observed:
        seen = any(mix.observed and mix.beside for entry in server.contention.replicas for mix in entry.mixes)
        return "Too few runs together to tell" if seen else "No two models have run together on this server yet"
    entry, mix, slowdown = server.observed[0]
    if slowdown < LIVE_NOISE:
        return NO_CONTENTION
    return f"{server.name(entry)} takes {longer(slowdown)} beside {listed(server.beside(mix))}"


def server_findings(server: Server) -> Iterator[Conclusion]:
    parts = [_slowdowns(server), _heat(server), _requests(server)]
    for sentences in reversed(parts) if fault_headline(server) else parts:
        if text := " ".join(sentences):
            yield Conclusion(text=text, basis="measured")


def _slowdowns(server: Server) -> Iterator[str]:
    slowed = [found for found in server.observed if found[2] >= LIVE_NOISE]
    for entry, mix, slowdown in slowed[:MOST_VICTIMS]:
        yield f"On the server, {server.name(entry)} takes {longer(slowdown)} beside {listed(server.beside(mix))}."
    if server.observed and not slowed:
        yield "On the server no model has been seen to slow another beyond noise."


def _heat(server: Server) -> Iterator[str]:
    if server.throttled:
        yield f"Heat is lowering the clock of: {listed(server.throttled)}. That slows runs with no contention at all."
        if temperatures := server.contention.heat.temperatures_c:
            yield f"The hottest zone is at {number(max(temperatures.values()))} \N{DEGREE SIGN}C."


def _requests(server: Server) -> Iterator[str]:
    live, offered = server.contention, server.total("offered")
    opening = f"In {duration(live.uptime_s)} under the {live.policy} policy, the server has"
    if not offered:
        yield f"{opening} had no request."
        return
    yield f"{opening} answered {server.total('on_time'):,} of {offered:,} requests on time."
    if rest := [f"{server.total(key):,} {words}" for key, words in _ENDINGS.items() if server.total(key)]:
        yield f"Of the rest, {listed(rest)}."
