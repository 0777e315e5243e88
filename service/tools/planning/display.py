"""A plan's tables, as text for a terminal or a page."""

from typing import NamedTuple

from service.tools.planning.answer import CameraPlan, count_of, some_of
from service.tools.simulator.capacity import ON_TIME_SHARE, USABLE_CORE_SHARE

METHOD = (
    f"Cameras fit if {ON_TIME_SHARE:.0%} of their frames and of every model's requests are on time, with their crops, "
    f"and the CPU is at most {USABLE_CORE_SHARE:.0%} busy."
)


class TextTable(NamedTuple):
    headings: list[str]
    rows: list[list[str]]  # the first cell names the row


def tables_of(plan: CameraPlan) -> list[TextTable]:
    return [table for table in (_usage(plan), _deadlines(plan)) if table.rows]


def counts_of(plan: CameraPlan) -> TextTable:
    """The numbers in its sentences."""
    counts = {"configured": plan.cameras, "the most that fit": plan.most_cameras}
    counts |= {"room for more": plan.more_cameras} if plan.fits else {}
    counts |= {"something runs out with": plan.bottleneck.cameras} if plan.bottleneck else {}
    if plan.deadline_cameras > plan.most_cameras:
        counts["fit with the suggested deadlines"] = plan.deadline_cameras
    return TextTable(["", "cameras"], [[name, str(count)] for name, count in counts.items()])


def assumption_lines(plan: CameraPlan) -> list[str]:
    return [
        f"{some_of(each.names)}{': ' * bool(each.names)}{each.text}"
        + (f" ({'given by' if each.given else 'set with'} {each.flag})." if each.flag else ".")
        for each in plan.assumptions
    ]


def _usage(plan: CameraPlan) -> TextTable:
    if not (usage := plan.usage):
        return TextTable([], [])
    rows = [[device, *(f"{each.devices[device]:.0%}" for each in usage)] for device in usage[0].devices]
    rows.append([f"CPU cores, of {plan.cpu_cores}", *(f"{sum(each.cores.values()):.2f}" for each in usage)])
    rows += [[f"of those, {work}", *(f"{each.cores[work]:.2f}" for each in usage)] for work in usage[0].cores]
    return TextTable(["busy with", *(count_of(each.cameras) for each in usage)], rows)


def _deadlines(plan: CameraPlan) -> TextTable:
    rows = [
        [
            some_of([table.partition(".")[2] for table in row.tables]) if plan.cameras else row.tables[0],
            row.model,
            *("-" if each is None else f"{each:g}" for each in (row.per_second, row.deadline_ms, row.p99_ms)),
            f"{row.suggested_ms:g}",
        ]
        for row in plan.deadlines
    ]
    headings = ["calls", "a second", "deadline, ms", "p99, ms", "can hold, ms"]
    return TextTable([f"with {count_of(plan.deadline_cameras)}", *headings], rows)
