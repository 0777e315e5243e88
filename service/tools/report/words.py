"""Figures as they are written in sentences and tables."""

import math
from collections.abc import Iterable

from service.models.profiles import Interval


def number(value: float) -> str:
    """Three significant digits, and never an exponent. Below a millionth of any unit here, it is nothing."""
    if abs(value) < 1e-6:
        return "0"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(float(f'{value:.3g}')))))}f}"


def bandwidth(gbps: float) -> str:
    """An average of traffic fades for ever, and no counter resolves less than 10 MB/s."""
    return number(gbps) if gbps >= 1 else setting(round(gbps, 2))


def setting(value: float) -> str:
    """A figure that somebody chose, such as a deadline, with no zeros added."""
    return f"{value:,.3f}".rstrip("0").rstrip(".")


def percent(share: float) -> str:
    return f"{share:.1%}".replace(".0%", "%") if share < 0.095 or 0.99 < share < 1 else f"{share:.0%}"


def factor(slowdown: float) -> str:
    return f"{slowdown:.2f}\N{MULTIPLICATION SIGN}"


def longer(slowdown: float) -> str:
    """Completes "takes ..."."""
    return f"{percent(round(slowdown, 2) - 1)} longer" if slowdown < 1.995 else f"{slowdown:.2f} times as long"


def span(interval: Interval) -> str:
    return f"{number(interval.low)}\N{EN DASH}{number(interval.high)}"


def factor_span(interval: Interval) -> str:
    return f"{interval.low:.2f}\N{EN DASH}{interval.high:.2f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Iterable[str]) -> str:
    *most, last = dict.fromkeys(items)
    return f"{', '.join(most)} and {last}" if most else last


def round_up(value: float) -> float:
    """To two significant digits."""
    digits = 1 - math.floor(math.log10(value))
    return round(math.ceil(round(value * 10.0**digits, 6)) / 10.0**digits, max(digits, 0))


def round_down(value: float, digits: int = 3) -> float:
    if value <= 0:
        return 0.0
    places = digits - 1 - math.floor(math.log10(value))
    return round(math.floor(round(value * 10.0**places, 6)) / 10.0**places, max(places, 0))


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def printable(text: str) -> str:
    """A name from a file or a server must not steer the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
