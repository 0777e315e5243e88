"""The whole report as plain data: what `--json` prints, and all that the page and the table are made from."""

from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Literal

from service.common.progress import ShareProgress
from service.models.profiles import Part, Profile
from service.telemetry.board import Board
from service.tools.planning.answer import CameraPlan
from service.tools.report.advice import Advice, write_configuration
from service.tools.report.capacity import Capacity, find_capacity
from service.tools.report.figures import Figures, work_out
from service.tools.report.findings import Conclusion, profile_findings, profile_headline
from service.tools.report.profile_advice import profile_advice
from service.tools.report.server import Server
from service.tools.report.server_advice import fault_advice, server_advice
from service.tools.report.server_findings import fault_headline, server_findings, server_headline
from service.tools.report.words import listed


class Report(Part):
    version: Literal[1] = 1
    created: datetime
    board: Board  # the profile's, else the server's
    headline: str
    findings: tuple[Conclusion, ...]
    cautions: tuple[str, ...]  # what a reader must know before trusting any figure
    advice: tuple[Advice, ...]
    figures: Figures | None
    capacity: Capacity | None
    server: Server | None
    plan: CameraPlan | None = None


def compose(
    profile: Profile | None,
    server: Server | None,
    progress: ShareProgress = lambda done, doing: None,
    plan: CameraPlan | None = None,
) -> Report:
    """From a profile, a server or both. The plan is of that profile."""
    if profile is not None:
        board = profile.board
    elif server is not None:
        board = server.contention.board
    else:
        raise ValueError("a report needs a profile or a server")
    figures = work_out(profile) if profile else None
    capacity = find_capacity(figures, progress) if figures else None
    measured = [_cameras(plan)] if plan else []
    measured += profile_findings(figures, capacity) if figures else []
    live = [*server_findings(server)] if server else []
    return Report(
        created=datetime.now(timezone.utc),
        board=board,
        headline=headline(figures, server, plan),
        findings=(*live, *measured) if server and fault_headline(server) else (*measured, *live),
        cautions=tuple(_cautions(board, profile, server)),
        advice=_advise(figures, capacity, server),
        figures=figures,
        capacity=capacity,
        server=server,
        plan=plan,
    )


def headline(figures: Figures | None, server: Server | None, plan: CameraPlan | None) -> str:
    if server and (fault := fault_headline(server)):
        return fault
    if plan is not None:
        return plan.headline
    if figures is not None:
        return profile_headline(figures)
    assert server is not None
    return server_headline(server)


def _cameras(plan: CameraPlan) -> Conclusion:
    basis = "That rests on assumptions about the load, which abreast plan lists and lets you set."
    return Conclusion(text=" ".join([*plan.findings, basis]), basis="simulated")


def _advise(figures: Figures | None, capacity: Capacity | None, server: Server | None) -> tuple[Advice, ...]:
    advice = [*fault_advice(server)] if server else []
    advice += [*profile_advice(figures, server.contention.policy if server else None)] if figures else []
    if server is not None:
        is_sound = figures and not figures.is_noisy and not server.differences(figures.profile)
        advice += server_advice(server, capacity if is_sound else None)
    if any(each.toml for each in advice):
        advice += write_configuration(
            server.contention.origin if server else figures.profile.origin if figures else None
        )
    by_title: dict[str, Advice] = {}
    for each in advice:
        by_title.setdefault(each.title, each)
    return tuple(by_title.values())


def _cautions(board: Board, profile: Profile | None, server: Server | None) -> Iterator[str]:
    devices = [*(profile.replicas if profile else ()), *(server.contention.lanes if server else ())]
    if stand_ins := [entry.device for entry in devices if entry.stand_in]:
        yield f"Stand-ins ran in place of {listed(stand_ins)}. Their timings say nothing about the real devices."
    if not board.is_jetson:
        real = [entry.hardware for entry in devices if not entry.stand_in] or [board.name]
        yield f"This is not a Jetson, and no DLA ran. The figures hold for {listed(real)} only."
    if profile and server and (differences := server.differences(profile)):
        yield f"The profile does not describe this server: {'; '.join(differences)}."
