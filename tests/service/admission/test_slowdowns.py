import itertools

import pytest

from benchmarks.contention_curve import held_out_errors
from service.admission.curve import Curve, fit_curve, prior_curve
from service.admission.interface import CostEstimates, LoadPoint, Replica, SoloCost
from service.admission.priors import SlowdownPriors

A, B, C = Replica("a", "dla:0"), Replica("b", "gpu"), Replica("c", "dla:1")
SOLO = {A: SoloCost(0.004, 25), B: SoloCost(0.002, 60), C: SoloCost(0.004, 25)}


def test_the_fit_recovers_a_known_curve():
    truth = Curve(70, 45, 0.02)
    own, outside = zip(*itertools.product(range(10, 100, 15), range(10, 130, 15)), strict=True)
    fitted = fit_curve(own, outside, list(map(truth.slowdown, own, outside)))
    assert (fitted.knee_gbps, fitted.cap_gbps, fitted.slope) == pytest.approx((70, 45, 0.02), rel=0.01)


@pytest.mark.parametrize("points", [[(30, 40, 1.3)], [(30, 40, 1.0), (30, 80, 0.98)], [(0, 0, 1.0)]])
def test_any_measurements_give_a_curve_that_starts_at_one_and_never_falls(points):
    curve = fit_curve(*zip(*points, strict=True))
    slowdowns = [curve.slowdown(points[0][0], outside) for outside in range(0, 200, 10)]
    assert slowdowns[0] == 1
    assert slowdowns == sorted(slowdowns)
    assert curve.slowdown(*points[0][:2]) == pytest.approx(points[0][2])


def test_the_held_out_error_on_the_xavier_matrix(shared_data):
    errors = held_out_errors(shared_data / "contention" / "pccs_xavier_matrix.csv")
    assert errors["fitted curve, held out"].mean() <= 3


def test_the_prior_gives_what_is_reported_for_orin():
    curve = prior_curve(150)
    assert 1.09 < curve.slowdown(60, 25) < curve.slowdown(25, 60) < 1.3


def test_measured_mixes_come_first_then_pairs_then_the_curve_then_the_prior():
    pairs = {(A, frozenset([B])): 1.2, (A, frozenset([C])): 1.05}
    points = (LoadPoint(A, 30, 1.1), LoadPoint(A, 60, 1.5), LoadPoint(A, 90, 1.6))
    priors = SlowdownPriors(CostEstimates(SOLO, 150, pairs, points))
    assert priors.beside(A, [B]) == (1.2, "measured")
    assert priors.beside(A, [B, C]) == (pytest.approx(1.26), "measured")
    assert priors.beside(C, [B]) == (pytest.approx(1.5, abs=0.02), "curve")  # from the other core's points
    assert priors.beside(B, [A])[1] == "prior"
    assert [priors.under_load(A, load) for load in (0, 30, 60, 90)] == pytest.approx([1, 1.1, 1.5, 1.6])
    together = SlowdownPriors(CostEstimates(SOLO, 150, {**pairs, (A, frozenset([B, C])): 1.4}))
    assert together.beside(A, [B, C]) == (1.4, "measured")


def test_between_its_own_points_a_victim_is_never_helped_by_more_load():
    measured = [(1525, 1.111), (2587, 1.315), (3227, 1.593), (3812, 2.076), (4025, 3.265), (4057, 3.067)]  # an H200
    priors = SlowdownPriors(CostEstimates(SOLO, 4100, points=tuple(LoadPoint(A, *point) for point in measured)))
    slowdowns = [priors.under_load(A, load) for load in range(0, 5000, 20)]
    assert slowdowns == sorted(slowdowns)
    assert priors.under_load(A, 2104) == pytest.approx(1.2, rel=0.02)  # as measured there


def test_decoding_counts_as_demand():
    busy_host = SlowdownPriors(CostEstimates({**SOLO, B: SoloCost(0.002, 60, host_bytes=20e6)}, 150))
    assert busy_host.pressure_gbps(B) == pytest.approx(70)
    assert busy_host.beside(A, [B])[0] > SlowdownPriors(CostEstimates(SOLO, 150)).beside(A, [B])[0]
