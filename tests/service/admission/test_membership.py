"""Models that join and leave a running scheduler."""

import gc

import pytest

from service.admission.interface import Refusal, Replica, ScheduledModel
from tests.service.admission.harness import Harness, estimates_of, model

CAMERA = model("camera", "dla:0", 10, deadline=12, priority=1, slowdown=2)
FLOOD = model("flood", "gpu", 8)


def join(harness, newcomer, *others):
    harness.terms[newcomer[0].name] = newcomer[0]
    harness.scheduler.add_model(newcomer[0], estimates_of([newcomer, *others]))


def test_a_newcomer_is_held_back_for_a_job_that_ran_before_it_joined():
    harness = Harness(CAMERA)
    frame = harness.start("camera")
    join(harness, FLOOD, CAMERA)
    job = harness.admit("flood")
    assert harness.grants() == []
    harness.finish(frame, 10)
    assert harness.grants() == [job]


def test_a_model_that_leaves_frees_the_others_and_leaves_no_trace():
    harness = Harness(CAMERA, FLOOD)
    frame, job = harness.start("camera"), harness.admit("flood")
    assert harness.grants() == []
    assert harness.scheduler.remove_model("camera") == [frame]
    assert harness.grants() == [job]
    harness.scheduler.finished(frame, harness.now, 0.01)  # its lane may still report it
    assert [(each.model, each.mixes) for each in harness.scheduler.snapshot().replicas] == [("flood", ())]


def test_a_model_that_returns_has_its_new_cost_and_the_others_keep_what_they_learned():
    harness = Harness(CAMERA, FLOOD)
    for _ in range(20):
        harness.finish(harness.start("flood"), 6)
    harness.scheduler.remove_model("camera")
    join(harness, model("camera", "dla:1", 30, deadline=12), FLOOD)
    assert isinstance(harness.offer("camera"), Refusal)
    assert harness.replica("flood").solo_s == pytest.approx(0.006, rel=0.02)


def test_nothing_is_kept_of_models_that_had_a_guarantee_or_were_refused():
    harness = Harness(FLOOD)
    for number in range(10):
        name = f"passing {number}"
        join(harness, model(name, "dla:0", 30, deadline=12, min_rate=1 + number if number % 2 else None), FLOOD)
        assert isinstance(harness.offer(name), Refusal)
        harness.scheduler.remove_model(name)
        del harness.terms[name]
    harness.wait(1000)
    harness.admit("flood", deadline=20)
    gc.collect()
    assert [each for each in gc.get_objects() if type(each) is ScheduledModel and "passing" in each.name] == []


def test_estimates_can_leave_a_replica_out():
    third = model("third", "dla:1", 5)
    kept = {Replica("camera", "dla:0"), Replica("flood", "gpu")}
    assert estimates_of([CAMERA, FLOOD, third]).of(kept) == estimates_of([CAMERA, FLOOD])
