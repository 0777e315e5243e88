import numpy as np
import pytest

from engines.images import kernels
from engines.tasks.ranking import CompiledRanking


@pytest.mark.parametrize("softmax", [False, True])
def test_the_kernel_ranks_as_numpy_does(softmax):
    random, ranking = np.random.default_rng(0), CompiledRanking(kernels.library(), softmax=softmax)
    for count in (1, 2, 5, 63, 64, 65, 1000):
        for limit in (1, 5, 64):
            values = random.normal(0, 30, (1, count)).round().astype(np.float32)  # with ties
            shares = np.exp(values[0] - values.max().astype(float))
            order = (-values[0]).argsort(kind="stable")[:limit]
            scores, indices = ranking.best(values, limit)
            assert indices.tolist() == order.tolist()
            assert scores == pytest.approx((shares / shares.sum() if softmax else values[0])[order], rel=1e-6)


@pytest.mark.parametrize(
    ("values", "limit"),
    [(np.float32([1, np.nan]), 1), (np.float32([np.inf, 1]), 1), (np.ones(100, np.float32), 65), (np.ones(3), 1)],
)
def test_it_leaves_the_rest_to_numpy(values, limit):
    assert CompiledRanking(kernels.library(), softmax=True).best(values, limit) is None
