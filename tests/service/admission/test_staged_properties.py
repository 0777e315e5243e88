"""Seeded random servers with stages and batches, where clients leave, lanes crash and models are removed."""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from service.admission.interface import POLICIES, JobSpec, Refusal, Replica, SchedulerSettings
from service.admission.scheduler import Scheduler
from service.tools.simulator.modelled_requests import ModelledRequest
from tests.workloads import staged_workload


@dataclass(eq=False)
class Work:
    id: int
    request: ModelledRequest
    stage: int
    replica: Replica
    inputs: int
    prepared: bool = False
    granted: bool = False


class StagedChaos:
    """Plays the lanes and the clients, and checks every answer against its own books."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.world = world = staged_workload(seed)
        self.settings = SchedulerSettings(
            POLICIES[seed % 4],
            chance.choice([2, 8, 64]),
            chance.choice([None, None, 60]),
            chance.choice([None, 1, 3]),
            chance.random() < 0.5,
        )
        models = [replace(each, min_rate=chance.choice([None, None, None, 20])) for each in world.models]
        self.hurried_share = chance.choice([0.02, 0.7, 0.7])  # of the requests. The others have ample time
        if self.hurried_share < 0.5:
            models = [replace(each, deadline_s=60) for each in models]
        self.now, self.ids, self.events = 5_000_000.0, itertools.count(), []
        self.scheduler = Scheduler(models, world.estimates, self.settings, lambda: self.now)
        self.live, self.open, self.running, self.down, self.seen = {}, set(), {}, set(), Counter()
        self.devices = sorted({replica.device for replica in world.truth.solo})
        self.removed, at = set(), 0
        gap_s = chance.choice([0.3, 2]) * max(cost.run_s for cost in world.truth.solo.values())
        for _ in range(100):
            at += chance.choice([0, 1, 1, 2]) * gap_s * chance.random() + (3 if chance.random() < 0.01 else 0)
            self._after(at, self._arrive, chance.choice(list(world.routes.values())))
            if chance.random() < 0.02:
                self._after(at, self._crash, chance.choice(self.devices))
            if chance.random() < 0.02:
                self._after(at, self._replace_model, chance.choice(models))
            if chance.random() < 0.05:
                self._after(at, self.scheduler.expect, "gate", "a", chance.randint(1, 2), chance.choice([None, gap_s]))

    def run(self):
        wake_at = math.inf
        while (now := min(self.events[0][0] if self.events else math.inf, wake_at)) < math.inf:
            self.now = now
            while self.events and self.events[0][0] <= now:
                _, _, action, arguments = heapq.heappop(self.events)
                action(*arguments)
            wake_at = self._decide()
            assert wake_at > now, "the caller would spin"
            rooms = sum(lane.rooms for lane in self.scheduler.snapshot().lanes) if self.chance.random() < 0.05 else 0
            assert rooms <= sum(len(request.spec.stages) for request in self.open)

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self.events, (self.now + seconds, next(self.ids), action, arguments))

    def _arrive(self, route):
        if route.model in self.removed:
            return
        chance = self.chance
        allowed_s = route.deadline_s * chance.choice([0.5, 1, 1, 1]) if chance.random() < self.hurried_share else 60
        terms = self.now, self.now + allowed_s, chance.choice([route.priority] * 3 + [1, 3])
        source = chance.choice(["", "gate"])
        spec = JobSpec(next(self.ids), route.model, *terms, stages=route.stages, chain=route.name, source=source)
        answer = self.scheduler.offer(spec)
        if isinstance(answer, Refusal):
            assert 0 < answer.retry_after_s < math.inf and "(segment" not in answer.message
            return
        self.open.add(request := ModelledRequest(spec, route, chance))
        self._submit(Work(spec.id, request, 0, Replica(spec.model, answer.device), 1))
        if chance.random() < 0.15:
            self._after(chance.random() * route.deadline_s, self._end_request, request)

    def _submit(self, work):
        assert work.id not in self.live and work.replica.device not in self.down
        self.live[work.id] = work
        prepare_s = self.world.truth.solo[work.replica].prepare_s * self.chance.choice([0.5, 1, 1, 3])
        self._after(prepare_s, self._prepared, work, prepare_s)

    def _prepared(self, work, prepare_s):
        if work.id in self.live and self.chance.random() < 0.01:
            self.scheduler.remove(work.id)
            self._lose(work.id)
        work.prepared = True
        self.scheduler.prepared(work.id, self.now, prepare_s)

    def _lose(self, job):
        if (work := self.live.pop(job, None)) is not None:  # else it went with its request
            self._end_request(work.request)

    def _end_request(self, request):
        self.open.discard(request)
        for work in [work for work in self.live.values() if work.request is request]:
            if self.scheduler.cancel(work.id):
                assert not work.granted
                del self.live[work.id]
        self.scheduler.end_request(request.spec.id)

    def _lose_all(self, lost, expected):
        assert sorted(lost) == sorted(expected)
        for work in [self.live.pop(job) for job in lost]:
            self._end_request(work.request)

    def _crash(self, device):
        self.down.add(device)
        self.running.pop(device, None)
        expected = [job for job, work in self.live.items() if work.replica.device == device]
        self._lose_all(self.scheduler.lane_down(device), expected)
        self._after(0.02, lambda: (self.down.discard(device), self.scheduler.lane_up(device)))

    def _replace_model(self, model):
        if model.name in self.removed:
            return
        self._decide()
        self.removed.add(model.name)
        expected = [job for job, work in self.live.items() if work.replica.model == model.name]
        self._lose_all(self.scheduler.remove_model(model.name), expected)
        add = self.scheduler.add_model
        self._after(0.01, lambda: (self.removed.discard(model.name), add(model, self.world.estimates)))

    def _start(self, device):
        ready = [
            work for work in self.live.values() if work.granted and work.prepared and work.replica.device == device
        ]
        if not ready or device in self.running:
            return False
        batch, solo = ready[:1], self.world.truth.solo[ready[0].replica]
        self.scheduler.started(batch[0].id, self.now)
        for work in ready[1:]:  # a lane may decline a batch
            fits = work.replica == batch[0].replica and sum(each.inputs for each in (*batch, work)) <= solo.max_batch
            if fits and self.chance.random() < 0.9:
                batch.append(work)
                self.scheduler.joined(work.id, self.now)
                self.seen["joined"] += 1
        self.running[device] = batch
        run_s = solo.run_s * solo.batch_ratio(sum(work.inputs for work in batch)) * self.chance.choice([1, 1, 1.1, 3])
        self._after(run_s, self._finish, device, batch, run_s)
        return True

    def _finish(self, device, batch, run_s):
        if self.running.get(device) is not batch:
            return
        del self.running[device]
        for work in batch:
            self.scheduler.finished(work.id, self.now, run_s)
        for work in [self.live.pop(work.id) for work in batch if work.id in self.live]:
            self.scheduler.completed(work.id, self.now)
            for stage in work.request.stages_after(work.stage, device):
                self._release(work.request, stage, work.inputs)
        for request in {work.request for work in batch} - {work.request for work in self.live.values()}:
            self._end_request(request)

    def _release(self, request, stage, inputs):
        spec = request.spec.stages[stage - 1]
        inputs, device = (
            request.crops.get(stage, inputs),
            None if spec.lane_of is None else request.devices[spec.lane_of],
        )
        jobs = self.scheduler.release(request.spec.id, stage, inputs, self.ids, device)
        if request not in self.open:
            assert jobs == []
        elif isinstance(jobs, Refusal):
            assert jobs.reason == "unavailable" and (self.down or self.removed)
            self._end_request(request)
        else:
            taken = sum(job.inputs for job in jobs)
            may_cut = spec.most_inputs is not None and self.settings.policy != "fifo"
            assert taken == inputs or (may_cut and taken < inputs)
            self.seen["cut" if taken < inputs else "easy" if any(job.is_easy for job in jobs) else "whole"] += 1
            for job in jobs:
                replica = Replica(spec.model, job.device)
                assert device in (None, job.device) and 0 < job.inputs <= self.world.truth.solo[replica].max_batch
                self._submit(Work(job.id, request, stage, replica, job.inputs))

    def _decide(self):
        grants, drops, wake_at = self.scheduler.decide()
        for job in grants:
            assert not self.live[job].granted and (self.settings.grant_ahead or self.live[job].prepared)
            self.live[job].granted = True
        dropped = [self.live.pop(job) for job in drops]
        for work in dropped:
            assert not work.granted
            self._end_request(work.request)
        if any([self._start(device) for device in self.devices]) or dropped:  # noqa: C419 - every lane must try
            return self._decide()
        return math.inf if wake_at is None else wake_at


@pytest.mark.parametrize("first_seed", [0, 24])
def test_every_job_ends_and_nothing_stays_behind(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 24):
        chaos = StagedChaos(seed)
        chaos.run()
        assert not chaos.live and not chaos.open, f"seed {seed}"
        lanes = chaos.scheduler.snapshot().lanes
        assert not any(lane.queue_depth or lane.rooms or lane.held for lane in lanes), f"seed {seed}"
        seen += chaos.seen
    assert min(seen[kind] for kind in ("joined", "cut", "easy", "whole")) > 0, seen
