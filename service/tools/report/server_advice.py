"""What a running server's figures call for."""

from collections.abc import Iterator

from service.tools.report.advice import (
    Advice,
    add_core,
    cool_the_board,
    free_core,
    lengthen_deadline,
    lock_clocks,
    profile_again,
    use_policy,
)
from service.tools.report.capacity import Capacity
from service.tools.report.server import LIVE_NOISE, OFTEN, Server
from service.tools.report.words import bandwidth, counted, listed, longer, number, setting

MUCH_OUTSIDE = 0.2  # of the peak
CLEAR_GAIN = 1.1  # above the steps of the search for rates


_REFUSAL_REMEDIES = {
    "deadline": "Send fewer, give it a longer deadline or a higher priority, or add a device.",
    "queue": "Send fewer, add a device, or raise admission.max_queue if they come in bursts.",
    "bandwidth": "They would have made other requests late. Relax those deadlines, or raise its priority.",
    "memory": "Send smaller images, or raise limits.max_held_mb.",
}


def fault_advice(server: Server) -> Iterator[Advice]:
    """For what is broken, which comes before any tuning."""
    for lane in server.contention.lanes:
        if lane.state != "ready" or lane.restarts:
            state = "is down" if lane.state != "ready" else "has failed"
            cause = f" Its last error: {lane.last_error.rstrip('.')}." if lane.last_error else ""
            yield Advice(
                title=f"Find out why {lane.device} {state}",
                text=f"It serves {', '.join(lane.models)}, and has had {counted(lane.restarts, 'restart')}."
                f"{cause} The server's log has more, and abreast doctor checks the drivers.",
                command="abreast doctor",
            )
    for model in server.often("failed"):
        yield Advice(
            title=f"Find out why requests to {model.name} fail",
            text=f"{model.failed:,} of {model.offered:,} got 500 or 503, because a lane was down or out of memory, or "
            "the model failed. The server's log gives each cause. A replica on another device outlasts a fault.",
        )
    if server.throttled:
        yield cool_the_board(f"On the server, heat is lowering the clock of: {listed(server.throttled)}.")


def server_advice(server: Server, capacity: Capacity | None = None) -> Iterator[Advice]:
    """The most pressing first. `capacity` must be that of the server's own models."""
    yield from _deadlines(server)
    yield from _profile(server)
    yield from _simulated_policy(server, capacity) if capacity and capacity.rows else _policy(server)
    yield from _second_core(server)
    yield from _lost_requests(server)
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
        yield profile_again(
            "Profile these models on the server's machine",
            f"{profile.reason or 'The server has no profile.'} Without one it starts from assumed slowdowns, "
            "and nothing tells DRAM from other causes. Stop the server for the measurement.",
            server.contention.origin,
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
        if model and slowdown >= LIVE_NOISE and model.late + model.dropped > OFTEN * model.admitted > 0:
            yield use_policy(
                "contention",
                f"{entry.model} takes {longer(slowdown)} beside {listed(server.beside(mix))}, and "
                f"{model.late:,} of its requests were late and {model.dropped:,} dropped. "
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
            evidence = f"The server refused {model.refused:,} of its {model.offered:,} requests."
            yield add_core(model.name, devices, core, evidence)
            return


def _lost_requests(server: Server) -> Iterator[Advice]:
    """Every way to end that is not on time has its advice, so that none passes for "nothing to change"."""
    for model in server.often("refused"):
        reason = max(_REFUSAL_REMEDIES, key=lambda reason: model.refusals.get(reason, 0))
        yield Advice(
            title=f"Make room for {model.name}, unless it is meant to take only what is spare",
            text=f"{model.refused:,} of {model.offered:,} requests were refused, most often for {reason}. "
            + _REFUSAL_REMEDIES[reason],
        )
    for model in server.often("late", "dropped"):
        yield Advice(
            title=f"Give {model.name} more slack",
            text=f"Of {model.offered:,} requests, {model.late:,} were late and {model.dropped:,} dropped, although "
            "they were admitted. Lengthen its deadline, or find what else keeps the CPU or its device busy.",
        )
    for model in server.often("invalid"):
        yield Advice(
            title=f"Check what the clients send to {model.name}",
            text=f"{model.invalid:,} of {model.offered:,} requests were invalid, such as a damaged image or a wrong "
            "parameter. Each reply says what is wrong.",
        )
    for model in server.often("abandoned"):
        yield Advice(
            title=f"Let the clients of {model.name} wait longer",
            text=f"{model.abandoned:,} of {model.offered:,} requests were given up before their answer. "
            "Set the clients' timeout above the deadline.",
        )


def _outside_traffic(server: Server) -> Iterator[Advice]:
    memory = server.contention.bandwidth
    if memory.outside_gbps and memory.outside_gbps >= MUCH_OUTSIDE * memory.peak_gbps:
        yield Advice(
            title="Find what else uses the memory",
            text=f"{bandwidth(memory.outside_gbps)} GB/s of a sustainable {bandwidth(memory.peak_gbps)} GB/s come "
            "from outside the server, and admission cannot hold that traffic back.",
        )
