from dataclasses import replace

import pytest

from service.admission.scheduler import Scheduler
from service.admission.terms import Admission, Refusal, Settings
from service.reports.simulation import simulate
from service.reports.world import Arrivals, Change
from tests.service.admission.rig import Rig, beliefs_of, model, world


def test_one_spike_changes_little_and_a_lasting_change_is_adopted():
    rig = Rig(model("a", "gpu", 10))
    for run in [10] * 30 + [400, 10]:
        rig.serve("a", run)
    assert rig.replica("a").correction == pytest.approx(1, abs=0.01)
    for _ in range(4):
        rig.serve("a", 15)
    assert rig.replica("a").correction == pytest.approx(1.5, abs=0.03)


def test_a_slow_first_run_is_not_believed():
    rig = Rig(model("a", "gpu", 10, deadline=15))
    rig.serve("a", 300, prepare=200, reply=100, deadline=5000)
    assert isinstance(rig.offer("a"), Admission)


def test_corrections_expire():
    rig = Rig(model("a", "gpu", 10))
    for _ in range(5):
        rig.serve("a", 50)
    assert rig.replica("a").solo_s == pytest.approx(0.05, rel=0.1)
    rig.wait(11_000)
    assert rig.replica("a").solo_s == pytest.approx(0.01)


@pytest.mark.parametrize("stage", ["run", "prepare", "reply"])
def test_after_a_stall_a_probe_ends_the_refusals(stage):
    rig = Rig(model("a", "gpu", 10, deadline=20))
    for _ in range(5):
        rig.serve("a", **{"run": 10, stage: 200}, deadline=5000)
    assert isinstance(rig.offer("a"), Refusal)
    rig.wait(260)
    for _ in range(20):
        rig.serve("a", 10)


def test_a_belief_that_is_far_too_slow_is_tested_against_the_models_own_deadline():
    rig = Rig(model("a", "gpu", 100, deadline=20))
    assert isinstance(rig.offer("a"), Refusal)
    rig.wait(4100)
    for _ in range(3):
        rig.serve("a", 10)


def test_one_stall_of_many_replies_is_one_outlier():
    rig = Rig(model("a", "gpu", 1, deadline=20))
    jobs = []
    for _ in range(6):
        jobs.append(rig.start("a"))
        rig.wait(1)
        rig.scheduler.finished(jobs[-1], rig.now, 0.001)
    rig.wait(300)
    for job in jobs:
        rig.scheduler.completed(job, rig.now)
    assert isinstance(rig.offer("a"), Admission)


def test_the_time_to_the_reply_is_left_free():
    rig = Rig(model("a", "gpu", 10))
    for _ in range(20):
        rig.serve("a", 10, reply=5)
    assert isinstance(rig.offer("a", deadline=14), Refusal)
    assert rig.offer("a").expected_finish - rig.now == pytest.approx(0.015, abs=0.001)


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
    rig = Rig(model("a", "gpu", 10, deadline=12))
    assert rig.scheduler.snapshot().outside_gbps is None
    rig.scheduler.observe_bandwidth(80)
    assert rig.scheduler.snapshot().outside_gbps == 80
    assert isinstance(rig.offer("a"), Refusal)
    rig.wait(4000)
    assert rig.scheduler.snapshot().outside_gbps is None
    assert isinstance(rig.offer("a"), Admission)


@pytest.mark.parametrize("reading", [None, 0.0, float("nan"), float("inf")])
def test_a_useless_reading_is_unknown(reading):
    rig = Rig(model("a", "gpu", 10))
    rig.scheduler.observe_bandwidth(80)
    rig.scheduler.observe_bandwidth(reading)
    assert rig.scheduler.snapshot().outside_gbps is None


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
    rig = Rig(model("a", "dla:0", 10, slowdown=2), model("b", "gpu", 10, slowdown=2))
    for _ in range(10):
        first = rig.start("b")
        ended = rig.now + 0.01
        rig.wait(10)
        second = rig.start("a")
        rig.wait(8)
        rig.scheduler.snapshot()
        rig.scheduler.finished(first, ended, 0.01)
        rig.wait(2)
        rig.scheduler.finished(second, rig.now, 0.01)
    assert rig.replica("a").mixes[0].predicted == pytest.approx(2)
    assert (rig.replica("a").correction, rig.replica("b").correction) == pytest.approx((1, 1), abs=0.01)


def test_the_handover_to_a_lane_is_not_stretched_by_a_co_runner():
    rig = Rig(model("a", "dla:0", 1, slowdown=3), model("b", "gpu", 100))
    for _ in range(40):
        job = rig.admit("a")
        rig.grants()
        rig.wait(2)
        rig.scheduler.started(job, rig.now)
        rig.finish(job, 1)
    rig.start("b")
    assert rig.offer("a").expected_finish - rig.now == pytest.approx(0.005, rel=0.03)


def unprofiled(models, peak_gbps):
    return replace(beliefs_of(models, profiled=False), peak_gbps=peak_gbps)


def test_revised_beliefs_predict_as_if_they_had_been_held_from_the_start():
    models = [model("a", "dla:0", 10, demand=60), model("b", "gpu", 10, demand=20)]
    clamped = [model("a", "dla:0", 10, demand=41.8), models[1]]
    terms, settings = [each[0] for each in models], Settings(budget_gbps=70)
    late, early = (
        Scheduler(terms, beliefs, settings, lambda: 0.0)
        for beliefs in (unprofiled(clamped, 41.8), unprofiled(models, 71.7))
    )
    (wrong,), (right,) = (each.snapshot().replicas[0].mixes for each in (late, early))
    assert wrong.predicted != pytest.approx(right.predicted, rel=0.01)
    late.revise(unprofiled(models, 71.7))
    assert late.snapshot() == early.snapshot()


def test_a_revision_keeps_the_queue_and_what_runs_have_shown():
    models = [model("a", "gpu", 10)]
    rig = Rig(*models)
    for _ in range(30):
        rig.scheduler.observe_bandwidth(100)
        rig.serve("a", 15)
    waiting = rig.admit("a")
    before = rig.offer("a")
    rig.scheduler.remove(rig.last_id)
    rig.scheduler.revise(unprofiled([model("a", "gpu", 20)], 71.7))
    assert rig.offer("a").expected_finish - rig.now == pytest.approx(before.expected_finish - rig.now, rel=0.001)
    assert rig.grants() == [waiting]
