"""Seeded random servers, with clients that leave, images that fail and lanes that crash."""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from service.admission.interface import Refusal
from tests.service.admission.harness import Harness, model

DEVICES = ["dla:0", "dla:1", "gpu"]
AMPLE_MS = 60_000  # a deadline that no queue here comes near


@dataclass(eq=False)
class Work:
    id: int
    name: str
    device: str
    urgency: tuple
    prepared: bool = False
    granted: bool = False


class Chaos:
    """Plays the lanes and the clients, and checks every decision against its own books."""

    def __init__(self, seed, own_terms=False):
        """With `own_terms`, half of the requests bring a priority and a deadline."""
        self.own_terms = own_terms
        chance = self.chance = random.Random(seed)
        self.policy = chance.choice(["contention"] * 3 + ["deadline", "turns", "fifo"])
        self.ahead = chance.random() < 0.5
        self.limited = chance.random() < 0.25
        self.models = {name: self._random_model(name) for name in "abcd"[: chance.randint(1, 4)]}
        self.max_queue = chance.choice([2, 8, 64])
        self.harness = Harness(
            *self.models.values(),
            policy=self.policy,
            grant_ahead=self.ahead,
            max_queue=self.max_queue,
            prepare_workers=chance.choice([None, 1, 2]),
            budget_gbps=chance.choice([None, 50]) if self.limited else None,
        )
        self.scheduler = self.harness.scheduler
        self.devices = [lane.device for lane in self.scheduler.snapshot().lanes]
        self.events, self.order = [], itertools.count()
        self.live, self.running, self.granted = {}, {}, {device: [] for device in self.devices}
        self.endings, self.offered, self.idle_checks = Counter(), 0, 0
        at = 0
        for _ in range(150):
            at += chance.choice([0, 1, 1, 3, 3, 10, 30]) * chance.random() + (3000 if chance.random() < 0.01 else 0)
            self._after(at, self._arrive)
            if chance.random() < 0.02:
                self._after(at, self._crash, chance.choice(self.devices))
            if chance.random() < 0.05:
                self._after(at, self.scheduler.observe_bandwidth, chance.choice([None, 20, 120]))

    def _random_model(self, name):
        chance = self.chance
        run = chance.uniform(1, 12)
        return model(
            name,
            " ".join(chance.sample(DEVICES, chance.choice([1, 1, 2]))),
            run,
            prepare=chance.choice([0, 2]),
            deadline=chance.choice([AMPLE_MS, AMPLE_MS, 2 + 1.3 * run, 5 * run, 100]),
            priority=chance.randint(1, 3),
            slowdown=chance.choice([1, 1.2, 2.4]),
            max_slowdown=chance.choice([None, 1.1]) if self.limited else None,
            min_rate=chance.choice([None, 20]) if self.limited else None,
        )

    def run(self):
        wake_at = math.inf
        while (now := min(self.events[0][0] if self.events else math.inf, wake_at)) < math.inf:
            self.harness.now = now
            while self.events and self.events[0][0] <= now:
                _, _, action, arguments = heapq.heappop(self.events)
                action(*arguments)
            wake_at = self._decide()
            assert wake_at > now, "the caller would spin"
            self._check_that_no_device_idles()

    def _after(self, ms, action, *arguments):
        heapq.heappush(self.events, (self.harness.now + ms / 1e3, next(self.order), action, arguments))

    def _end(self, job):
        self.endings[job] += 1
        work = self.live.pop(job)
        if work in self.granted[work.device]:
            self.granted[work.device].remove(work)
        if self.running.get(work.device) is work:
            del self.running[work.device]

    def _arrive(self):
        name = self.chance.choice(list(self.models))
        terms, cost, _ = self.models[name]
        own = {}
        if self.own_terms and self.chance.random() < 0.5:
            own = {"priority": self.chance.randint(1, 3), "deadline": self.chance.choice([1, 8, 15, 100, AMPLE_MS])}
        answer, job = self.harness.offer(name, **own), self.harness.last_id
        self.offered += 1
        if isinstance(answer, Refusal):
            assert 0 < answer.retry_after_s < math.inf
            is_uncontended = self.policy in ("deadline", "fifo") or (len(self.devices) == 1 and not self.limited)
            assert not (is_uncontended and answer.reason == "bandwidth"), answer.message
            self.endings[job] += 1
            return
        assert answer.device in terms.devices
        work = self.live[job] = Work(
            job, name, answer.device, (terms.priority, self.harness.now + terms.deadline_s, job)
        )
        self._after(cost.prepare_s * 1e3 * self.chance.uniform(0.5, 2), self._prepared, work, self.harness.now)
        if self.chance.random() < 0.1:
            self._after(self.chance.uniform(0, 20), self._leave, work)

    def _prepared(self, work, arrived):
        if work.id in self.live and self.chance.random() < 0.03:
            self.scheduler.remove(work.id)
            self._end(work.id)
        work.prepared = True
        self.scheduler.prepared(work.id, self.harness.now, self.harness.now - arrived)
        self._start(work.device)

    def _leave(self, work):
        forgotten = self.scheduler.cancel(work.id)
        assert forgotten == (work.id in self.live and not work.granted)
        if forgotten:
            self._end(work.id)

    def _crash(self, device):
        lost = self.scheduler.lane_down(device)
        assert sorted(lost) == [job for job, work in self.live.items() if work.device == device]
        for job in lost:
            self._end(job)
        self._after(20, self.scheduler.lane_up, device)

    def _start(self, device):
        work = next((work for work in self.granted[device] if work.prepared), None)
        if work is None or device in self.running:
            return False
        self.granted[device].remove(work)
        self.running[device] = work
        assert self.policy != "turns" or len(self.running) == 1
        self.scheduler.started(work.id, self.harness.now)
        run_s = self.models[work.name][1].run_s * self.chance.choice([1, 1, 1, 1, 1.05, 1.3, 4])
        self._after(run_s * 1e3, self._finish, work, run_s)
        return True

    def _finish(self, work, run_s):
        self.scheduler.finished(work.id, self.harness.now, run_s)
        self.scheduler.completed(work.id, self.harness.now)
        if work.id in self.live:
            self._end(work.id)
        self._start(work.device)

    def _decide(self):
        grants, drops, wake_at = self.scheduler.decide()
        for job in drops:
            assert not self.live[job].granted
            self._end(job)
        for job in grants:
            work = self.live[job]
            assert not work.granted
            assert self.ahead or (work.prepared and work.device not in self.running and not self.granted[work.device])
            work.granted = True
            self.granted[work.device].append(work)
            # Two ahead, or 8 ms of them, and one prepared job that passes unprepared ones.
            runs = sorted(self.models[each.name][1].run_s for each in self.granted[work.device])
            assert len(runs) <= 4 or sum(runs[:-1]) < 0.008
        assert max(Counter(work.device for work in self.live.values()).values(), default=0) <= self.max_queue
        if any([self._start(device) for device in self.devices]):  # noqa: C419 - every lane must try
            return self._decide()
        return math.inf if wake_at is None else wake_at

    def _check_that_no_device_idles(self):
        """A job is surely harmless if every model that it could delay has an ample deadline, and room in its queue."""
        is_waiting_its_turn = self.policy == "turns" and any(work.granted for work in self.live.values())
        if self.limited or self.own_terms or is_waiting_its_turn:
            return
        for work in self.live.values():
            harmless = self.policy == "fifo" or all(
                terms.deadline_s * 1e3 == AMPLE_MS and (self.max_queue == 64 or terms.priority >= work.urgency[0])
                for terms, _, _ in self.models.values()
                if self.policy != "deadline" or work.device in terms.devices
            )
            if work.prepared and harmless:
                self.idle_checks += 1
                assert work.device in self.running, f"{work} waits for nothing"


@pytest.mark.parametrize("first_seed", range(0, 80, 20))
def test_every_request_ends_once_no_device_runs_two_and_none_idles_needlessly(first_seed):
    idle_checks = 0
    for seed in range(first_seed, first_seed + 20):
        for own_terms in (False, True):
            chaos = Chaos(seed, own_terms)
            chaos.run()
            assert chaos.endings == dict.fromkeys(range(1, chaos.offered + 1), 1), f"seed {seed}"
            assert not any(lane.queue_depth or lane.held for lane in chaos.scheduler.snapshot().lanes), f"seed {seed}"
            idle_checks += chaos.idle_checks
    assert idle_checks > 1000


@pytest.mark.parametrize("seed", [1930, 4945])
def test_a_wait_behind_a_held_job_is_not_blamed_on_bandwidth(seed):
    chaos = Chaos(seed, own_terms=True)
    chaos.run()  # checks each refusal
    assert len(chaos.endings) == chaos.offered
