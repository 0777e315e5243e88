"""How many inputs the GPU runs at once."""

import math

from engines.core.plan import Plan

DEFAULT_BATCH = 16
SMALL_INPUT = 3 * 224 * 224  # values. A batch of larger inputs has no more values than the default batch of these
LEAST_DEFAULT = 4  # a smaller batch does not repay a second build
MOST_DEFAULT_GRAPH_BYTES = 256 << 20  # in FP32. The engine for batches holds the weights a second time
STATIONS = 2  # sets of device buffers, so that one batch's copies overlap another's run
FIRST_SHARING_PROFILES = (8, 6)  # before this TensorRT, each execution context needs an optimisation profile


def default_max_batch(plan: Plan, graph_bytes: int) -> int:
    values = sum(math.prod(spec.shape) for spec in plan.inputs)
    most = min(DEFAULT_BATCH, DEFAULT_BATCH * SMALL_INPUT // max(values, 1))
    if most < LEAST_DEFAULT or graph_bytes > MOST_DEFAULT_GRAPH_BYTES:
        return 1
    return 1 << (most.bit_length() - 1)


def batch_sizes(max_batch: int, *, shares_profile: bool) -> tuple[int, ...]:
    """Those above one that get a CUDA graph. A batch runs as the first that holds it.

    Each optimisation profile lengthens the build, so there are fewer where each needs its own.
    """
    steps = (2, 3) if shares_profile else (2,)
    sizes = {step << power for power in range(max_batch.bit_length()) for step in steps}
    return tuple(sorted(size for size in {*sizes, max_batch} if 1 < size <= max_batch))
