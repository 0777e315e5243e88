from dataclasses import replace

import pytest

from benchmarks.gpu_contention import PACINGS, compare_policies, profile_and_predict, verdicts
from tests.benchmarks.modelled_gpu import modelled_testbed


def test_the_benchmark_on_a_modelled_gpu_tells_met_from_missed():
    bed = modelled_testbed(tick_s=2e-5)
    profile, predictions = profile_and_predict(bed, 1.0)
    assert profile.together[0].slowdown.value == pytest.approx(2.4, rel=0.1)
    assert not {round(each.outside_gbps, -2) for each in predictions} & {
        round(point.outside_gbps, -2) for point in profile.loads
    }

    comparison = compare_policies(bed, profile, PACINGS[0], 0.4)
    assert comparison.outcomes["contention"].on_time_share > 0.9 > 0.1 > comparison.outcomes["fifo"].on_time_share
    assert 0 < comparison.outcomes["turns"].flood_per_s <= 1.05 * comparison.turns_bound_per_s
    with_idle_turns = {**comparison.outcomes, "turns": replace(comparison.outcomes["turns"], flood_per_s=1.0)}
    assert replace(comparison, outcomes=with_idle_turns).gain == comparison.gain  # the harness's gaps earn nothing

    wrong = [replace(each, predicted=1.1 * each.measured) for each in predictions]
    swapped = {**comparison.outcomes, "contention": comparison.outcomes["fifo"], "turns": comparison.outcomes["fifo"]}
    assert list(verdicts(wrong, replace(comparison, outcomes=swapped)).values()) == [False, True, False]
