import pytest

from tests.service.admission.harness import Harness, model

CAMERA = model("camera", "dla:0", 10, deadline=12, priority=1, slowdown=2)
FLOOD = model("flood", "gpu", 8)


def measured(*models, **settings):
    harness = Harness(*models, **settings)
    for terms, cost, _ in models:
        harness.serve(terms.name, cost.run_s * 1e3)
    harness.wait(3000)
    return harness


@pytest.mark.parametrize(("policy", "order"), [("contention", [2, 1, 0]), ("fifo", [0, 1, 2])])
def test_jobs_run_one_at_a_time_by_priority_and_then_deadline(policy, order):
    harness = Harness(model("a", "gpu", 5), policy=policy)
    jobs = [harness.admit("a", deadline=900), harness.admit("a", deadline=100), harness.admit("a", priority=1)]
    for index in order:
        assert harness.grants() == [jobs[index]]
        harness.scheduler.started(jobs[index], harness.now)
        assert harness.grants() == []
        harness.finish(jobs[index], 5)


def test_a_co_runner_is_held_until_its_harm_fits_the_slack():
    harness = measured(CAMERA, FLOOD)
    began = harness.now
    harness.start("camera")
    job = harness.admit("flood")
    grants, _, wake_at = harness.scheduler.decide()
    assert grants == []
    assert [lane.held for lane in harness.scheduler.snapshot().lanes] == [False, True]
    # With 2 ms of slack at half speed the camera can bear the last 2 ms of its work, less the margins.
    assert 0.008 < wake_at - began < 0.009
    harness.now = wake_at
    assert harness.grants() == [job]
    assert harness.scheduler.held(job) == pytest.approx(wake_at - began)
    assert harness.scheduler.snapshot().holds == 1


@pytest.mark.parametrize(("policy", "together"), [("contention", True), ("deadline", True), ("turns", False)])
def test_with_slack_only_turns_keeps_the_devices_apart(policy, together):
    harness = measured(CAMERA, FLOOD, policy=policy)
    harness.start("camera", deadline=30)
    job = harness.admit("flood")
    assert harness.grants() == ([job] if together else [])


@pytest.mark.parametrize("policy", ["contention", "turns"])
@pytest.mark.parametrize(("run", "starts"), [(3, True), (9, False)])
def test_a_frame_that_is_still_being_decoded_is_protected(policy, run, starts):
    camera = model("camera", "dla:0", 10, prepare=3, deadline=15, priority=1, slowdown=2)
    harness = Harness(camera, model("flood", "gpu", run), policy=policy)
    harness.admit("camera", prepared=False)
    job = harness.admit("flood")
    assert harness.grants() == ([job] if starts else [])


def test_a_short_job_passes_a_long_one_that_is_held():
    harness = measured(CAMERA, FLOOD, model("short", "gpu", 1))
    harness.start("camera")
    harness.admit("flood", deadline=500)
    short = harness.admit("short")
    assert harness.grants() == [short]


def test_the_next_frame_of_a_regular_stream_is_expected():
    harness = measured(CAMERA, FLOOD)
    for _ in range(5):
        harness.wait(20)
        harness.serve("camera", 10)
    harness.finish(harness.start("flood"), 8)
    harness.wait(10)  # 2 ms before the next frame
    harness.admit("flood")
    assert harness.grants() == []


@pytest.mark.parametrize(
    ("limit", "settings", "together"),
    [
        ({"max_slowdown": 1.2}, {}, False),
        ({"max_slowdown": 1.4}, {}, True),
        ({}, {"budget_gbps": 50}, False),
        ({}, {"budget_gbps": 70}, True),
    ],
)
@pytest.mark.parametrize("grant_ahead", [False, True])
def test_limits_keep_models_apart(limit, settings, together, grant_ahead):
    harness = Harness(model("a", "dla:0", 10, slowdown=1.3, **limit), FLOOD, grant_ahead=grant_ahead, **settings)
    first = harness.start("a")
    job = harness.admit("flood")
    assert harness.grants() == ([job] if together else [])
    assert harness.replica("a").mixes[0].excluded is not together
    harness.finish(first, 10)
    assert harness.grants() == ([] if together else [job])


def test_work_that_can_no_longer_make_it_is_dropped_on_time():
    harness = measured(model("a", "gpu", 10))
    harness.start("a")
    began, job = harness.now, harness.admit("a", deadline=30)
    harness.now = harness.scheduler.decide().wake_at
    assert harness.now - began == pytest.approx(0.02, abs=0.001)
    assert harness.scheduler.decide() == ([], [job], None)


def test_only_ungranted_work_can_be_cancelled_and_unknown_ids_are_ignored():
    harness = Harness(model("a", "gpu", 10))
    running, left, kept = harness.start("a"), harness.admit("a"), harness.admit("a")
    assert [harness.scheduler.cancel(job) for job in (running, left, left)] == [False, True, False]
    harness.scheduler.prepared(left, harness.now, 0)
    harness.scheduler.started(left, harness.now)
    harness.finish(left, 1)
    assert harness.grants() == []
    harness.scheduler.remove(running)
    assert harness.grants() == [kept]


def test_early_grants_spare_a_lone_request_the_round_trip_and_stop_at_two_ahead():
    harness = Harness(model("a", "gpu", 5, prepare=2), grant_ahead=True)
    jobs = [harness.admit("a", prepared=False)]
    assert harness.grants() == jobs
    jobs += [harness.admit("a", prepared=False) for _ in range(4)]
    assert harness.grants() == jobs[1:3]
    harness.finish(jobs[0], 7)
    assert harness.grants() == [jobs[3]]


@pytest.mark.parametrize("device", ["gpu", "dla:0"])
@pytest.mark.parametrize(("deadline", "granted"), [(19, 1), (500, 3)])
def test_early_grants_yield_to_higher_priority_that_has_not_yet_been_heard_from(device, deadline, granted):
    harness = Harness(model("camera", device, 10, deadline=deadline, priority=1, slowdown=2), FLOOD, grant_ahead=True)
    for _ in range(5):
        harness.admit("flood")
    assert len(harness.grants()) == granted
