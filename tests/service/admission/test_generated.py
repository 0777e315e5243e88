"""The policies on random workloads. `benchmarks.generated_admission` plays a thousand others."""

from dataclasses import replace

import pytest

from service.tools.simulator.simulation import simulate
from tests.workloads import BASELINES, Score, score, shortfalls, staged_workload, workload


def shortened(world):
    return replace(world, seconds=world.seconds / 2)


@pytest.mark.parametrize("seed", range(8))
def test_where_nothing_slows_anything_contention_is_deadline(seed):
    world = shortened(workload(seed, most_slowdown=1))
    assert score(world, "contention") == score(world, "deadline")


@pytest.mark.slow
def test_admitted_requests_are_on_time_and_a_simpler_policy_is_seldom_better():
    worlds = [workload(seed) for seed in range(20)]
    ours = [score(world, "contention") for world in worlds]
    assert sum(each.late for each in ours) <= 0.001 * sum(each.admitted for each in ours)
    found = [
        shortfalls(each, {policy: score(world, policy) for policy in BASELINES})
        for each, world in zip(ours, worlds, strict=True)
    ]
    assert sum(map(bool, found)) <= 0.2 * len(worlds), found


def test_with_pipelines_admitted_requests_are_on_time_and_nearly_all_have_their_crops():
    ours = [score(replace(world, seconds=world.seconds / 4), "contention") for world in map(staged_workload, range(10))]
    assert sum(each.late for each in ours) <= 0.002 * sum(each.admitted for each in ours)
    assert sum(each.left_out for each in ours) <= 0.02 * sum(each.crops for each in ours)


@pytest.mark.parametrize(
    ("seed", "least"), [(70595, 0.98), (70433, 0.8)], ids=["with room for all", "refused now and then"]
)
def test_a_min_rate_holds_against_the_later_stages_of_lower_priority(seed, least):
    world = shortened(staged_workload(seed))
    top = next(route for route in world.routes.values() if route.priority == 1)
    rate = world.arrivals[top.name].per_second * world.arrivals[top.name].streams
    models = [replace(each, min_rate=rate) if each.name == top.model else each for each in world.models]
    assert score(replace(world, models=models), "contention").top > least


@pytest.mark.parametrize(
    ("seed", "least"),
    [(70185, 0.65), (70525, 0.8), (70209, 0.92), (70320, 0.68)],
    ids=["on both lanes", "on its own lane", "by memory bandwidth", "with crowds of crops"],
)
def test_lower_priority_that_cannot_give_way_does_not_keep_the_highest_out(seed, least):
    """No admitted request pays for it, and lower priority is still served."""
    ours = score(staged_workload(seed), "contention")
    assert ours.top > least
    assert ours.late <= 0.002 * ours.admitted and ours.rest > 100


def test_a_longer_deadline_lets_such_lower_priority_back_in():
    world = shortened(staged_workload(70209))
    patient = [replace(each, deadline_s=each.deadline_s * (1 if each.priority == 1 else 4)) for each in world.staged]
    before, after = score(world, "contention"), score(replace(world, staged=patient), "contention")
    assert after.rest > 2 * before.rest and after.top > 0.92


def test_an_overloaded_pipeline_with_two_stages_on_a_lane_does_not_refuse_all_of_itself():
    assert simulate(staged_workload(70619)).models["a"].on_time > 40


@pytest.mark.parametrize(
    ("policy", "theirs", "beaten"),
    [
        ("turns", (0.92, 0), True),
        ("turns", (0.905, 100), False),
        ("deadline", (0.895, 108), True),
        ("fifo", (0.895, 108), False),
        ("deadline", (0.88, 500), False),
    ],
)
def test_a_baseline_is_better_only_if_it_protects_the_top_priority_as_well(policy, theirs, beaten):
    assert bool(shortfalls(Score(0.9, 100, 0, 0), {policy: Score(*theirs, 0, 0)})) == beaten
