from dataclasses import replace

import pytest

from service.admission.interface import Admission, Refusal, SchedulerSettings
from service.admission.scheduler import Scheduler
from service.tools.simulator.simulation import simulate
from service.tools.simulator.world import Arrivals, Change
from tests.service.admission.harness import Harness, estimates_of, model, world


def test_one_spike_changes_little_and_a_lasting_change_is_adopted():
    harness = Harness(model("a", "gpu", 10))
    for run in [10] * 30 + [400, 10]:
        harness.serve("a", run)
    assert harness.replica("a").correction == pytest.approx(1, abs=0.01)
    for _ in range(4):
        harness.serve("a", 15)
    assert harness.replica("a").correction == pytest.approx(1.5, abs=0.03)


def test_a_slow_first_run_is_not_believed():
    harness = Harness(model("a", "gpu", 10, deadline=15))
    harness.serve("a", 300, prepare=200, reply=100, deadline=5000)
    assert isinstance(harness.offer("a"), Admission)


def test_corrections_expire():
    harness = Harness(model("a", "gpu", 10))
    for _ in range(5):
        harness.serve("a", 50)
    assert harness.replica("a").solo_s == pytest.approx(0.05, rel=0.1)
    harness.wait(11_000)
    assert harness.replica("a").solo_s == pytest.approx(0.01)


def test_a_belief_that_is_far_too_slow_is_tested_against_the_models_own_deadline():
    harness = Harness(model("a", "gpu", 100, deadline=20))
    assert isinstance(harness.offer("a"), Refusal)
    harness.wait(4100)
    for _ in range(3):
        harness.serve("a", 10)


def test_one_stall_of_many_replies_is_one_outlier():
    harness = Harness(model("a", "gpu", 1, deadline=20))
    jobs = []
    for _ in range(6):
        jobs.append(harness.start("a"))
        harness.wait(1)
        harness.scheduler.finished(jobs[-1], harness.now, 0.001)
    harness.wait(300)
    for job in jobs:
        harness.scheduler.completed(job, harness.now)
    assert isinstance(harness.offer("a"), Admission)


def test_the_time_to_the_reply_is_left_free():
    harness = Harness(model("a", "gpu", 10))
    for _ in range(20):
        harness.serve("a", 10, reply=5)
    assert isinstance(harness.offer("a", deadline=14), Refusal)
    assert harness.offer("a").expected_finish - harness.now == pytest.approx(0.015, abs=0.001)


def test_a_slow_clock_is_told_from_a_harmful_co_runner_with_no_profile():
    models = [model("a", "dla:0", 4, slowdown=2.4), model("b", "gpu", 3, slowdown=1.1)]
    slowed = world(models, {"a": 60, "b": 150}, profiled=False, changes=[Change(0, {"dla:0": 0.8})])
    a, b = simulate(slowed).snapshot.replicas
    assert (a.correction, b.correction) == pytest.approx((1.25, 1), rel=0.02)
    assert (a.mixes[0].predicted, b.mixes[0].predicted) == pytest.approx((2.4, 1.1), rel=0.02)
    assert a.mixes[0].observed == pytest.approx(2.4, rel=0.1)
    assert a.predicted_slowdown == pytest.approx(a.observed_slowdown, rel=0.05)
    assert a.source == "prior"


def test_unexplained_traffic_is_outside_load_and_a_stale_reading_is_unknown():
    harness = Harness(model("a", "gpu", 10, deadline=12))
    assert harness.scheduler.snapshot().outside_gbps is None
    harness.scheduler.observe_bandwidth(80)
    assert harness.scheduler.snapshot().outside_gbps == 80
    assert isinstance(harness.offer("a"), Refusal)
    harness.wait(4000)
    assert harness.scheduler.snapshot().outside_gbps is None
    assert isinstance(harness.offer("a"), Admission)


@pytest.mark.parametrize("reading", [None, 0.0, float("nan"), float("inf")])
def test_a_useless_reading_is_unknown(reading):
    harness = Harness(model("a", "gpu", 10))
    harness.scheduler.observe_bandwidth(80)
    harness.scheduler.observe_bandwidth(reading)
    assert harness.scheduler.snapshot().outside_gbps is None


@pytest.mark.parametrize("outside", [0, 50])
def test_our_own_traffic_is_not_outside_load_and_outside_load_is_not_counted_twice(outside):
    loaded = world(
        [model("a", "gpu", 5)], {"a": Arrivals("periodic", 100)}, seconds=5, changes=[Change(1, outside_gbps=outside)]
    )
    snapshot = simulate(loaded).snapshot
    assert snapshot.own_gbps == pytest.approx(15, abs=0.5)
    assert snapshot.outside_gbps == pytest.approx(outside, abs=1)
    assert snapshot.replicas[0].correction == pytest.approx(1, abs=0.02)


def test_late_news_of_an_end_is_not_taken_for_an_overlap():
    harness = Harness(model("a", "dla:0", 10, slowdown=2), model("b", "gpu", 10, slowdown=2))
    for _ in range(10):
        first = harness.start("b")
        ended = harness.now + 0.01
        harness.wait(10)
        second = harness.start("a")
        harness.wait(8)
        harness.scheduler.snapshot()
        harness.scheduler.finished(first, ended, 0.01)
        harness.wait(2)
        harness.scheduler.finished(second, harness.now, 0.01)
    assert harness.replica("a").mixes[0].predicted == pytest.approx(2)
    assert (harness.replica("a").correction, harness.replica("b").correction) == pytest.approx((1, 1), abs=0.01)


def test_the_handover_to_a_lane_is_not_stretched_by_a_co_runner():
    harness = Harness(model("a", "dla:0", 1, slowdown=3), model("b", "gpu", 100))
    for _ in range(40):
        job = harness.admit("a")
        harness.grants()
        harness.wait(2)
        harness.scheduler.started(job, harness.now)
        harness.finish(job, 1)
    harness.start("b")
    assert harness.offer("a").expected_finish - harness.now == pytest.approx(0.005, rel=0.03)


def unprofiled(models, peak_gbps):
    return replace(estimates_of(models, profiled=False), peak_gbps=peak_gbps)


def test_revised_beliefs_predict_as_if_they_had_been_held_from_the_start():
    models = [model("a", "dla:0", 10, demand=60), model("b", "gpu", 10, demand=20)]
    clamped = [model("a", "dla:0", 10, demand=41.8), models[1]]
    terms, settings = [each[0] for each in models], SchedulerSettings(budget_gbps=70)
    late, early = (
        Scheduler(terms, estimates, settings, lambda: 0.0)
        for estimates in (unprofiled(clamped, 41.8), unprofiled(models, 71.7))
    )
    (wrong,), (right,) = (each.snapshot().replicas[0].mixes for each in (late, early))
    assert wrong.predicted != pytest.approx(right.predicted, rel=0.01)
    late.revise(unprofiled(models, 71.7))
    assert late.snapshot() == early.snapshot()


def test_a_revision_keeps_the_queue_and_what_runs_have_shown():
    models = [model("a", "gpu", 10)]
    harness = Harness(*models)
    for _ in range(30):
        harness.scheduler.observe_bandwidth(100)
        harness.serve("a", 15)
    waiting = harness.admit("a")
    before = harness.offer("a")
    harness.scheduler.remove(harness.last_id)
    harness.scheduler.revise(unprofiled([model("a", "gpu", 20)], 71.7))
    assert harness.offer("a").expected_finish - harness.now == pytest.approx(
        before.expected_finish - harness.now, rel=0.001
    )
    assert harness.grants() == [waiting]
