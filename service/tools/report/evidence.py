"""What a measured slowdown shows, and how much of it DRAM can be blamed for."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from service.models.profiles import Interval, RunTimes, Slowed, UnderLoad

Verdict = Literal["slower", "faster", "same", "unclear"]

# An interval can be narrower than the drift between two profiles, so a smaller change is never trusted.
LEAST_CHANGE = 1.01
UNCERTAIN = 1.1  # an interval that reaches this far could hide contention that matters
LEAST_RUNS = 10
WIDEST_SHARE = 0.5  # between the least and the most of a slowdown that the intervals let DRAM explain


def judge(slowdown: Interval) -> Verdict:
    if slowdown.low > 1 and slowdown.value >= LEAST_CHANGE:
        return "slower"
    if slowdown.high < 1 and slowdown.value <= 1 / LEAST_CHANGE:
        return "faster"
    return "unclear" if slowdown.high >= UNCERTAIN else "same"


def verdict(slowed: Slowed) -> Verdict:
    return judge(slowed.slowdown) if slowed.timing.runs >= LEAST_RUNS else "unclear"


def is_noisy(slowed: Slowed) -> bool:
    return slowed.slowdown.is_wide or verdict(slowed) == "unclear"


def was_throttled(*timings: RunTimes) -> bool:
    return any(timing.throttled_repeats for timing in timings)


def dram_share(slowdown: Interval, gbps: float, loads: Sequence[UnderLoad], beside_control: Slowed) -> float | None:
    """The part of a slowdown that this much outside traffic explains. None where it is too noisy to tell."""
    control = beside_control.slowdown

    def share(parts: Sequence[float], whole: float) -> float:
        """Slowdowns multiply, so their logarithms add up."""
        part = float(np.interp(gbps, [0.0, *(load.outside_gbps for load in loads)], [1.0, *parts]))
        return min(1.0, math.log(max(1.0, part)) / math.log(max(whole, LEAST_CHANGE)))

    least = share([load.slowdown.low / max(1.0, control.high) for load in loads], slowdown.high)
    most = share([load.slowdown.high / max(1.0, control.low) for load in loads], slowdown.low)
    if most - least > WIDEST_SHARE or any(each.timing.runs < LEAST_RUNS for each in (*loads, beside_control)):
        return None
    # DRAM is blamed only where the load slows the model beyond noise, and more than the control's interval allows.
    parts = [
        load.slowdown.value / max(1.0, control.value)
        if verdict(load) == "slower" and load.slowdown.value > control.high
        else 1.0
        for load in loads
    ]
    return round(share(parts, slowdown.value), 2)
