"""Whatever a stall has taught the scheduler, it unlearns once the stall is over."""

import pytest

from service.admission.interface import Admission, Refusal
from tests.service.admission.harness import Harness, model

each_stage = pytest.mark.parametrize("stage", ["run", "prepare", "reply"])


def stall(harness, stage):
    for _ in range(5):
        harness.serve("a", **{"run": 10, stage: 200}, deadline=5000)


def stalled_on_dla_0(stage):
    harness = Harness(model("a", "dla:0 dla:1", 10, deadline=28))
    harness.scheduler.lane_down("dla:1")
    stall(harness, stage)
    harness.scheduler.lane_up("dla:1")
    return harness


def devices_of_a_burst(harness):
    """Of those that are admitted. None of them runs."""
    answers = [(harness.offer("a"), harness.last_id) for _ in range(6)]
    for _, job in answers:
        harness.scheduler.remove(job)
    return [answer.device for answer, _ in answers if isinstance(answer, Admission)]


def two_models():
    harness = Harness(model("a", "dla:0", 10, slowdown=1.2, deadline=5000), model("b", "gpu", 10, deadline=5000))
    for _ in range(30):
        harness.serve("a", 10)
    return harness


def run_beside_b(harness, run, *, share=1.0):
    """`b` runs for the first part of it, and then leaves without teaching anything."""
    job, other = harness.start("a"), harness.start("b")
    harness.wait(share * run)
    harness.scheduler.remove(other)
    harness.wait((1 - share) * run)
    harness.scheduler.finished(job, harness.now, run / 1e3)


def slowdown_of_a(harness):
    return harness.replica("a").mixes[0].predicted


@each_stage
def test_a_probe_ends_the_refusals(stage):
    harness = Harness(model("a", "gpu", 10, deadline=20))
    stall(harness, stage)
    assert isinstance(harness.offer("a"), Refusal)
    harness.wait(260)
    for _ in range(20):
        harness.serve("a", 10)


@each_stage
def test_a_probe_is_kept_for_a_request_that_no_other_replica_takes(stage):
    harness = stalled_on_dla_0(stage)
    for _ in range(200):
        harness.serve("a", 10)
    assert devices_of_a_burst(harness) == ["dla:1", "dla:1", "dla:0"]


@each_stage
def test_a_raised_estimate_expires_though_a_probe_never_ran(stage):
    harness = stalled_on_dla_0(stage)
    for _ in range(22):
        devices_of_a_burst(harness)
        harness.wait(500)
    assert sorted(devices_of_a_burst(harness)) == ["dla:0", "dla:0", "dla:1", "dla:1"]


def test_the_margin_for_a_stall_of_unknown_cause_expires():
    harness = two_models()
    for _ in range(3):
        run_beside_b(harness, 100)
    harness.wait(11_000)
    assert [isinstance(harness.offer("a", deadline=36), Admission) for _ in range(4)] == [True, True, True, False]


def test_a_slowdown_expires_though_its_rare_runs_are_all_taken_for_outliers():
    harness = two_models()
    for _ in range(10):
        run_beside_b(harness, 30)
    for _ in range(10):
        harness.serve("a", 10)
    assert slowdown_of_a(harness) > 2
    for _ in range(12):
        run_beside_b(harness, 12)
        harness.serve("a", 10)
        harness.wait(1000)
    assert slowdown_of_a(harness) == pytest.approx(1.2, rel=0.02)


def test_a_slowdown_never_grows_too_large_for_runs_to_correct():
    harness = two_models()
    for run in [300, 300, 300, 10] * 8:
        run_beside_b(harness, run, share=0.7)
    for _ in range(200):
        run_beside_b(harness, 11.3, share=0.7)
        harness.serve("a", 10)
    assert (slowdown_of_a(harness), harness.replica("a").correction) == pytest.approx((1.2, 1), rel=0.05)
