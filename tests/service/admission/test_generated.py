"""The policies on random workloads. `benchmarks.generated_admission` plays a thousand others."""

from dataclasses import replace

import pytest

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
