"""abreast report"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from engines.core.errors import AbreastError
from service.cli.options import JsonOption, notes, print_json, results
from service.common.writing import check_output, write_whole

if TYPE_CHECKING:
    from service.common.progress import ShareProgress
    from service.models.profiles import Profile
    from service.tools.planning.answer import CameraPlan
    from service.tools.report.server import Server

_NEVER_A_PAGE = (".json", ".toml", ".onnx")


def command(
    profile_file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[PROFILE.json]",
            help="From `abreast profile`. Without it: the newest here; with --url, only one that fits the server.",
        ),
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="A running server. Its key, if it has one, is read from ABREAST_API_KEY.")
    ] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", metavar="REPORT.html", help="Write the page here.")] = None,
    plan_file: Annotated[
        Path | None,
        typer.Option(
            "--plan",
            metavar="PLAN.json",
            help="From `abreast plan --json`. Without it: a plan with the default assumptions, if there are cameras.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say which models slow each other, by how much, why, and what to do.

    The page is one HTML file that opens offline.

    Example: abreast report profile.json --url http://127.0.0.1:8000 -o report.html
    """
    from service.cli.progress import progress_bar
    from service.models.profiles import load_profile
    from service.tools.report.content import compose
    from service.tools.report.server import ask_server
    from service.tools.report.terminal import print_report

    if out is not None:
        _check_output(out, profile_file)
    profile = None if profile_file is None else load_profile(profile_file)
    server = None if url is None else ask_server(url)
    profile = profile or _newest_profile(server)
    with progress_bar() as progress:
        plan = _read_plan(plan_file, profile) if plan_file else _default_plan(profile, server, progress)
        report = compose(profile, server, progress, plan)
    if out is not None:
        from service.tools.report.page import render_page

        _write(out, render_page(report))
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        print_report(report, results)
    if out is not None:
        notes.print(f"Wrote {out}.", soft_wrap=True)
    elif not as_json:
        notes.print("Add -o report.html for the charts and the whole advice.")


def _check_output(out: Path, profile_file: Path | None) -> None:
    check_output(out, "report.html")
    if profile_file is not None and out.exists() and profile_file.exists() and out.samefile(profile_file):
        raise AbreastError(f"-o would overwrite the profile {out}. Give it a file of its own, such as report.html.")
    if out.suffix.lower() in _NEVER_A_PAGE:
        raise AbreastError(
            f"-o writes HTML, not {out.suffix}. Give it a name such as report.html; for JSON use --json."
        )


def _newest_profile(server: "Server | None") -> "Profile | None":
    from service.config.home import abreast_home
    from service.models.profiles import load_profile

    folder = abreast_home() / "profiles"
    if server is not None and server.contention.profile.state != "current":
        return None
    found = {}
    for path in sorted(folder.glob("*.json")):
        try:
            profile = load_profile(path)
        except (AbreastError, OSError) as error:
            notes.print(f"Passed over: {error}", soft_wrap=True)
            continue
        if server is None or not server.differences(profile):
            found[path] = profile
    if found:
        newest = max(found, key=lambda path: found[path].created)
        notes.print(f"Using the profile {newest}.", soft_wrap=True)
        return found[newest]
    if server is None:
        raise AbreastError(f"There is no profile in {folder}. Run `abreast profile`, or give a PROFILE.json or --url.")
    return None


def _read_plan(path: Path, profile: "Profile | None") -> "CameraPlan":
    from pydantic import ValidationError

    from engines.core.textfiles import read_text
    from service.tools.planning.answer import CameraPlan

    remedy = "Write one with `abreast plan CONFIG --json`, from the report's profile."
    try:
        plan = CameraPlan.model_validate_json(read_text(path))
    except ValidationError as error:
        raise AbreastError(f"{path} is no plan. {remedy}") from error
    if profile is None or plan.profiled != profile.created:
        raise AbreastError(
            f"{path} was made from the profile of {plan.profiled:%Y-%m-%d %H:%M}, not this one. {remedy}"
        )
    return plan


def _default_plan(profile: "Profile | None", server: "Server | None", progress: "ShareProgress") -> "CameraPlan | None":
    """Of the server's configuration, else the profiled one, as its file is now."""
    from service.tools.planning.answer import plan_cameras
    from service.tools.planning.assumptions import GivenFigures
    from service.tools.planning.inputs import check_profile, read_portable
    from service.tools.report.words import printable

    origin = server.contention.origin if server else profile.origin if profile else None
    if profile is None or origin is None or origin.config is None or origin.tables:
        return None
    path = Path(origin.config)
    try:
        if not path.is_file():
            raise AbreastError(f"{path} is not here. If it has cameras, give --plan.")
        if not (config := read_portable(path)).cameras:
            return None
        check_profile(config, profile, path)
        return plan_cameras(config, profile, GivenFigures(), progress)
    except (AbreastError, OSError) as error:
        notes.print(printable(f"The report has no plan of cameras: {error}"), soft_wrap=True)
        return None


def _write(out: Path, page: str) -> None:
    try:
        write_whole(out, page.encode(errors="replace"))
    except OSError as error:
        raise AbreastError(f"Cannot write {out}: {error.strerror}. Give -o a path in a writable folder.") from error
