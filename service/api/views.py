"""What the server tells about itself, as plain data."""

import time
from typing import Literal, get_args

from pydantic import BaseModel, Field

from engines.core.plan import Precision
from service.admission.interface import LaneQueueState, MixState, Policy, ReplicaState, SlowdownSource, Snapshot
from service.lanes.lane import LaneState
from service.models.origin import Origin
from service.models.placement import Placement
from service.models.profiles import PeakSource, ProfileState
from service.models.served import Served
from service.runtime.counts import RequestCounts
from service.runtime.records import Outcome
from service.runtime.runtime import Runtime
from service.telemetry.board import Board
from service.telemetry.hardware import describe_hardware
from service.telemetry.heat import Heat


class LaneView(BaseModel):
    device: str
    hardware: str = Field(description="What really runs it.")
    stand_in: bool = Field(description="Its timings are not those of the device that it is named after.")
    pid: int | None
    state: LaneState
    models: list[str]
    restarts: int
    last_error: str | None
    last_error_at: float | None = Field(None, description="When it last went down, in seconds since the epoch.")
    queue_depth: int = Field(description="Admitted and unfinished requests.")
    held: bool = Field(description="A job is ready and the device is free, but running it would harm another lane.")
    holds: int = Field(description="Jobs held back so far.")


class Lanes(BaseModel):
    lanes: list[LaneView]


class Bandwidth(BaseModel):
    measured_gbps: float | None = Field(description="The memory controller's reading. Null is unknown, never idle.")
    source: str
    reason: str | None = Field(description="Why it is unknown.")
    own_gbps: float = Field(description="Estimated, from the demands of the jobs of about the last second.")
    outside_gbps: float | None = Field(description="Measured traffic that the server cannot explain.")
    peak_gbps: float = Field(description="Sustainable.")
    peak_source: PeakSource
    budget_gbps: float | None


class MixView(BaseModel):
    beside: list[str] = Field(description="The co-runners, as MODEL@DEVICE.")
    believed: float = Field(description="The slowdown before live timings.")
    predicted: float = Field(description="After them.")
    observed: float | None = Field(description="Null until they have run together.")
    runs: int | None = Field(None, description="How many runs `observed` has seen.")
    source: SlowdownSource
    excluded: bool = Field(description="They take turns, by the policy, max_slowdown or budget_gbps.")


class ReplicaView(BaseModel):
    model: str
    device: str
    precision: Precision
    solo_ms: float
    correction: float = Field(description="The live solo time over the believed one.")
    demand_gbps: float = Field(description="While on the device. An estimate, unless a profile had the counter.")
    predicted_slowdown: float = Field(description="Of its recent runs, each beside whatever ran then.")
    observed_slowdown: float | None = Field(description="Of the same runs.")
    source: SlowdownSource
    mixes: list[MixView]


class AdmissionCounts(BaseModel):
    """Of the requests that have ended since the server started."""

    name: str
    deadline_ms: float
    priority: int
    offered: int
    admitted: int
    on_time: int
    late: int = Field(description="Answered after the deadline.")
    dropped: int = Field(description="Admitted and not finished: 504.")
    refused: int
    refusals: dict[str, int] = Field(description="By reason.")
    abandoned: int = Field(description="The client left.")
    invalid: int = Field(description="The caller's mistakes.")
    failed: int = Field(description="The server's fault: 500 or 503.")


class ProfileView(BaseModel):
    state: ProfileState
    reason: str | None = Field(description="Why it is stale.")


class Contention(BaseModel):
    version: Literal[1] = 1
    policy: Policy
    uptime_s: float
    board: Board
    profile: ProfileView
    bandwidth: Bandwidth
    lanes: list[LaneView]
    replicas: list[ReplicaView]
    models: list[AdmissionCounts] = Field(description="And then the pipelines.")
    heat: Heat = Heat()
    origin: Origin | None = Field(None, description="How the server was told its models.")
    reload_error: str | None = Field(None, description="Why the last reload failed, if it did.")


def lane_views(runtime: Runtime, snapshot: Snapshot) -> list[LaneView]:
    return [_lane_view(runtime, state) for state in snapshot.lanes]


def contention_view(runtime: Runtime) -> Contention:
    runtime.ledger.flush()
    snapshot, found = runtime.snapshot(), runtime.costs.found
    replicas = {(each.name, str(each.device)): each for model in runtime.models.values() for each in model.replicas}
    return Contention(
        policy=snapshot.policy,
        uptime_s=time.monotonic() - runtime.started_at,
        board=runtime.board,
        heat=runtime.heat,
        origin=runtime.origin,
        reload_error=runtime.reload_error,
        profile=ProfileView(state=found.state, reason=found.stale_reason),
        bandwidth=Bandwidth(
            measured_gbps=runtime.bandwidth.gbps,
            source=runtime.bandwidth.source,
            reason=runtime.bandwidth.reason,
            own_gbps=round(snapshot.own_gbps, 6),
            outside_gbps=snapshot.outside_gbps,
            peak_gbps=snapshot.peak_gbps,
            peak_source=runtime.costs.peak_source,
            budget_gbps=snapshot.budget_gbps,
        ),
        lanes=lane_views(runtime, snapshot),
        replicas=[_replica_view(replicas[each.model, each.device], each) for each in snapshot.replicas],
        models=[_counts(model, runtime.request_counts) for model in runtime.models.served.values()],
    )


def _lane_view(runtime: Runtime, queue: LaneQueueState) -> LaneView:
    lane = runtime.lanes[queue.device]
    hardware = describe_hardware(lane.spec.device, runtime.board)
    return LaneView(
        device=lane.device,
        hardware=hardware.name,
        stand_in=hardware.stand_in,
        pid=lane.pid,
        state=lane.state,
        models=[name for name, model in runtime.models.items() if lane.device in model.lanes],
        restarts=lane.restarts,
        last_error=lane.last_error,
        last_error_at=lane.last_error_at,
        queue_depth=queue.queue_depth,
        held=queue.held,
        holds=queue.holds,
    )


def _replica_view(placement: Placement, state: ReplicaState) -> ReplicaView:
    return ReplicaView(
        model=state.model,
        device=state.device,
        precision=placement.artifact.plan.precision,
        solo_ms=1000 * state.solo_s,
        correction=state.correction,
        demand_gbps=state.demand_gbps,
        predicted_slowdown=state.predicted_slowdown,
        observed_slowdown=state.observed_slowdown,
        source=state.source,
        mixes=[_mix_view(mix) for mix in state.mixes],
    )


def _mix_view(mix: MixState) -> MixView:
    return MixView(**{**vars(mix), "beside": [f"{replica.model}@{replica.device}" for replica in mix.beside]})


def _counts(model: Served, request_counts: RequestCounts) -> AdmissionCounts:
    outcomes = request_counts.outcomes[model.name]
    return AdmissionCounts(
        name=model.name,
        deadline_ms=1000 * model.deadline_s,
        priority=model.priority,
        offered=outcomes.total(),
        admitted=request_counts.admitted[model.name],
        refusals=dict(request_counts.refusals[model.name]),
        **{outcome: outcomes[outcome] for outcome in get_args(Outcome)},
    )
