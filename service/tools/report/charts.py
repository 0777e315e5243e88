"""The report's charts. Each is small enough to be read on a phone, and has a table beside it in the page."""

from collections.abc import Sequence

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from service.admission.interface import POLICIES
from service.models.profiles import Interval
from service.tools.report.capacity import Capacity
from service.tools.report.figures import Figures, ReplicaFigures
from service.tools.report.svg import COLOURS, drawing
from service.tools.report.words import bandwidth, factor, listed, number, setting

SERIES = ("cool", "green", "plum", "hot")
BAR = 0.56
ROW_INCHES = 0.36
LABELLED_ROW_INCHES = 0.5


def timings_chart(key: str, figures: Figures, entry: ReplicaFigures) -> Markup:
    """Each bar has its words above it, since a co-runner's name is too long for a margin."""
    with drawing(0.64 + LABELLED_ROW_INCHES * (3 if entry.worst else 2), left_inches=0.1) as chart:
        rows = [("alone", entry.alone, "calm"), (f"alone at {setting(entry.rate_per_s)} a second", entry.paced, "calm")]
        if entry.worst:
            others = chart.name(listed(figures.names(entry.worst.beside)), longest=40)
            rows.append((f"beside {others}", entry.worst.timing, "hot" if entry.harmed else "cool"))
        # One wild interval must not flatten the bars; the table has its ends.
        ends = [max(timing.mean_ms.value, min(timing.p99_ms.high, 1.5 * timing.p99_ms.value)) for _, timing, _ in rows]
        longest = 1.05 * max(ends)
        for row, (label, timing, colour) in enumerate(rows):
            chart.axes.barh(row + 0.2, timing.mean_ms.value, 0.4, color=COLOURS[colour])
            _whisker(chart.axes, timing.p99_ms, row + 0.2, longest)
            words = f"{label}: {number(timing.mean_ms.value)} ms"
            chart.axes.annotate(words, (0, row), (3, 3), textcoords="offset points", color=COLOURS["ink"])
        _label_rows(chart.axes, [""] * len(rows), longest, "run time, ms")
        return chart.inline(key, f"Run times of {entry.name}, alone and together")


def curve_chart(key: str, entry: ReplicaFigures) -> Markup:
    slowdowns = [slowed.slowdown for slowed in (*entry.loads, entry.control) if slowed]
    with drawing(2.5, left_inches=0.62) as chart:
        axes = chart.axes
        axes.axhline(1, color=COLOURS["muted"], linewidth=0.8)
        if entry.curve:
            axes.plot(*zip(*entry.curve, strict=True), color=COLOURS["cool"], linewidth=2)
        for load in entry.loads:
            _point(axes, load.outside_gbps, load.slowdown, "ink")
        if entry.control:
            _point(axes, 0, entry.control.slowdown, "card")
        widest = entry.loads[-1].outside_gbps or 1.0
        if entry.harmed and entry.cause and entry.cause.others_gbps <= 3 * widest:
            _point(axes, entry.cause.others_gbps, entry.harmed.slowdown, "hot", marker="s")
            widest = max(widest, entry.cause.others_gbps)
            slowdowns.append(entry.harmed.slowdown)
        # At least a tenth high, so that noise does not look like a slope.
        low, high = min(1.0, *(each.low for each in slowdowns)), max(1.1, *(each.high for each in slowdowns))
        axes.set(xlim=(-0.04 * widest, 1.04 * widest), ylim=(low - 0.06 * (high - low), high + 0.06 * (high - low)))
        axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: factor(value)))
        _scale(axes, "outside load, GB/s")
        axes.grid(axis="y")
        axes.spines["left"].set_visible(False)
        return chart.inline(key, f"Slowdown of {entry.name} against outside bandwidth")


def demand_chart(key: str, figures: Figures) -> Markup:
    demands = [figures[label].demand_gbps for label in figures.drawing]
    return bandwidth_chart(key, demands, figures.peak_gbps, figures.profile.board.peak_gbps)


def bandwidth_chart(key: str, demands: Sequence[float], peak_gbps: float, theoretical_gbps: float | None) -> Markup:
    peaks = {"sustainable": peak_gbps} | ({"theoretical": theoretical_gbps} if theoretical_gbps else {})
    with drawing(0.64 + ROW_INCHES * (1 + len(peaks)), left_inches=0.98) as chart:
        for index, gbps in enumerate(demands):
            chart.axes.barh(0, gbps, BAR, left=sum(demands[:index]), color=COLOURS[SERIES[index % len(SERIES)]])
        chart.axes.barh(range(1, 1 + len(peaks)), list(peaks.values()), BAR, color=COLOURS["calm"])
        ends = [sum(demands), *peaks.values()]
        _label_ends(chart.axes, ends, [bandwidth(end) for end in ends])
        _label_rows(chart.axes, ["demand", *peaks], 1.2 * max(ends) or 1.0, "GB/s")
        return chart.inline(key, "Demand for memory bandwidth against the peak")


def capacity_chart(key: str, capacity: Capacity) -> Markup:
    row = capacity.rows[capacity.typical]
    totals = [row.total(policy) for policy in POLICIES]
    with drawing(0.64 + ROW_INCHES * len(POLICIES), left_inches=0.95) as chart:
        colours = [COLOURS["cool" if policy == "contention" else "calm"] for policy in POLICIES]
        chart.axes.barh(range(len(POLICIES)), totals, BAR, color=colours)
        _label_ends(chart.axes, totals, [setting(total) for total in totals])
        who = chart.name(capacity.others[0]) if len(capacity.others) == 1 else "the other models"
        _label_rows(chart.axes, POLICIES, 1.2 * max(totals) or 1.0, f"{who}, requests a second")
        return chart.inline(key, "The rate that can be held under each policy")


def _whisker(axes: Axes, interval: Interval, row: float, longest: float) -> None:
    axes.plot([interval.low, min(interval.high, longest)], [row, row], color=COLOURS["ink"], linewidth=1.2)
    if interval.high > longest:
        axes.plot(longest, row, ">", color=COLOURS["ink"], markersize=6, clip_on=False, gid="cut")
    axes.plot(interval.value, row, "D", color=COLOURS["ink"], markersize=4.5)


def _point(axes: Axes, gbps: float, slowdown: Interval, fill: str, marker: str = "o") -> None:
    edge = COLOURS["hot" if fill == "hot" else "ink"]
    axes.plot([gbps, gbps], [slowdown.low, slowdown.high], color=edge, linewidth=1.2)
    axes.plot(gbps, slowdown.value, marker, color=edge, markerfacecolor=COLOURS[fill], markersize=5.5)


def _label_ends(axes: Axes, ends: Sequence[float], labels: Sequence[str]) -> None:
    for row, (end, label) in enumerate(zip(ends, labels, strict=True)):
        axes.annotate(label, (end, row), (5, 0), textcoords="offset points", va="center", color=COLOURS["ink"])


def _scale(axes: Axes, unit: str) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.6g}")
    axes.set_xlabel(unit)


def _label_rows(axes: Axes, labels: Sequence[str], longest: float, unit: str) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(0, longest), ylim=(len(labels) - 0.45, -0.55))
    _scale(axes, unit)
    axes.grid(axis="x")
    axes.spines["bottom"].set_visible(False)
