"""What the scheduler is told and what it answers. Times are seconds on the injected clock."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

Policy = Literal["contention", "deadline", "turns", "fifo"]
POLICIES: tuple[Policy, ...] = get_args(Policy)
Overlap = Literal["predicted", "ignored", "forbidden"]  # how a policy treats devices that run at once

_LEAST_DEFAULT_DEADLINE_S = 1.0
_DEFAULT_DEADLINE_IN_SOLO_RUNS = 10


def deadline_of(deadline_ms: float | None, solo_s: float) -> float:
    """A model's deadline: the one that the user gave, else the default."""
    if deadline_ms is not None:
        return deadline_ms / 1000
    return max(_LEAST_DEFAULT_DEADLINE_S, _DEFAULT_DEADLINE_IN_SOLO_RUNS * solo_s)


class Replica(NamedTuple):
    """A model on one lane."""

    model: str
    device: str


@dataclass(frozen=True)
class ScheduledModel:
    name: str
    devices: tuple[str, ...]
    deadline_s: float
    priority: int = 2
    max_slowdown: float | None = None
    min_rate: float | None = None  # requests a second


@dataclass(frozen=True)
class SchedulerSettings:
    policy: Policy = "contention"
    max_queue: int = 64  # admitted and unfinished jobs a lane
    budget_gbps: float | None = None
    prepare_workers: int | None = None  # jobs that a lane prepares at once; None is no limit
    grant_ahead: bool = False  # the lanes can take a grant before the job is prepared and the device is free


@dataclass(frozen=True)
class SoloCost:
    """A replica with nothing else running."""

    run_s: float
    demand_gbps: float  # while on the device
    prepare_s: float = 0.0  # for an image of `megapixels`
    megapixels: float = 0.3
    finish_s: float = 0.0  # from the device's last byte to the reply
    host_bytes: float = 0.0  # DRAM traffic of preparing and finishing one request
    batch_s: tuple[float, ...] = ()  # a run of 1 to `max_batch` inputs. Only its ratios count: `run_s` is the scale
    batch_gbps: tuple[float, ...] = ()  # the demand of those runs, where it is known
    crop_s: float | None = None  # preparing one crop; by default as a very small image

    @property
    def max_batch(self) -> int:
        return max(1, len(self.batch_s))

    def batch_ratio(self, inputs: int) -> float:
        """One run of so many inputs, in runs of one."""
        return max(1.0, self.batch_s[inputs - 1] / max(self.batch_s[0], 1e-9)) if inputs > 1 else 1.0

    def batch_demand_gbps(self, inputs: int) -> float:
        """Without a figure, a batch is taken to load the memory as a single run does."""
        return self.batch_gbps[inputs - 1] if 1 < inputs <= len(self.batch_gbps) else self.demand_gbps

    @property
    def each_crop_s(self) -> float:
        return self.prepare_s / 2 if self.crop_s is None else self.crop_s


@dataclass(frozen=True)
class LoadPoint:
    """A replica's measured slowdown beside a known outside demand."""

    replica: Replica
    outside_gbps: float
    slowdown: float


@dataclass(frozen=True)
class CostEstimates:
    """What is known at the start: from a profile, else from warm-up and the graph."""

    solo: Mapping[Replica, SoloCost]
    peak_gbps: float  # sustainable
    slowdowns: Mapping[tuple[Replica, frozenset[Replica]], float] = field(default_factory=dict)  # victim, co-runners
    points: tuple[LoadPoint, ...] = ()

    def of(self, replicas: Set[Replica]) -> "CostEstimates":
        """Without anything that involves another replica."""
        return CostEstimates(
            {replica: cost for replica, cost in self.solo.items() if replica in replicas},
            self.peak_gbps,
            {mix: slowdown for mix, slowdown in self.slowdowns.items() if {mix[0], *mix[1]} <= replicas},
            tuple(point for point in self.points if point.replica in replicas),
        )


class StageSpec(NamedTuple):
    """Stage 0 is a request's first job, and `JobSpec.stages[k]` is stage k + 1."""

    model: str
    after: int  # the earlier stage whose result it needs
    lane_of: int | None = None  # a segment must run on the lane where this stage ran
    most_inputs: int | None = None  # of crops. None is one job for each input of the stage that it follows
    # A model may be in segments on some of its lanes only. Where the stage `segment_of` runs on none of `only_on`,
    # this one is absent, and its followers follow what it would have followed.
    segment_of: int | None = None
    only_on: tuple[str, ...] = ()


class JobSpec(NamedTuple):
    """A request, and its first job."""

    id: int
    model: str
    arrived: float
    deadline: float  # absolute
    priority: int
    megapixels: float | None = None
    image_format: str | None = None
    stages: tuple[StageSpec, ...] = ()
    chain: str = ""  # the pipeline or model as the user names it. Its numbers of crops are learned under that name
    source: str = ""  # the camera, if `expect` was told of one


class Admission(NamedTuple):
    device: str
    expected_finish: float
    is_easy: bool  # as long as every later request is too, nothing will be held or put before it
    due: float  # when it should leave the device: a batch that it joins must end by then


class StageJob(NamedTuple):
    """A job of a later stage."""

    id: int
    device: str
    inputs: int
    is_easy: bool
    due: float


@dataclass(frozen=True)
class Refusal:
    reason: Literal["queue", "deadline", "bandwidth", "unavailable"]  # the last: every lane of the model is down
    message: str  # with the figures and the remedy
    retry_after_s: float


class Decisions(NamedTuple):
    grants: list[int]  # a lane runs its granted jobs in the order of the grants, passing over unprepared ones
    drops: list[int]  # can no longer make their deadline; the scheduler has forgotten them
    wake_at: float | None  # when to call `decide` again if nothing happens before


SlowdownSource = Literal["measured", "curve", "prior"]


@dataclass(frozen=True)
class MixState:
    """A replica's slowdown beside one set of co-runners."""

    beside: tuple[Replica, ...]
    believed: float  # before live timings
    predicted: float  # after them
    observed: float | None  # None until they have run together
    source: SlowdownSource
    excluded: bool  # they take turns, by the policy, `max_slowdown` or `budget_gbps`
    runs: int = 0  # behind `observed`


@dataclass(frozen=True)
class ReplicaState:
    model: str
    device: str
    solo_s: float  # with the correction
    demand_gbps: float
    correction: float  # live solo time over the believed one
    spread: float  # relative deviation of its run times
    predicted_slowdown: float  # of its recent runs, each beside whatever ran then; 1 before the first
    observed_slowdown: float | None  # of the same runs
    source: SlowdownSource  # the weakest among its pairs
    mixes: tuple[MixState, ...]


@dataclass(frozen=True)
class LaneQueueState:
    device: str
    up: bool
    queue_depth: int  # admitted and unfinished
    held: bool  # the device is free and a job is ready, but it would harm others
    holds: int
    rooms: int = 0  # later stages of admitted requests, for which time is kept


@dataclass(frozen=True)
class Snapshot:
    policy: Policy
    replicas: tuple[ReplicaState, ...]
    lanes: tuple[LaneQueueState, ...]
    peak_gbps: float
    budget_gbps: float | None
    own_gbps: float  # the mean of about the last second, from the demands of the jobs that ran
    outside_gbps: float | None  # None without a reading of the memory controller
    holds: int  # jobs held back so far
