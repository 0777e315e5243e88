"""The profile: what `abreast profile` measured, as a file, and the search for the one that fits a server."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Protocol

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, FiniteFloat, ValidationError, model_validator

from engines.core.batch_figures import by_count, times_by_count
from engines.core.devices import Device
from engines.core.errors import AbreastError
from engines.core.plan import Artifact, BuildConfig, Positive, Precision, TaskName
from engines.core.textfiles import read_text
from service.admission.interface import CostEstimates, LoadPoint, Replica, SoloCost
from service.common.writing import write_whole
from service.config.pipelines import MOST_CROPS
from service.config.schema import MOST_BATCH, ModelConfig
from service.models.origin import Origin
from service.telemetry.board import Board

VERSION = 1
WIDE_INTERVAL = 1.2
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PeakSource = Literal["counter", "generator", "assumed"]
ProfileState = Literal["current", "stale", "none"]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True)


class Interval(Part):
    """A figure with its 95% confidence interval over the repeats."""

    value: Positive
    low: NonNegative
    high: Positive

    @property
    def is_wide(self) -> bool:
        return self.high > WIDE_INTERVAL * self.low


class RunTimes(Part):
    """Of the engine call alone."""

    mean_ms: Interval
    p50_ms: Interval
    p99_ms: Interval
    runs: int
    throttled_repeats: int | None = None  # in which heat or current lowered a clock; None where that cannot be read


class Batch(Part):
    """Runs of several inputs, back to back. A smaller batch is padded to the next size that is listed."""

    inputs: Annotated[int, Field(ge=2, le=MOST_BATCH)]
    timing: RunTimes
    demand_gbps: NonNegative
    demand_source: Literal["counter", "interpolated", "estimate"]  # the second between two readings of the first

    @property
    def inputs_per_s(self) -> float:
        return 1000 * self.inputs / self.timing.mean_ms.value


class ReplicaProfile(Part):
    """A model, or one of its segments, on one device, with nothing else running."""

    model: str
    device: str
    hardware: str  # what really ran it
    stand_in: bool = False  # the timings are not those of the device that `device` names
    engine_key: str  # changes with the model's content, its settings and the libraries
    precision: Precision
    deadline_ms: Positive
    priority: int
    alone: RunTimes  # back to back: the base of every slowdown
    paced: RunTimes  # at `rate_per_s`, where clocks can fall and caches cool between runs
    rate_per_s: Positive
    prepare_ms: NonNegative
    finish_ms: NonNegative
    megapixels: NonNegative  # of the image that `prepare_ms` was timed on
    host_bytes: NonNegative  # estimated DRAM traffic of preparing and finishing one request
    demand_gbps: NonNegative  # while on the device
    demand_source: Literal["counter", "estimate"]
    power_w: Positive | None = None  # of the whole module, while it runs back to back
    energy_mj: Positive | None = None  # of one run, above the idle module's
    crop_ms: NonNegative | None = None  # preparing one crop, for a model that takes images
    frame_ms: tuple[tuple[Positive, NonNegative], ...] = ()  # preparing a camera's NV12 frame, by rising megapixels
    batches: tuple[Batch, ...] = ()  # by rising size
    # For a later segment: its model, whose deadline it has. `prepare_ms` is then the CPU's work before it.
    segment_of: str | None = None

    @property
    def whole_model(self) -> str:
        """As the configuration names it."""
        return self.segment_of or self.model

    @property
    def alone_p99_ms(self) -> float:
        return max(self.alone.p99_ms.value, self.paced.p99_ms.value)

    @property
    def label(self) -> str:
        """The replica's name in the rest of the file."""
        return f"{self.model}@{self.device}"

    @property
    def replica(self) -> Replica:
        return Replica(self.model, self.device)


class Slowed(Part):
    victim: str  # a label
    timing: RunTimes
    slowdown: Interval  # mean run time over that alone, repeat by repeat
    unthrottled: Interval | None = None  # the same without the throttled repeats, if there were any and two are left


class Together(Slowed):
    beside: tuple[str, ...]  # labels, all running back to back: one is a pair, more are all devices at once


class UnderLoad(Slowed):
    outside_gbps: NonNegative  # what the generator moves at this level when it runs alone


class Peak(Part):
    gbps: Positive  # sustainable
    source: PeakSource


class PipelineProfile(Part):
    """As it was configured. Its times follow from its models'."""

    name: str
    detector: str
    crops: dict[str, Annotated[int, Field(ge=1, le=MOST_CROPS)]]  # by model, the number that is taken as typical
    deadline_ms: Positive | None = None  # where one was set


class ModelProfile(Part):
    """What tells, on any machine and with no build, whether a configuration's model is the one that was measured."""

    task: TaskName
    takes_images: bool
    sha256: str | None  # of its file
    settings: dict[str, Any]  # as `timed_settings` gives them


def timed_settings(model: ModelConfig) -> dict[str, Any]:
    """Those that its times depend on, where they are not the defaults."""
    keys = BuildConfig.model_fields.keys() - {"path", "calibration"}
    settings = model.model_dump(mode="json", include=keys, exclude_defaults=True)
    settings |= {"devices": [str(device) for device in model.devices]} if model.devices else {}
    return settings | ({"fallback": str(model.fallback)} if model.fallback else {})


class Profile(Part):
    version: Literal[1] = 1
    created: AwareDatetime
    seconds: NonNegative
    repeats: int
    board: Board
    generator: str  # what made the outside load
    peak: Peak
    replicas: Annotated[tuple[ReplicaProfile, ...], Field(min_length=1)]
    together: tuple[Together, ...] = ()
    loads: tuple[UnderLoad, ...] = ()
    controls: tuple[Slowed, ...] = ()  # beside the generator's cores, as busy as in `loads` but with no DRAM traffic
    notes: tuple[str, ...] = ()  # what limits these figures, a sentence each
    cpu_cores: Annotated[int, Field(ge=1)] | None = None
    idle_w: Positive | None = None  # of the whole module
    hottest_c: FiniteFloat | None = None
    origin: Origin | None = None
    pipelines: tuple[PipelineProfile, ...] = ()
    models: dict[str, ModelProfile] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _labels_are_known(self) -> "Profile":
        used = {entry.victim for entry in (*self.together, *self.loads, *self.controls)}
        used.update(label for entry in self.together for label in entry.beside)
        if unknown := used - {entry.label for entry in self.replicas}:
            raise ValueError(f"{min(unknown)} is not among the replicas")
        models = {entry.model for entry in self.replicas if not entry.segment_of}
        named = {entry.whole_model for entry in self.replicas}
        named.update(model for each in self.pipelines for model in (each.detector, *each.crops))
        if unknown := named - models:
            raise ValueError(f"the model {min(unknown)} has no replica")
        return self

    def later_segments(self, first: ReplicaProfile) -> list[ReplicaProfile]:
        """That a request goes on to from this replica: on its own DLA core, or on the GPU."""
        devices = (first.device, "gpu") if first.device.startswith("dla") else ()
        return [entry for entry in self.replicas if entry.segment_of == first.model and entry.device in devices]

    @property
    def was_throttled(self) -> bool | None:
        timings = [each.timing for each in (*self.together, *self.loads, *self.controls)]
        counts = {each.throttled_repeats for each in (*timings, *(entry.alone for entry in self.replicas))}
        return any(counts) if counts != {None} else None

    def dram_slowdown(self, point: UnderLoad) -> float:
        """A load point's slowdown without the part that the control has too, which is the sharing of cores."""
        control = next((entry.slowdown.value for entry in self.controls if entry.victim == point.victim), 1.0)
        return max(1.0, point.slowdown.value / max(1.0, control))

    def estimates(self) -> CostEstimates:
        replicas = {entry.label: entry.replica for entry in self.replicas}
        return CostEstimates(
            solo={entry.replica: _solo_cost(entry) for entry in self.replicas},
            peak_gbps=self.peak.gbps,
            slowdowns={
                (replicas[entry.victim], frozenset(replicas[label] for label in entry.beside)): max(
                    1.0, entry.slowdown.value
                )
                for entry in self.together
            },
            points=tuple(
                LoadPoint(replicas[point.victim], point.outside_gbps, self.dram_slowdown(point)) for point in self.loads
            ),
        )

    def has_measured(self, placed: "Placed") -> bool:
        """Whether it holds this very build on this device, or the same without batches."""
        key, artifact = self.engine_keys().get(_label(placed)), placed.artifact
        return key is not None and key in (artifact.key, artifact.first_release_key, artifact.unbatched_key)

    def engine_keys(self) -> dict[str, str]:
        return {entry.label: entry.engine_key for entry in self.replicas}

    def save(self, path: Path) -> None:
        write_whole(path, f"{self.model_dump_json(indent=1)}\n".encode())


def _solo_cost(entry: ReplicaProfile) -> SoloCost:
    run_s = {1: entry.alone.mean_ms.value / 1000} | {b.inputs: b.timing.mean_ms.value / 1000 for b in entry.batches}
    gbps = {1: entry.demand_gbps} | {batch.inputs: batch.demand_gbps for batch in entry.batches}
    return SoloCost(
        run_s=run_s[1],
        demand_gbps=entry.demand_gbps,
        prepare_s=entry.prepare_ms / 1000,
        megapixels=entry.megapixels or SoloCost.megapixels,
        finish_s=entry.finish_ms / 1000,
        host_bytes=entry.host_bytes,
        batch_s=times_by_count(run_s) if entry.batches else (),
        batch_gbps=by_count(gbps) if entry.batches else (),
        crop_s=None if entry.crop_ms is None else entry.crop_ms / 1000,
    )


def load_profile(path: Path) -> Profile:
    remedy = "Make one with `abreast profile -o FILE`."
    try:
        fields = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise AbreastError(f"{path} is no profile: it is not JSON ({error}). {remedy}") from error
    version = fields.get("version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise AbreastError(
            f"{path} is a profile of version {version}, and this Abreast reads version {VERSION}. "
            "Upgrade Abreast, or run `abreast profile` again."
        )
    try:
        return Profile.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the file"
        raise AbreastError(f"{path} is no profile ({where}: {fault['msg']}). {remedy}") from error


class Placed(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def device(self) -> Device: ...
    @property
    def artifact(self) -> Artifact: ...


class FoundProfile(NamedTuple):
    """Both are None where these models were never profiled."""

    profile: Profile | None
    stale_reason: str | None  # why the nearest profile is not used, with the remedy

    @property
    def state(self) -> ProfileState:
        return "current" if self.profile else "stale" if self.stale_reason else "none"


def profile_path(home: Path, profile: Profile) -> Path:
    """A file for each set of models and settings, so that going back to a power mode finds its profile again."""
    key = json.dumps([profile.engine_keys(), profile.board.settings()], sort_keys=True)
    return home / "profiles" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def find_profile(home: Path, placements: Iterable[Placed], board: Board) -> FoundProfile:
    """The newest profile of exactly these models on this board with these settings."""
    served = {_label(placed): placed for placed in placements}
    related, unreadable = _related_profiles(home, served.values())
    if not related:
        return FoundProfile(None, unreadable)
    ranked = [(_model_changes(each, served) + board.changes_since(each.board), each) for each in related]
    changes, nearest = min(ranked, key=lambda pair: (len(pair[0]), -pair[1].created.timestamp()))
    return FoundProfile(None, _stale_reason(nearest.created, changes)) if changes else FoundProfile(nearest, None)


def find_partial_profile(home: Path, placements: Sequence[Placed], board: Board) -> Profile | None:
    """Of this board with these settings, the profile that has measured the most of these replicas, if any has."""
    fitting = [each for each in _related_profiles(home, placements)[0] if not board.changes_since(each.board)]
    useful = [each for each in fitting if any(map(each.has_measured, placements))]
    return max(useful, key=lambda each: (sum(map(each.has_measured, placements)), each.created), default=None)


def _related_profiles(home: Path, placements: Iterable[Placed]) -> tuple[list[Profile], str | None]:
    """Those that name one of the models, and why a file could not be read."""
    names = {placed.name for placed in placements}
    related, unreadable = [], None
    for path in sorted((home / "profiles").glob("*.json")):
        try:
            profile = load_profile(path)
        except (AbreastError, OSError) as error:
            unreadable = str(error)
            continue
        if names & {entry.model for entry in profile.replicas}:
            related.append(profile)
    return related, unreadable


def _label(placed: Placed) -> str:
    return f"{placed.name}@{placed.device}"


def _model_changes(profile: Profile, now: dict[str, Placed]) -> list[str]:
    then = profile.engine_keys()
    changes = [f"{label} is no longer served" for label in then if label not in now]
    changes += [f"{label} is not in it" for label in now if label not in then]
    return changes + [f"{label} has changed" for label in now if label in then and not profile.has_measured(now[label])]


def _stale_reason(created: datetime, changes: Sequence[str]) -> str:
    return f"The profile of {created:%Y-%m-%d} is stale: {'; '.join(changes)}. Run `abreast profile` again."
