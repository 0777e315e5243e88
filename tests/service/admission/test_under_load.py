"""The scheduler's promises over thousands of simulated requests."""

import random
from dataclasses import replace
from functools import partial

import pytest

from service.admission.interface import SchedulerSettings
from service.tools.simulator.simulation import Simulation
from service.tools.simulator.world import Arrivals, Change
from tests.service.admission import harness
from tests.service.admission.harness import model

LIVE = SchedulerSettings(max_queue=256, prepare_workers=2, grant_ahead=True)


outcomes = partial(harness.outcomes, settings=LIVE)


@pytest.mark.parametrize(("run", "prepare", "deadline"), [(10, 3, 60), (10, 3, 1000), (2, 20, 150)])
def test_at_three_times_capacity_with_jitter_the_lane_is_full_and_on_time(run, prepare, deadline):
    models = [model("a", "cpu:0", run, prepare=prepare, deadline=deadline)]
    (a,) = outcomes(models, {"a": 300}, seconds=6, noise=0.2, host_noise=0.3)
    assert a.kept_share >= 0.99
    assert a.goodput_per_s >= 95


def test_equals_in_overload_favour_short_runs_and_long_ones_keep_a_share():
    models = [model("a", "gpu", 2, deadline=200), model("b", "gpu", 20, deadline=200)]
    a, b = outcomes(models, {"a": 1000, "b": 60}, seconds=5)
    assert a.goodput_per_s >= 470
    assert b.goodput_per_s * 0.02 >= 0.03
    assert a.late == b.late == 0


@pytest.mark.parametrize("deadline", [30, 300])
def test_a_flood_does_not_crowd_out_a_modest_equal(deadline):
    models = [model("flood", "gpu", 5, deadline=300), model("modest", "gpu", 5, deadline=deadline)]
    flood, modest = outcomes(models, {"flood": 600, "modest": 50})
    assert modest.on_time_share >= 0.95
    assert flood.goodput_per_s >= 135


@pytest.mark.parametrize("deadline", [5000, 60_000])
def test_patient_clients_that_wait_for_their_replies_are_never_refused(deadline):
    models = [model("short", "gpu", 0.5, deadline=deadline), model("long", "gpu", 10, deadline=deadline)]
    world = harness.world(models, {"short": 0, "long": 0}, seconds=1, settings=LIVE)
    simulation, chance = Simulation(world), random.Random(1)

    def send(route):
        if simulation.now < world.seconds:  # uploads take time, so requests are not offered in the order of arrival
            simulation.offer(route, simulation.now - chance.uniform(0, 0.002), on_end=lambda _: send_later(route))

    def send_later(route):
        simulation.at(simulation.now + chance.uniform(0, 0.002), send, route)

    for route in 64 * [*world.routes.values()]:
        send_later(route)
    for each in simulation.run().models.values():
        assert each.on_time == each.offered > 64


def test_a_patient_stream_that_has_filled_its_queue_is_protected_from_then_on():
    high = model("high", "dla:0", 2, deadline=60_000, priority=1, slowdown=1.5)
    rates = {"high": 450, "low": 500}
    frames, _ = outcomes([high, model("low", "gpu", 2)], rates, seconds=5, settings=replace(LIVE, max_queue=32))
    assert frames.on_time_share >= 0.97


def test_a_flood_on_the_same_lane_leaves_room_for_random_arrivals_of_higher_priority():
    models = [model("high", "gpu", 5, prepare=1, deadline=20, priority=1), model("low", "gpu", 5, deadline=200)]
    high, low = outcomes(models, {"high": 60, "low": 400}, seconds=4)
    assert high.on_time_share >= 0.98
    assert low.goodput_per_s >= 125
    assert low.kept_share >= 0.99


def test_bursts_pay_nothing_for_higher_priority_that_has_room_to_spare():
    sorter = model("sorter", "gpu", 7, deadline=120, slowdown=1.02)
    camera = model("camera", "dla:0", 3.82, prepare=2, deadline=80, priority=1, slowdown=1.05)
    rates = {"sorter": Arrivals("bursts", 70, burst=10), "camera": Arrivals("periodic", 60)}
    aware, frames = outcomes([sorter, camera], rates, seconds=10)
    blind, _ = outcomes([sorter, camera], rates, seconds=10, settings=replace(LIVE, policy="deadline"))
    assert aware.on_time >= 0.98 * blind.on_time
    assert (aware.late, frames.on_time_share) == (0, 1)


@pytest.mark.parametrize(("min_rate", "served"), [(None, 0), (20, 20)])
def test_min_rate_keeps_low_priority_from_starving(min_rate, served):
    models = [model("high", "gpu", 5, deadline=50, priority=1), model("low", "gpu", 5, deadline=100, min_rate=min_rate)]
    high, low = outcomes(models, {"high": 500, "low": 100}, seconds=10)
    assert served <= low.goodput_per_s <= 1.1 * served + 0.007 * 500  # with its first burst, and what the other bears
    assert high.late == 0


def test_a_budget_bounds_traffic_and_goes_to_higher_priority_first():
    models = [model("high", "dla:0", 4, priority=1, demand=25), model("low", "gpu", 2, demand=50)]
    rates = {"high": Arrivals("periodic", 100), "low": 400}
    high, low = outcomes(models, rates, seconds=4, settings=SchedulerSettings(budget_gbps=20))
    assert high.on_time_share == 1
    assert (high.goodput_per_s + low.goodput_per_s) * 0.1 == pytest.approx(20, rel=0.05)
    assert set(low.refusals) == {"bandwidth"}


def test_early_grants_cost_tight_frames_nothing():
    camera = model("camera", "dla:0", 3.82, prepare=2, deadline=6.4, priority=1, slowdown=1.22)
    flood = model("flood", "gpu", 1.82, prepare=0.5, deadline=100, slowdown=1.13)
    frames, jobs = outcomes([camera, flood], {"camera": Arrivals("periodic", 120), "flood": 600})
    assert frames.on_time_share == jobs.kept_share == 1
    assert jobs.goodput_per_s > 380


def test_long_background_jobs_are_fitted_between_frames():
    camera = model("camera", "dla:0", 4, prepare=2, deadline=6.6, priority=1, slowdown=1.3)
    rates = {"camera": Arrivals("periodic", 30), "long": 100}
    frames, jobs = outcomes([camera, model("long", "gpu", 20, deadline=200)], rates, seconds=8)
    assert frames.on_time_share >= 0.98
    assert jobs.goodput_per_s >= 29


def test_a_fall_of_the_clock_in_overload_is_absorbed():
    (a,) = outcomes([model("a", "gpu", 5, deadline=100)], {"a": 500}, changes=[Change(1, {"gpu": 0.7})])
    assert a.late == 0
    assert a.goodput_per_s == pytest.approx(170, rel=0.05)


def test_jobs_are_fitted_between_the_frames_of_cameras_at_random_phases():
    cameras = model("cameras", "dla:0", 3, prepare=2, deadline=11.5, priority=1, slowdown=2)
    rates = {"cameras": Arrivals("periodic", 15, streams=3, phases="random", jitter_ms=0.5), "long": 200}
    frames, jobs = outcomes([cameras, model("long", "gpu", 15, deadline=300)], rates, seconds=8)
    assert frames.on_time_share >= 0.99
    assert jobs.goodput_per_s >= 30
