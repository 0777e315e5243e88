import pytest

from benchmarks.gpu_contention import compare_policies, profile_and_predict
from benchmarks.policy_trial import SCENARIOS
from tests.benchmarks.modelled_gpu import modelled_testbed


def test_the_benchmark_on_a_modelled_gpu_predicts_and_gives_time_slices_no_gaps():
    bed = modelled_testbed(tick_s=2e-5)
    profile, predictions = profile_and_predict(bed, 1.0)
    assert profile.together[0].slowdown.value == pytest.approx(2.4, rel=0.1)
    assert not {round(each.outside_gbps, -2) for each in predictions} & {
        round(point.outside_gbps, -2) for point in profile.loads
    }

    comparison = compare_policies(bed, profile, SCENARIOS[1], 0.4, 2)
    shares = {name: outcome.on_time_share for name, outcome in comparison.outcomes.items()}
    assert min(shares["contention"], shares["slices"]) > 0.9 > 0.1 > shares["fifo"]
    assert comparison.frame_ms == pytest.approx(8, rel=0.03)
    assert comparison.flood_per_s("slices") == pytest.approx(comparison.divisible_per_s, rel=0.05)
    assert comparison.flood_per_s("fifo") > comparison.flood_per_s(comparison.rival)  # but it loses the frames
