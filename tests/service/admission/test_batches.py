"""Batches: their times, who is granted together, and what admission counts on. Times are milliseconds."""

from dataclasses import replace

import pytest

from service.admission.interface import POLICIES, Admission
from service.tools.simulator.world import Arrivals
from tests.service.admission.harness import Harness, model, outcomes

TIMES = (5, 6, 7)  # of 2, 3 and 4 inputs


def resnet(**terms):
    return model("resnet", "gpu", 4, batch=TIMES, **terms)


def waiting_behind_a_run(harness, *deadlines):
    running = harness.start("resnet")
    jobs = [harness.admit("resnet", deadline=deadline) for deadline in deadlines]
    harness.finish(running, 4)
    return jobs


@pytest.mark.parametrize("policy", POLICIES)
def test_jobs_that_wait_together_are_granted_together_up_to_a_batch(policy):
    harness = Harness(resnet(), policy=policy)
    jobs = waiting_behind_a_run(harness, *[1000] * 6)
    assert harness.grants() == jobs[:4]
    harness.run_batch(jobs[:4], 7)
    assert harness.grants() == jobs[4:]


def test_nothing_waits_to_fill_a_batch():
    harness = Harness(resnet())
    harness.admit("resnet", prepared=False)
    job = harness.admit("resnet")
    assert harness.grants() == [job]


def test_a_batch_is_no_longer_than_its_most_urgent_job_can_bear():
    harness = Harness(resnet())
    for _ in range(20):  # so that the margins are small
        harness.serve("resnet", 4)
    jobs = waiting_behind_a_run(harness, 10.5, 1000, 1000, 1000)
    assert harness.grants() == jobs[:3]  # 6.5 ms are left


def test_a_batch_is_no_longer_than_the_coming_requests_of_higher_priority_can_bear():
    def granted(deadline):
        harness = Harness(resnet(), model("urgent", "gpu", 1, priority=1, deadline=deadline))
        waiting_behind_a_run(harness, *[1000] * 4)
        return len(harness.grants())

    assert (granted(5.5), granted(6.5), granted(50)) == (1, 2, 4)


def test_admission_counts_on_a_batch_for_jobs_that_will_be_prepared_before_it_starts():
    def admitted(spec):
        harness = Harness(spec, model("long", "gpu", 20))
        for name, run in [("resnet", 4), ("long", 20)] * 20:
            harness.serve(name, run, prepare=spec[1].prepare_s * 1e3 * (name == "resnet"))
        harness.wait(3000)
        harness.start("long")
        return sum(isinstance(harness.offer("resnet", deadline=34), Admission) for _ in range(4))

    assert admitted(model("resnet", "gpu", 4)) == 3
    assert admitted(resnet()) == 4
    assert admitted(resnet(prepare=27)) == 1


def test_batches_are_learned_apart_from_single_runs():
    harness = Harness(resnet())
    for _ in range(30):
        waiting_behind_a_run(harness, *[1000] * 4)
        harness.run_batch(harness.grants(), 14)  # twice what it was told
    assert harness.replica("resnet").solo_s == pytest.approx(0.004, rel=0.002)
    assert harness.replica("resnet").spread < 0.012
    waiting_behind_a_run(harness, *[1000] * 4)
    for job in (jobs := harness.grants()):
        (harness.scheduler.started if job == jobs[0] else harness.scheduler.joined)(job, harness.now)
    assert 1e3 * (harness.offer("resnet").expected_finish - harness.now) == pytest.approx(14 + 4, rel=0.02)


def test_the_traffic_of_a_batch_is_counted_once_at_its_own_demand():
    def own_gbps(batch_gbps):
        terms, cost, _ = resnet(demand=10)
        harness = Harness((terms, replace(cost, batch_gbps=batch_gbps), 1.0))
        jobs = [harness.admit("resnet") for _ in range(4)]
        assert harness.grants() == jobs
        harness.run_batch(jobs, 7)
        return harness.scheduler.snapshot().own_gbps

    assert own_gbps(()) == pytest.approx(10 * 0.007)
    assert own_gbps((10, 15, 20, 30)) == pytest.approx(30 * 0.007)


def test_a_lane_that_goes_down_returns_every_job_of_its_batch():
    harness = Harness(resnet())
    jobs = [harness.admit("resnet") for _ in range(3)]
    assert harness.grants() == jobs
    harness.scheduler.started(jobs[0], harness.now)
    harness.scheduler.joined(jobs[1], harness.now)
    assert sorted(harness.scheduler.lane_down("gpu")) == jobs


def test_in_overload_batches_stay_full_and_on_time():
    (result,) = outcomes([resnet(deadline=25, prepare=1)], {"resnet": Arrivals("poisson", 1000)}, seconds=1)
    assert result.kept_share > 0.995
    assert result.on_time > 0.95 * 4 / 0.007  # single runs would give 250
