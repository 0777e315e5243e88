"""The report in a few lines of a terminal."""

from rich.console import Console
from rich.table import Table

from service.tools.report.content import Report
from service.tools.report.figures import Figures
from service.tools.report.server import Server
from service.tools.report.words import factor, factor_span, number, printable


def print_report(report: Report, console: Console) -> None:
    console.print(printable(report.headline), style="bold")
    for caution in report.cautions:
        console.print(printable(caution))
    if report.figures:
        console.print("", _profile_table(report.figures))
    if report.server:
        console.print("", _server_table(report.server))
    console.print()
    for finding in report.findings:
        console.print(printable(f"{finding.text} [{finding.basis}]"))
    if report.advice:
        console.print("\nAdvice", style="bold")
    for advice in report.advice:
        console.print(printable(f"- {advice.title}"))


def _table(first: str, *headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(first, overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _profile_table(figures: Figures) -> Table:
    table = _table(
        "profile,\nmeasured", "alone, ms\nmean / p99", "together, ms\nmean / p99", "slowdown\n(95% interval)"
    )
    for entry in figures.replicas:
        timings = [entry.alone, entry.worst.timing if entry.worst else None]
        cells = [f"{number(each.mean_ms.value)} / {number(each.p99_ms.value)}" if each else "-" for each in timings]
        slowdown = f"{factor(entry.worst.slowdown.value)} ({factor_span(entry.worst.slowdown)})" if entry.worst else "-"
        table.add_row(printable(entry.label), *cells, slowdown)
    return table


def _server_table(server: Server) -> Table:
    table = _table("server, measured", "offered", "on time", "late", "dropped", "refused", "failed", "other")
    for model in server.contention.models:
        other = model.invalid + model.abandoned
        counts = (model.offered, model.on_time, model.late, model.dropped, model.refused, model.failed, other)
        table.add_row(printable(model.name), *(f"{count:,}" for count in counts))
    return table
