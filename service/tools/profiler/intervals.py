"""Confidence intervals from repeats.

Runs within a repeat share its clocks, caches and neighbours, so the repeat, not the run, is the independent unit.
Everything is done on logarithms, since noise in run times is relative.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from engines.core.tensors import Array
from service.common.percentiles import nearest_rank
from service.models.profiles import Interval, RunTimes

_T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)  # by degrees of freedom, from 1


def timing(repeats: Sequence[Array], throttled: Sequence[bool | None] = ()) -> RunTimes:
    """From each repeat's run times, in seconds. Repeats weigh alike, so two means divide to their slowdown."""
    return RunTimes(
        mean_ms=_geometric_mean([1000 * runs.mean() for runs in repeats]),
        p50_ms=_jackknife(repeats, lambda runs: nearest_rank(np.sort(runs).tolist(), 50)),
        p99_ms=_jackknife(repeats, lambda runs: nearest_rank(np.sort(runs).tolist(), 99)),
        runs=sum(map(len, repeats)),
        throttled_repeats=throttled.count(True) if set(throttled) - {None} else None,
    )


def slowdown(slowed: Sequence[Array], alone: Sequence[Array]) -> Interval:
    """Compares each repeat with its own time alone, which cancels slow drift such as heating."""
    return _geometric_mean([runs.mean() / base.mean() for runs, base in zip(slowed, alone, strict=True)])


def _geometric_mean(values: Sequence[float]) -> Interval:
    logs = np.log(values)
    return _interval(math.exp(logs.mean()), logs.std(ddof=1) / math.sqrt(len(logs)), len(logs))


def _jackknife(repeats: Sequence[Array], statistic: Callable[[Array], object]) -> Interval:
    def milliseconds(parts: Sequence[Array]) -> float:
        return 1000 * float(np.asarray(statistic(np.concatenate(parts))))

    count = len(repeats)
    without_one = np.log([milliseconds([*repeats[:left], *repeats[left + 1 :]]) for left in range(count)])
    return _interval(milliseconds(repeats), math.sqrt((count - 1) * without_one.var()), count)


def _interval(value: float, log_error: float, repeats: int) -> Interval:
    freedom = repeats - 1
    student = _T_95[freedom - 1] if freedom <= len(_T_95) else 1.96 + 2.65 / freedom
    factor = math.exp(student * log_error)
    return Interval(value=rounded(value), low=rounded(value / factor), high=rounded(value * factor))


def rounded(value: float) -> float:
    return float(f"{value:.5g}")
