"""The one rule for percentiles."""

import math
from collections.abc import Sequence


def nearest_rank(ordered: Sequence[float], percent: int) -> float:
    """Of at least one value, ascending."""
    return ordered[math.ceil(len(ordered) * percent / 100) - 1]
