"""Lower priority and stuck lanes cost others nothing, and a harmless neighbour is not refused. Simulated."""

from dataclasses import replace

import pytest

from service.admission.interface import Admission, Refusal
from service.tools.simulator.world import AS_THE_SERVER, Arrivals, Change
from tests.service.admission.harness import Harness, model, outcomes
from tests.workloads import score, workload


@pytest.mark.parametrize("min_rate", [None, 200])
def test_bursts_of_crops_beside_cameras_on_both_cores_are_all_served(min_rate):
    cameras = model("cameras", "dla:0 dla:1", 8.5, prepare=6, deadline=60, priority=1)
    crops = model("crops", "gpu", 2.5, prepare=1, deadline=40, min_rate=min_rate)
    rates = {"cameras": Arrivals("periodic", 30, streams=4), "crops": Arrivals("bursts", 80, burst=4)}
    assert [each.on_time_share for each in outcomes([cameras, crops], rates, seconds=10)] == [1, 1]


def test_bursts_within_min_rate_are_served_beside_an_overload_of_higher_priority():
    models = [model("high", "gpu", 5, deadline=50, priority=1), model("low", "gpu", 5, deadline=200, min_rate=20)]
    high, low = outcomes(models, {"high": 500, "low": Arrivals("bursts", 10, burst=4)}, seconds=10)
    assert low.on_time_share == 1
    assert high.late == 0


@pytest.mark.parametrize("policy", ["contention", "turns"])
def test_a_stuck_core_costs_only_its_own_requests(policy):
    both = model("both", "dla:0 dla:1", 40, deadline=300, priority=1, slowdown=1.1)
    other = model("other", "gpu", 5, slowdown=1.1)
    hang = [Change(0.5, {"dla:0": 1e-3})]
    rates = {"both": Arrivals("periodic", 15), "other": Arrivals("periodic", 10)}
    settings = replace(AS_THE_SERVER, policy=policy)
    frames, others = outcomes([both, other], rates, seconds=10, changes=hang, settings=settings)
    assert frames.offered - frames.on_time <= 3
    assert others.on_time_share == 1


@pytest.mark.parametrize("kind", ["periodic", "poisson"])
def test_held_work_of_lower_priority_does_not_make_the_lane_look_busy(kind):
    models = [model("high", "dla:0", 40, prepare=5, deadline=50, priority=1), model("low", "dla:0", 40, prepare=5)]
    rates = {"high": Arrivals("periodic", 8), "low": Arrivals(kind, 40)}
    high, low = outcomes(models, rates, seconds=30, host_noise=0.05)
    assert high.offered - high.on_time <= 4  # before its pattern is known
    assert low.goodput_per_s > 7


def test_tight_work_of_lower_priority_goes_first_while_higher_has_time_to_spare():
    models = [model("high", "gpu", 2, deadline=200, priority=1), model("low", "gpu", 5, deadline=9)]
    high, low = outcomes(models, {"high": Arrivals("bursts", 200), "low": Arrivals("periodic", 30)}, seconds=5)
    assert (high.on_time_share, low.late) == (1, 0)
    assert low.on_time_share > 0.95


def test_a_long_job_is_refused_where_it_would_cost_frames_and_the_advice_works():
    def served(*, deadline=7, min_rate=None):
        camera = model("camera", "dla:0", 4, prepare=1, deadline=deadline, priority=1, slowdown=2)
        rates = {"camera": 60, "long": Arrivals("periodic", 5)}
        return list(outcomes([camera, model("long", "gpu", 30, min_rate=min_rate)], rates, seconds=10))[1]

    assert served().on_time_share < 0.2
    assert set(served().refusals) == {"bandwidth"}
    assert served(min_rate=5).on_time_share == 1
    assert served(deadline=100).on_time_share == 1


def test_decoding_is_learned_by_format():
    harness = Harness(model("a", "gpu", 4, prepare=2, deadline=20))
    for _ in range(5):
        harness.serve("a", 4, prepare=60, image_format="png", deadline=1000)
    assert isinstance(harness.offer("a", image_format="png"), Refusal)
    assert isinstance(harness.offer("a", image_format="jpeg"), Admission)


def test_lower_priority_keeps_no_decoder_from_higher():
    harness = Harness(model("a", "gpu", 4, prepare=10), prepare_workers=1)
    harness.admit("a", prepared=False, megapixels=8)
    assert isinstance(harness.offer("a", deadline=20), Refusal)
    assert isinstance(harness.offer("a", deadline=20, priority=1), Admission)


@pytest.mark.parametrize("policy", ["contention", "turns"])
def test_a_lone_job_is_not_held_for_ever_for_a_run_that_hangs(policy):
    camera = model("camera", "dla:0", 10, deadline=10.5, priority=1, slowdown=2)
    harness = Harness(camera, model("other", "gpu", 5), policy=policy)
    began = harness.now
    harness.start("camera")
    job = harness.admit("other")
    while not (decisions := harness.scheduler.decide()).grants and decisions.wake_at:
        harness.now = decisions.wake_at
    assert decisions.grants == [job]
    assert harness.now - began < 0.1


@pytest.mark.parametrize("rate", [250, 800])
@pytest.mark.parametrize("deadline", [10, 20])
def test_lower_priority_with_a_short_deadline_runs_between_tight_frames_and_costs_none(deadline, rate):
    camera = model("camera", "dla:0", 4, prepare=2, deadline=6.4, priority=1, slowdown=1.25)
    other = model("other", "gpu", 2, prepare=2, deadline=deadline, slowdown=1.1)
    rates = {"camera": Arrivals("periodic", 120), "other": Arrivals("periodic", 0.9973 * rate)}
    frames, jobs = outcomes([camera, other], rates, seconds=1.5)
    assert frames.on_time_share >= 0.98
    assert jobs.goodput_per_s >= 240


def test_frames_are_kept_between_a_job_on_their_core_and_another_that_slows_both():
    frames = model("frames", "dla:0", 7.5, prepare=5, deadline=19, priority=1, slowdown=1.12)
    beside = model("beside", "gpu", 26, prepare=2, deadline=54, priority=3, slowdown=1.1)
    between = model("between", "dla:0", 10.3, prepare=1, deadline=88, slowdown=1.15)
    rates = {"frames": Arrivals("periodic", 41, jitter_ms=0.5), "beside": Arrivals("periodic", 27), "between": 134}
    high, _, low = outcomes([frames, beside, between], rates, seconds=5, host_noise=0.05)
    assert high.on_time_share > 0.99
    assert low.goodput_per_s > 35


def test_a_queue_is_admitted_only_as_far_as_it_can_wait_for_a_long_frame():
    frames = model("frames", "dla:0", 23, prepare=3, deadline=41, priority=1)
    crops = model("crops", "dla:0", 2.3, prepare=3, deadline=73)
    rates = {"frames": Arrivals("periodic", 9), "crops": Arrivals("bursts", 400, burst=4)}
    high, low = outcomes([frames, crops], rates, seconds=4)
    assert high.on_time_share == 1
    assert low.kept_share > 0.98  # the first frames are not foreseen
    assert low.goodput_per_s > 280


def test_a_long_job_with_little_slack_is_served_beside_light_frames_that_it_cannot_harm():
    frames = model("frames", "dla:0", 1.1, prepare=1, deadline=4.3, priority=1, slowdown=1.26)
    long = model("long", "gpu", 14.5, prepare=3.6, deadline=23, slowdown=1.43)
    rates = {"frames": Arrivals("periodic", 14, streams=16, phases="random"), "long": Arrivals("periodic", 17)}
    high, low = outcomes([frames, long], rates, seconds=4)
    assert high.on_time_share > 0.99
    assert low.on_time_share > 0.9


def test_a_harmless_replica_is_no_excuse_for_one_that_costs_higher_priority_its_bursts():
    bursts = model("bursts", "dla:0", 6.7, prepare=2, deadline=33, priority=1)
    long = model("long", "dla:0 gpu", 19.4, prepare=2, deadline=250)
    rates = {"bursts": Arrivals("bursts", 14, burst=4), "long": Arrivals("periodic", 88)}
    (alone,) = outcomes([bursts], {"bursts": rates["bursts"]}, seconds=10)
    high, low = outcomes([bursts, long], rates, seconds=10)
    assert high.on_time >= alone.on_time - 4  # the first burst comes unannounced
    assert low.goodput_per_s > 50


def test_a_frame_with_time_to_spare_waits_for_a_full_queue_that_it_would_make_late():
    frames = model("frames", "gpu", 19, deadline=240, priority=1, slowdown=1.04)
    flood = model("flood", "dla:0", 1.2, prepare=1, deadline=32, slowdown=1.31)
    high, low = outcomes([frames, flood], {"frames": Arrivals("periodic", 16), "flood": 1700}, seconds=0.5)
    assert (high.on_time_share, low.late) == (1, 0)


def test_equals_in_overload_do_not_leave_the_devices_idle_for_each_other():
    ours, theirs = (score(replace(workload(20_235), seconds=0.5), policy) for policy in ("contention", "turns"))
    assert ours.top > 0.9 * theirs.top


def test_the_highest_priority_is_not_refused_for_the_sake_of_lower_jobs_that_have_no_time_to_give():
    """A light camera on the GPU slows the DLA's cores, whose queues are full of tight jobs."""
    assert score(workload(30255), "contention").top == 1


def test_the_margin_allows_for_jitter_that_is_slowed_too():
    frames = model("frames", "gpu", 4, deadline=6, priority=1, slowdown=1.9)
    rates = {"frames": Arrivals("periodic", 60), "flood": Arrivals("periodic", 400)}
    frames, flood = outcomes([frames, model("flood", "dla:0", 2)], rates, seconds=10, noise=0.04)
    assert frames.on_time_share > 0.99
    assert flood.on_time_share == 1
