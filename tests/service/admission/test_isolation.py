"""Lower priority and stuck lanes cost others nothing, and a harmless neighbour is not refused. Simulated."""

from dataclasses import replace

import pytest

from service.admission.interface import Admission, Refusal
from service.tools.simulator.simulation import simulate
from service.tools.simulator.world import AS_THE_SERVER, Arrivals, Change
from tests.service.admission.harness import Harness, model, world


def outcomes(models, rates, **more):
    return simulate(world(models, rates, **{"settings": AS_THE_SERVER, **more})).models.values()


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
