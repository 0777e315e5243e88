"""Pipelines and models in segments: admitted as a whole, and released stage by stage. Times are milliseconds."""

import re
from dataclasses import replace

import pytest

from service.admission.interface import POLICIES, Admission, Refusal, StageSpec
from service.tools.simulator.routes import Crops, route_of
from service.tools.simulator.simulation import simulate
from service.tools.simulator.world import AS_THE_SERVER, Arrivals, CropCounts
from tests.service.admission.harness import Harness, estimates_of, model, world

YOLO, RESNET = model("yolo", "dla:0", 4), model("resnet", "gpu", 2)
BATCHING = model("resnet", "gpu", 2, batch=(2.5, 3, 3.5))
ADMITTING = [policy for policy in POLICIES if policy != "fifo"]


def cars(most=4, **terms):
    return {"stages": (StageSpec("resnet", 0, most_inputs=most),), "chain": "cars", **terms}


def detect(harness, **terms):
    """Up to the moment when its crops exist."""
    request = harness.start("yolo", **cars(**terms))
    harness.finish(request, 4)
    return request


def teach(harness, crops, **terms):
    for _ in range(3):
        request = detect(harness, **terms)
        for job in harness.release(request, 1, crops):
            assert harness.scheduler.cancel(job.id)
        harness.scheduler.end_request(request)
        harness.wait(300)


@pytest.mark.parametrize("policy", ADMITTING)
def test_a_request_whose_crops_would_find_no_room_is_refused_before_its_first_stage(policy):
    harness = Harness(YOLO, RESNET, model("long", "gpu", 30, priority=1), policy=policy)
    harness.start("long")
    refusal = harness.offer("yolo", **cars(deadline=35 if policy == "turns" else 25))
    assert "of cars" in refusal.message and "raise deadline_ms" in refusal.message
    assert [lane.queue_depth for lane in harness.scheduler.snapshot().lanes] == [0, 1] and not harness.rooms()
    assert isinstance(harness.offer("yolo", **cars(deadline=60)), Admission)


def test_a_refusal_gives_the_figures_of_the_whole_request():
    harness = Harness(YOLO, RESNET, model("long", "gpu", 30, priority=1))
    assert harness.offer("yolo", **cars(deadline=3)).message == (
        "cars needs about 6.0 ms for this request even with no queue and one crop (4.0 ms on dla:0, then 2.0 ms on "
        "gpu), and its deadline is 3.0 ms. Raise deadline_ms, or send a smaller image."
    )
    harness.start("long")
    message = harness.offer("yolo", **cars(deadline=25)).message
    assert re.search(r"about 4\d\.\d ms in all, with 4 crops of cars on gpu .* is 25.0 ms", message)  # 38 and margins


@pytest.mark.parametrize("deadline", [20, 1000], ids=["in a timetable", "after time was ample"])
def test_the_room_for_the_crops_is_kept_from_later_requests_until_the_request_ends(deadline):
    harness = Harness(YOLO, RESNET)
    request = harness.admit("yolo", **cars(deadline=deadline))
    assert harness.rooms() == {"gpu": 1}
    rival = model("rival", "gpu", deadline - 3, deadline=deadline)
    harness.terms["rival"] = rival[0]
    harness.scheduler.add_model(rival[0], estimates_of([YOLO, RESNET, rival]))
    assert isinstance(harness.offer("rival"), Refusal)
    harness.scheduler.end_request(request)
    assert not harness.rooms()
    assert isinstance(harness.offer("rival"), Admission)


def test_the_number_of_crops_is_learned_for_each_pipeline():
    harness = Harness(YOLO, RESNET, model("long", "gpu", 30, priority=1, deadline=9000))
    teach(harness, 1, most=16)
    harness.start("long")
    assert isinstance(harness.offer("yolo", **cars(16, deadline=50, chain="others")), Refusal)
    assert isinstance(harness.offer("yolo", **cars(16, deadline=50)), Admission)


def test_a_request_is_not_refused_for_a_crowd_that_it_seldom_has():
    harness = Harness(YOLO, RESNET, model("long", "gpu", 70, priority=1, deadline=9000))
    for crops in (1, 1, 16):  # 6 on average, and a crowd is all 16
        teach(harness, crops, most=16)
    harness.start("long")
    assert isinstance(harness.offer("yolo", **cars(16, deadline=110)), Admission)


@pytest.mark.parametrize("policy", POLICIES)
def test_of_a_crowd_as_many_are_done_as_fit_but_fifo_does_all(policy):
    harness = Harness(YOLO, BATCHING, policy=policy)
    jobs = harness.release(detect(harness, most=40, deadline=16), 1, 40)
    # 12 ms are left. A batch of four takes 3.5, and an untried estimate needs a margin of 30%.
    assert [job.inputs for job in jobs] == ([4] * 10 if policy == "fifo" else [4, 4, 1])


def test_a_crowd_makes_no_admitted_request_late():
    def released(other_deadline):
        harness = Harness(YOLO, RESNET, model("other", "gpu", 5, priority=3))
        teach(harness, 1, most=16)
        request = detect(harness, most=16, deadline=40)
        other = harness.admit("other", deadline=other_deadline)
        jobs = [job.id for job in harness.release(request, 1, 16)]
        for job in jobs:
            harness.scheduler.prepared(job, harness.now, 0)
        ends, began = {}, harness.now
        while grants := harness.grants():
            harness.run_batch(grants, 5 if grants == [other] else 2)
            ends[grants[0]] = 1e3 * (harness.now - began)
        assert ends[other] <= other_deadline and max(ends[job] for job in jobs) <= 36
        return len(jobs)

    assert 8 <= released(20) < released(200) < 16


def test_no_crops_free_the_room():
    harness = Harness(YOLO, RESNET)
    assert harness.release(detect(harness, deadline=30), 1, 0) == []
    assert not harness.rooms()


def test_a_crowd_goes_to_a_second_replica_where_the_first_is_full():
    harness = Harness(model("yolo", "gpu", 4), model("resnet", "dla:0 dla:1", 2))
    jobs = harness.release(detect(harness, most=8, deadline=16), 1, 8)
    assert sorted(job.device for job in jobs) == ["dla:0"] * 4 + ["dla:1"] * 4


def test_the_first_stage_is_due_early_enough_for_the_crops():
    harness = Harness(YOLO, RESNET)
    admission = harness.offer("yolo", **cars(deadline=30))
    assert 4 < 1e3 * (admission.due - harness.now) < 30 - 4 * 2
    assert 1e3 * (admission.expected_finish - harness.now) == pytest.approx(4 + 4 * 2, abs=0.01)


def test_with_ample_time_every_stage_is_easy_and_a_started_request_goes_first():
    harness = Harness(YOLO, model("yolo 2", "dla:0", 4))
    terms = {"stages": (StageSpec("yolo 2", 0, lane_of=0),)}
    first = harness.start("yolo", **terms)
    harness.wait(1)
    assert harness.offer("yolo", **terms).is_easy
    harness.scheduler.prepared(harness.last_id, harness.now, 0)
    harness.finish(first, 3)
    (job,) = harness.release(first, 1, 1, "dla:0")
    harness.scheduler.prepared(job.id, harness.now, 0)
    assert job.is_easy and harness.grants() == [job.id]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_segment_stays_on_its_lane_and_is_never_left_out(policy):
    harness = Harness(model("yolo", "dla:0 dla:1", 4), model("yolo 2", "dla:0 dla:1", 4), policy=policy)
    request = harness.start("yolo", stages=(StageSpec("yolo 2", 0, lane_of=0),), deadline=15)
    harness.finish(request, 14)
    assert [(job.device, job.inputs) for job in harness.release(request, 1, 1, "dla:1")] == [("dla:1", 1)]


def test_a_model_that_is_whole_on_the_gpu_has_no_segments_there():
    stages = (StageSpec("yolo 2", 0, 0, segment_of=0, only_on=("dla:0",)), StageSpec("resnet", 1, most_inputs=2))
    for down, rooms in (("dla:0", {"gpu": 1}), (None, {"dla:0": 1, "gpu": 1})):
        harness = Harness(model("yolo", "dla:0 gpu", 4), model("yolo 2", "dla:0", 1), RESNET, model("long", "gpu", 30))
        if down:
            harness.scheduler.lane_down(down)
        harness.start("long")
        harness.admit("yolo", stages=stages)
        assert harness.rooms() == rooms


def test_a_stage_whose_lane_is_down_refuses_the_request_by_its_name():
    harness = Harness(YOLO, RESNET)
    request = detect(harness)
    assert harness.scheduler.lane_down("gpu") == []
    expected = Refusal("unavailable", "cars cannot run while gpu is down. Retry shortly.", 1.0)
    assert harness.release(request, 1, 2) == harness.offer("yolo", **cars()) == expected


def test_an_estimate_that_shuts_a_pipeline_out_is_tried_and_corrected():
    harness = Harness(YOLO, model("resnet", "gpu", 8))  # it really takes 2
    answers = []
    for _ in range(10):
        answers.append(harness.offer("yolo", **cars(1, deadline=10)))
        if isinstance(answers[-1], Admission):
            request = harness.last_id
            harness.scheduler.prepared(request, harness.now, 0)
            harness.run_batch(harness.grants(), 4)
            harness.scheduler.prepared(harness.release(request, 1, 1)[0].id, harness.now, 0)
            harness.run_batch(harness.grants(), 2)
            harness.scheduler.end_request(request)
        harness.wait(100)
    assert [type(answer) for answer in answers] == [Refusal] * 3 + [Admission] * 7


def play(models, name, first, crops, deadline, rates, policy="contention", seconds=1):
    plain = world(models, rates, seconds=seconds, settings=replace(AS_THE_SERVER, policy=policy))
    return simulate(replace(plain, staged=[route_of(name, first, crops, plain.truth.solo, deadline / 1e3, 1)]))


@pytest.mark.parametrize("policy", ADMITTING)
def test_while_one_frame_is_on_the_cpu_the_next_uses_the_dla(policy):
    models = [model("yolo", "dla:0", 2, prepare=1), model("yolo (segment 3)", "dla:0", 2, prepare=3)]
    outcome = play(models, "yolo", "yolo", (), 30, {"yolo": 400}, policy)
    assert outcome.models["yolo"].late == 0
    assert outcome.models["yolo"].on_time > 0.93 * 250  # one at a time would be 143


def test_in_overload_requests_are_refused_whole_and_not_answered_in_part():
    crops = [Crops("resnet", CropCounts(5), 16)]
    result = play([YOLO, RESNET], "cars", "yolo", crops, 80, {"cars": 130}, seconds=2).models["cars"]
    assert result.refused > 20 and result.late == 0
    assert result.crops.partial <= 0.05 * result.on_time
    assert result.crops.found > 0.9 * 1000  # of what the GPU can do


def test_a_flood_of_lower_priority_takes_no_crops_from_cameras():
    models = [YOLO, RESNET, model("flood", "gpu", 5, deadline=100, slowdown=1.2)]
    rates = {"cars": Arrivals("periodic", 30, cameras=True), "flood": 400}
    results = play(models, "cars", "yolo", [Crops("resnet", CropCounts(4, "fixed"), 4)], 16, rates, seconds=2).models
    assert results["cars"].on_time_share > 0.95 and results["flood"].on_time > 150


@pytest.mark.parametrize("priority", [1, 2], ids=["of higher priority", "of its own"])
def test_new_images_in_the_decoders_do_not_cost_a_request_its_crops(priority):
    harness = Harness(YOLO, RESNET, model("large", "gpu", 1, prepare=80, priority=priority), prepare_workers=1)
    request = detect(harness, deadline=30)
    harness.admit("large", prepared=False)
    assert sum(job.inputs for job in harness.release(request, 1, 4)) == 4
