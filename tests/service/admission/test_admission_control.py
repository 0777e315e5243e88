import random

import pytest

from service.admission.interface import Admission, Refusal
from tests.service.admission.harness import Harness, model


def test_a_queue_is_admitted_up_to_the_deadline_and_the_refusal_has_the_figures():
    harness = Harness(model("a", "gpu", 10, deadline=35))
    harness.serve("a", 10)
    finishes = [harness.offer("a").expected_finish - harness.now for _ in range(3)]
    refusal = harness.offer("a")
    assert finishes == pytest.approx([0.01, 0.02, 0.03], rel=0.03)
    assert refusal.reason == "deadline"
    assert "behind 3 others" in refusal.message
    assert "35.0 ms" in refusal.message
    assert refusal.retry_after_s == pytest.approx(0.006, abs=0.001)


def test_a_co_runner_is_named_as_the_cause_and_only_the_contention_policy_sees_it():
    answers = {}
    for policy in ("contention", "deadline"):
        harness = Harness(model("a", "dla:0", 10, deadline=13, slowdown=1.5), model("b", "gpu", 50), policy=policy)
        harness.start("b")
        answers[policy] = harness.offer("a")
    assert answers["contention"].reason == "bandwidth"
    assert isinstance(answers["deadline"], Admission)


def test_a_newcomer_may_not_push_out_its_equal_but_may_push_out_lower_priority():
    harness = Harness(model("a", "gpu", 10))
    harness.admit("a", deadline=18)
    assert "make an admitted one" in harness.offer("a", deadline=15).message
    assert isinstance(harness.offer("a", deadline=15, priority=1), Admission)


def test_the_replica_with_the_earliest_finish_is_chosen():
    harness = Harness(model("a", "dla:0 dla:1", 4), model("long", "dla:0", 10))
    harness.start("long")
    assert [harness.offer("a").device for _ in range(4)] == ["dla:1", "dla:1", "dla:1", "dla:0"]


@pytest.mark.parametrize("policy", ["contention", "deadline", "turns", "fifo"])
def test_queues_are_bounded(policy):
    harness = Harness(model("a", "gpu", 1), policy=policy, max_queue=5)
    answers = [harness.offer("a") for _ in range(7)]
    assert [getattr(answer, "reason", None) for answer in answers] == [None] * 5 + ["queue"] * 2


def test_a_full_queue_gives_way_to_higher_priority():
    harness = Harness(model("a", "gpu", 1), max_queue=3)
    *_, last = (harness.admit("a", deadline=500 + index) for index in range(3))
    urgent = harness.admit("a", priority=1)
    assert harness.scheduler.decide()[:2] == ([urgent], [last])


@pytest.mark.parametrize(
    ("method", "arguments"), [("cancel", [1]), ("remove", [1]), ("lane_down", ["gpu"]), ("finished", [1, 0.0, 0.001])]
)
def test_a_displaced_job_that_ends_otherwise_is_not_dropped_as_well(method, arguments):
    harness = Harness(model("a", "gpu", 1), max_queue=1)
    harness.admit("a")
    harness.admit("a", priority=1)
    getattr(harness.scheduler, method)(*arguments)
    assert harness.scheduler.decide().drops == []


def test_a_burst_of_quick_requests_fits_a_default_deadline():
    harness = Harness(
        model("a", "cpu:0", 3, prepare=2), model("b", "cpu:1", 9, priority=1), max_queue=256, prepare_workers=1
    )
    harness.serve("b", 9)
    harness.wait(300)
    assert all(isinstance(harness.offer("a"), Admission) for _ in range(200))


def test_decoding_queues_when_it_is_the_bottleneck():
    def admitted(workers):
        harness = Harness(model("a", "gpu", 1, prepare=10, deadline=38), prepare_workers=workers)
        return sum(isinstance(harness.offer("a"), Admission) for _ in range(12))

    assert [admitted(1), admitted(2), admitted(None)] == [3, 6, 12]


def test_a_model_is_unavailable_only_while_all_its_lanes_are_down():
    harness = Harness(model("a", "dla:0 dla:1", 4))
    running = harness.start("a")
    elsewhere, queued = harness.admit("a"), harness.admit("a")
    assert harness.scheduler.lane_down("dla:0") == [running, queued]
    assert harness.offer("a").device == "dla:1"
    assert elsewhere in harness.scheduler.lane_down("dla:1")
    assert harness.offer("a").reason == "unavailable"
    harness.scheduler.lane_up("dla:0")
    assert harness.offer("a").device == "dla:0"


def test_an_impossible_deadline_is_always_refused_and_holds_nobody_back():
    harness = Harness(model("a", "dla:0", 10, priority=1, slowdown=2), model("b", "gpu", 10))
    for _ in range(100):
        assert "even with no queue" in harness.offer("a", deadline=1).message
        harness.serve("b", 10)
        harness.wait(100)


def test_a_huge_image_says_nothing_about_small_ones():
    harness = Harness(model("a", "gpu", 4, prepare=2, deadline=8))
    for _ in range(5):
        harness.serve("a", 4, prepare=3000, megapixels=48, deadline=60_000)
    assert isinstance(harness.offer("a", megapixels=48, deadline=2000), Refusal)
    assert isinstance(harness.offer("a", megapixels=0.3), Admission)


def test_images_that_outlast_their_deadline_in_the_decoder_come_to_be_refused():
    harness = Harness(model("a", "gpu", 4, prepare=2))
    for _ in range(3):
        job = harness.admit("a", prepared=False, megapixels=48)
        harness.wait(1000)
        assert harness.scheduler.decide().drops == [job]
        harness.wait(2000)
        harness.scheduler.prepared(job, harness.now, 3.0)
    assert "needs about 3004.0 ms" in harness.offer("a", megapixels=48).message
    assert isinstance(harness.offer("a", megapixels=0.3), Admission)


def test_a_size_that_was_never_decoded_gets_the_benefit_of_the_doubt():
    harness = Harness(model("a", "gpu", 4, prepare=10))
    assert isinstance(harness.offer("a", megapixels=48, deadline=100), Refusal)
    assert isinstance(harness.offer("a", megapixels=48), Admission)


def test_low_priority_that_fits_no_gap_is_refused_with_the_remedy():
    harness = Harness(model("camera", "dla:0", 4, deadline=4.5, priority=1, slowdown=1.5), model("long", "gpu", 30))
    for _ in range(6):
        harness.wait(6)
        harness.serve("camera", 4)
    refusal = harness.offer("long")
    assert refusal.reason == "bandwidth"
    assert "min_rate" in refusal.message
    harness.wait(100)  # the camera has stopped
    assert isinstance(harness.offer("long"), Admission)


def test_a_tight_request_among_loose_ones_is_still_protected():
    harness = Harness(model("a", "dla:0", 10, slowdown=2), model("b", "gpu", 10), grant_ahead=True)
    for name in "abab":
        harness.serve(name, 10)
    harness.start("a", deadline=12)
    harness.admit("a")
    harness.admit("b")
    assert harness.last_id not in harness.grants()
    assert harness.scheduler.snapshot().lanes[1].held


def test_a_refusal_for_the_sake_of_a_full_queue_does_not_blame_a_deadline():
    harness = Harness(model("short", "gpu", 1, deadline=60_000), model("long", "gpu", 20, deadline=60_000), max_queue=8)
    for _ in range(48):
        harness.wait(0.5)
        harness.offer("short")
    for id in range(1, harness.last_id + 1):
        harness.scheduler.cancel(id)
    answers = [harness.offer("long") for _ in range(4)]
    assert "whose requests would then fill their queue" in answers[-1].message
    assert "max_queue" in answers[-1].message and "deadline" not in answers[-1].message


def test_clients_that_fill_a_device_but_lose_nothing_shut_no_equal_out():
    harness = Harness(model("short", "dla:0", 1, slowdown=1.5), model("long", "gpu", 100), max_queue=256)
    for index in range(300):
        harness.serve("short", 1)
        if index > 200 and index % 20 == 0:
            harness.scheduler.remove(harness.admit("long"))
    assert isinstance(harness.offer("long"), Admission)


@pytest.mark.parametrize(
    ("limits", "priority", "victim"),
    [({}, 1, "a at priority 1"), ({"min_rate": 50}, 3, "a within its min_rate")],
)
def test_a_refusal_for_the_sake_of_the_same_model_blames_the_device_and_says_for_whom(limits, priority, victim):
    harness, chance, messages = Harness(model("a", "gpu", 10, **limits)), random.Random(1), set()
    for _ in range(300):
        harness.wait(chance.expovariate(1 / 5))
        for terms in ({"priority": priority, "deadline": 11}, {"priority": 3}):
            if isinstance(answer := harness.offer("a", **terms), Refusal):
                assert answer.reason == "deadline", answer.message
                messages.add(answer.message)
            else:
                harness.scheduler.prepared(harness.last_id, harness.now, 0)
                harness.finish(harness.last_id, 10)
    assert any(f"would keep the device from {victim}" in each for each in messages), messages
    assert not any("Set min_rate" in each for each in messages)
