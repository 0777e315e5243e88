"""From a figure for each size of run to one for each number of inputs. An engine pads a batch to its next size."""

import itertools
from collections.abc import Mapping


def by_count(by_size: Mapping[int, float]) -> tuple[float, ...]:
    return tuple(by_size[min(size for size in by_size if size >= count)] for count in range(1, max(by_size) + 1))


def times_by_count(by_size: Mapping[int, float]) -> tuple[float, ...]:
    """Noise must not make more inputs seem quicker than fewer."""
    return tuple(itertools.accumulate(by_count(by_size), max))
