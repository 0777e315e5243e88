"""A scheduler with a clock that the test moves, and short ways to describe its models. Times here are milliseconds."""

import itertools

from service.admission.interface import (
    Admission,
    CostEstimates,
    JobSpec,
    Replica,
    ScheduledModel,
    SchedulerSettings,
    SoloCost,
)
from service.admission.scheduler import Scheduler
from service.tools.simulator.simulation import simulate
from service.tools.simulator.world import AS_THE_SERVER, Arrivals, World


def model(name, devices, run, *, prepare=0, deadline=1000, priority=2, slowdown=1.0, demand=30, batch=(), **limits):
    """`batch` has the times of 2 inputs, of 3, and so on."""
    batch_s = tuple(ms / 1e3 for ms in (run, *batch)) if batch else ()
    terms = ScheduledModel(name, tuple(devices.split()), deadline / 1e3, priority, **limits)
    return terms, SoloCost(run / 1e3, demand, prepare / 1e3, batch_s=batch_s), slowdown


def estimates_of(models, *, profiled=True):
    solo = {Replica(terms.name, device): cost for terms, cost, _ in models for device in terms.devices}
    slowed = {terms.name: slowdown for terms, _, slowdown in models}
    pairs = {(a, frozenset([b])): slowed[a.model] for a, b in itertools.permutations(solo, 2) if a.device != b.device}
    return CostEstimates(solo, 150, pairs if profiled else {})


def world(models, rates, *, seconds=2, settings=None, profiled=True, **more):
    """A plain rate is Poisson."""
    arrivals = {name: rate if isinstance(rate, Arrivals) else Arrivals("poisson", rate) for name, rate in rates.items()}
    terms, believed = [each[0] for each in models], estimates_of(models, profiled=profiled)
    return World(terms, estimates_of(models), believed, arrivals, seconds, settings or SchedulerSettings(), **more)


def outcomes(models, rates, *, settings=AS_THE_SERVER, **more):
    return simulate(world(models, rates, settings=settings, **more)).models.values()


class Harness:
    def __init__(self, *models, **settings):
        self.now = 5_000_000.0  # seconds, as a monotonic clock reads after two months
        self.terms = {terms.name: terms for terms, _, _ in models}
        self.scheduler = Scheduler(
            list(self.terms.values()), estimates_of(models), SchedulerSettings(**settings), lambda: self.now
        )
        self._ids = itertools.count(1)
        self.last_id = 0

    def wait(self, ms):
        self.now += ms / 1e3

    def offer(self, name, *, deadline=None, priority=None, megapixels=None, image_format=None, **more):
        terms, self.last_id = self.terms[name], next(self._ids)
        allowed_s = terms.deadline_s if deadline is None else deadline / 1e3
        image = megapixels, image_format
        request = JobSpec(
            self.last_id, name, self.now, self.now + allowed_s, priority or terms.priority, *image, **more
        )
        return self.scheduler.offer(request)

    def admit(self, name, *, prepared=True, **terms):
        answer = self.offer(name, **terms)
        assert isinstance(answer, Admission), answer
        if prepared:
            self.scheduler.prepared(self.last_id, self.now, 0)
        return self.last_id

    def release(self, request, stage, inputs, device=None):
        return self.scheduler.release(request, stage, inputs, self._ids, device)

    def run_batch(self, jobs, run):
        """From their grants to their results."""
        self.scheduler.started(jobs[0], self.now)
        for job in jobs[1:]:
            self.scheduler.joined(job, self.now)
        self.wait(run)
        for job in jobs:
            self.scheduler.finished(job, self.now, run / 1e3)
            self.scheduler.completed(job, self.now)

    def rooms(self):
        return {lane.device: lane.rooms for lane in self.scheduler.snapshot().lanes if lane.rooms}

    def grants(self):
        return self.scheduler.decide().grants

    def start(self, name, **terms):
        job = self.admit(name, **terms)
        assert self.grants() == [job]
        self.scheduler.started(job, self.now)
        return job

    def finish(self, job, after, *, reply=0):
        self.wait(after)
        self.scheduler.finished(job, self.now, after / 1e3)
        self.wait(reply)
        self.scheduler.completed(job, self.now)

    def serve(self, name, run, *, prepare=0, reply=0, **terms):
        """One request from its arrival to its reply, with these true times."""
        job = self.admit(name, prepared=False, **terms)
        self.wait(prepare)
        self.scheduler.prepared(job, self.now, prepare / 1e3)
        assert self.grants() == [job]
        self.scheduler.started(job, self.now)
        self.finish(job, run, reply=reply)

    def replica(self, name):
        return next(replica for replica in self.scheduler.snapshot().replicas if replica.model == name)
