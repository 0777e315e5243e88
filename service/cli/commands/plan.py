"""abreast plan"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from engines.core.errors import AbreastError
from service.cli.options import JsonOption, notes, print_json, results

if TYPE_CHECKING:
    from service.tools.planning.answer import CameraPlan

_MOST_MS = 1000


def command(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="The server's TOML file.")],
    profile: Annotated[
        Path | None,
        typer.Option(metavar="PROFILE.json", help="From any board. Without it: the one that `abreast profile` stored."),
    ] = None,
    source_fps: Annotated[
        list[str] | None, typer.Option(metavar="[CAMERA=]N", help="The frames a second that a camera sends.")
    ] = None,
    size: Annotated[list[str] | None, typer.Option(metavar="[CAMERA=]WxH", help="The size of its frames.")] = None,
    decode_ms: Annotated[
        list[str] | None, typer.Option(metavar="[CAMERA=]MS", help="The CPU time of its process for each frame sent.")
    ] = None,
    crops: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]N", help="The mean number of objects a frame, for a pipeline or a crop model."),
    ] = None,
    spread: Annotated[
        str | None,
        typer.Option("--crop-spread", metavar="KIND", help="How that number varies: fixed, poisson or crowds."),
    ] = None,
    rate: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]N", help="Clients' requests a second to a model or a pipeline. 0 is none."),
    ] = None,
    front_ms: Annotated[float | None, typer.Option(metavar="MS", help="The front's CPU time for each job.")] = None,
    cores: Annotated[
        int | None, typer.Option(min=1, max=1024, metavar="N", help="CPU cores. Without it: the profile's.")
    ] = None,
    like: Annotated[
        str | None, typer.Option(metavar="CAMERA", help="Add cameras like this one. Without it: like each in turn.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say whether the cameras fit, how many more would, and what runs out first.

    It simulates the server's scheduler on the profile, and builds nothing. It lists what it assumes. The options with
    a name may be repeated.

    Example: abreast plan abreast.toml --size 1280x720 --source-fps gate=25 --crops 3
    """
    from service.cli.progress import progress_bar
    from service.config.home import abreast_home
    from service.models.profiles import load_profile
    from service.telemetry.board import read_board
    from service.tools.planning.answer import plan_cameras
    from service.tools.planning.assumptions import GivenFigures, crop_spread, numbers, sizes
    from service.tools.planning.inputs import check_profile, read_portable, stored_profile

    if front_ms is not None and not 0 <= front_ms <= _MOST_MS:
        raise AbreastError(f"--front-ms is {front_ms:g}. Give a time from 0 to {_MOST_MS}.")
    given = GivenFigures(
        source_fps=numbers("--source-fps", source_fps, 0.01, 1000),
        size=sizes("--size", size),
        decode_ms=numbers("--decode-ms", decode_ms, 0, _MOST_MS),
        crops=numbers("--crops", crops, 0, 1000),
        crop_spread=crop_spread("--crop-spread", spread),
        rate=numbers("--rate", rate, 0, 100_000),
        front_ms=front_ms,
        cores=cores,
        like=like,
    )
    settings = read_portable(config)
    if profile is None:
        path, measured = stored_profile(settings, config, abreast_home() / "profiles", read_board())
        notes.print(f"Using the profile {path}.", soft_wrap=True)
    else:
        measured = load_profile(profile)
        check_profile(settings, measured, config)
    with progress_bar() as progress:
        plan = plan_cameras(settings, measured, given, progress)
    if as_json:
        print_json(plan.model_dump(mode="json"))
    else:
        board = measured.board
        _print_plan(plan, ", ".join(filter(None, [board.name, board.power_mode, f"{measured.created:%Y-%m-%d}"])))


def _print_plan(plan: "CameraPlan", origin: str) -> None:
    from rich.table import Column, Table

    from service.tools.planning.display import METHOD, assumption_lines, tables_of
    from service.tools.report.words import printable

    results.print(f"{plan.headline}.", style="bold")
    for sentence in (*plan.findings, *plan.cautions):
        results.print(printable(sentence))
    for (first, *headings), rows in tables_of(plan):
        columns = [Column(heading, justify="right", overflow="fold") for heading in headings]
        table = Table(Column(first, overflow="fold"), *columns, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*map(printable, row))
        results.print("", table)
    results.print("\nAssumed", style="bold")
    for line in assumption_lines(plan):
        results.print(printable(f"- {line}"))
    results.print(f"\nSimulated from the profile of {printable(origin)}. {METHOD}")
