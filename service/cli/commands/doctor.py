"""abreast doctor"""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from engines.core.errors import AbreastError
from service.cli.options import JsonOption, notes, print_json, results

if TYPE_CHECKING:
    from service.tools.doctor.examination import Examination

DEFAULT_REPORT = Path("abreast-selftest.json")
STYLES = {
    **dict.fromkeys(("ok", "passed", "confirmed"), "green"),
    **dict.fromkeys(("warning", "refuted"), "yellow"),
    **dict.fromkeys(("failure", "failed"), "bold red"),
}
INDENT = " " * 11


def command(
    selftest: Annotated[
        bool, typer.Option("--selftest", help="Also build and run models on each DLA core and the GPU. Takes minutes.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help=f"The self-test's report. [default: {DEFAULT_REPORT}]"),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check this machine, and give the remedy for each fault.

    Exits with 1 where a fault stops a Jetson from using its DLA or GPU, or any machine from serving. The self-test
    also exits with 1 where a check fails or there is no DLA, and writes one file to attach to a bug report.

    Example: abreast doctor --selftest -o selftest.json
    """
    from service.tools.doctor.examination import examine

    if selftest:
        raise typer.Exit(0 if _run_selftest(out or DEFAULT_REPORT, as_json) else 1)
    if out is not None:
        raise AbreastError("-o names the self-test's report. Add --selftest, or use --json for the findings alone.")
    examination = examine()
    if as_json:
        print_json(examination.as_data())
    else:
        _print_findings(results, examination)
        results.print(f"\n{examination.summary}", style="bold", soft_wrap=True)
    raise typer.Exit(1 if examination.failures else 0)


def _run_selftest(out: Path, as_json: bool) -> bool:
    from service.tools.doctor.examination import examine
    from service.tools.doctor.selftest.report import check_destination, make_report, save_report
    from service.tools.doctor.selftest.stages import run_stages

    check_destination(out)
    console = notes if as_json else results
    examination = examine()
    _print_findings(console, examination)
    console.print("\nChecks (on a board, a build can take minutes)", style="bold")
    evidence = run_stages(examination, lambda check: _print_line(console, check.outcome, check.name, check.text))
    report = make_report(examination, evidence)
    if as_json:
        print_json(report)
    elif evidence.loadables or evidence.measurements:
        _print_measurements(report["measurements"])
        results.print("\nAssumptions about the drivers", style="bold")
        for each in report["assumptions"]:
            _print_line(results, each["verdict"], each["name"], f"{each['claim']} {each['evidence']}")
    console.print(f"\n{report['summary']}", style="bold", soft_wrap=True)
    save_report(report, out)
    console.print(f"The report is in {out}. Attach it to a bug report.", soft_wrap=True)
    return bool(report["passed"])


def _print_findings(console: Console, examination: "Examination") -> None:
    for finding in examination.findings:
        _print_line(console, finding.level, finding.topic, finding.text)
        if finding.remedy:  # on one line, so that a command in it can be copied
            console.print(f"{INDENT}Remedy: {finding.remedy}", soft_wrap=True)


def _print_measurements(measurements: dict[str, dict[str, Any]]) -> None:
    if memory := measurements.get("memory"):
        results.print(f"\nMeasured on {memory['ran_on']}", style="bold")
        speeds = (
            "Reads {bulk_read_gbps:.1f} GB/s in bulk, {lone_read_ns:.0f} ns alone; "
            "writes {bulk_write_gbps:.1f} GB/s in bulk, {lone_write_ns:.0f} ns alone."
        )
        _print_line(results, "", "the DLA's buffers", speeds.format(**memory["uncached"]))
        _print_line(results, "", "ordinary memory", speeds.format(**memory["cached"]))
    if waking := measurements.get("waking"):
        times = "{back_to_back_ms:.2f} ms back to back, {after_pause_ms:.2f} ms after a pause of {pause_ms:.0f} ms."
        _print_line(results, "", "a task", times.format(**waking))


def _print_line(console: Console, status: str, name: str, text: str) -> None:
    line = f"{status:<{len(INDENT)}}{name}: {text}"
    if console.is_terminal:
        line = textwrap.fill(
            line, console.width, subsequent_indent=INDENT, break_long_words=False, break_on_hyphens=False
        )
    styled = Text(line)
    styled.stylize(STYLES.get(status, "dim"), 0, len(status))
    console.print(styled, soft_wrap=True)
