"""What a running server's figures call for."""

from collections.abc import Iterator

from service.tools.report.advice import (
    PROFILE_COMMAND,
    Advice,
    add_core,
    free_core,
    lengthen_deadline,
    lock_clocks,
    use_policy,
)
from service.tools.report.capacity import Capacity
from service.tools.report.server import LIVE_NOISE, Server
from service.tools.report.words import listed, longer, number, percent, setting

OFTEN = 0.01  # of requests
MUCH_OUTSIDE = 0.2  # of the peak
CLEAR_GAIN = 1.1  # above the steps of the search for rates


def server_advice(server: Server, capacity: Capacity | None = None) -> Iterator[Advice]:
    """The most pressing first. `capacity` must be that of the server's own models."""
    yield from _deadlines(server)
    yield from _profile(server)
    yield from _simulated_policy(server, capacity) if capacity and capacity.rows else _policy(server)
    yield from _second_core(server)
    yield from _outside_traffic(server)
    yield from lock_clocks(server.contention.board)


def _deadlines(server: Server) -> Iterator[Advice]:
    """The server does not tell the time of decoding, so no figure is proposed."""
    for model in server.contention.models:
        solo_ms = min((entry.solo_ms for entry in server.contention.replicas if entry.model == model.name), default=0)
        if solo_ms > model.deadline_ms:
            yield lengthen_deadline(
                model.name,
                f"Its device alone takes {number(solo_ms)} ms, and its deadline is {setting(model.deadline_ms)} ms. "
                "Raise deadline_ms above that and the time to decode an image.",
            )


def _profile(server: Server) -> Iterator[Advice]:
    profile = server.contention.profile
    if profile.state != "current":
        yield Advice(
            title="Profile these models on the server's machine",
            text=f"{profile.reason or 'The server has no profile.'} Without one it starts from assumed slowdowns, "
            "and nothing tells DRAM from other causes. Stop the server for the measurement.",
            command=PROFILE_COMMAND,
        )


def _simulated_policy(server: Server, capacity: Capacity) -> Iterator[Advice]:
    row, now = capacity.rows[capacity.typical], server.contention.policy
    best = max(row.others_per_s, key=row.total)
    if row.total(best) > CLEAR_GAIN * row.total(now):
        yield use_policy(
            best,
            f"Simulated, with {capacity.lead} at {setting(row.lead_per_s)} a second, it leaves room for "
            f"{setting(row.total(best))} other requests a second. The server's {now} policy leaves room for "
            f"{setting(row.total(now))}.",
        )


def _policy(server: Server) -> Iterator[Advice]:
    if server.contention.policy not in ("fifo", "deadline"):
        return
    counts = {model.name: model for model in server.contention.models}
    for entry, mix, slowdown in server.observed:
        model = counts.get(entry.model)
        if model and slowdown >= LIVE_NOISE and (missed := model.late + model.dropped) > OFTEN * model.admitted > 0:
            yield use_policy(
                "contention",
                f"{entry.model} takes {longer(slowdown)} beside {listed(server.beside(mix))}, and "
                f"{percent(missed / model.admitted)} of its admitted requests were late or dropped. "
                f"The {server.contention.policy} policy does not allow for that slowdown.",
            )


def _second_core(server: Server) -> Iterator[Advice]:
    live = server.contention
    core = free_core(live.board, (entry.device for entry in live.replicas))
    for model in live.models:
        devices = [entry.device for entry in live.replicas if entry.model == model.name]
        overloaded = model.refusals.get("queue", 0) + model.refusals.get("deadline", 0)
        on_dla = any(device.startswith("dla") for device in devices)
        if core and on_dla and model.on_time and overloaded > OFTEN * model.offered > 0:
            evidence = f"The server refused {percent(overloaded / model.offered)} of its requests for lack of time."
            yield add_core(model.name, devices, core, evidence)
            return


def _outside_traffic(server: Server) -> Iterator[Advice]:
    bandwidth = server.contention.bandwidth
    if bandwidth.outside_gbps and bandwidth.outside_gbps >= MUCH_OUTSIDE * bandwidth.peak_gbps:
        yield Advice(
            title="Find what else uses the memory",
            text=f"{number(bandwidth.outside_gbps)} GB/s of a sustainable {number(bandwidth.peak_gbps)} GB/s come "
            "from outside the server, and admission cannot hold that traffic back.",
        )
