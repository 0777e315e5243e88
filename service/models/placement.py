"""Which lanes each model runs on, and its build for each."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from engines.core.devices import Device, DeviceKind
from engines.core.errors import AbreastError, BuildError, DeviceUnavailable, DoesNotFitDla
from engines.core.plan import Artifact, BuildConfig
from service.config.home import abreast_home
from service.config.labels import read_labels
from service.config.schema import Config, ModelConfig
from service.processes.child import call_in_child
from service.telemetry.board import read_board

log = logging.getLogger("abreast")

Progress = Callable[[str], None]

_BEST_FIRST = (Device("dla"), Device("gpu"), Device("cpu"))


@dataclass(frozen=True)
class Placement:
    name: str
    device: Device
    artifact: Artifact
    config: ModelConfig
    notes: tuple[str, ...] = ()  # why the model is not on a device that it asked for


def place(config: Config) -> list[Placement]:
    """Builds what the store lacks, in a child process, and says where a model left the device it asked for."""
    for model in config.models.values():
        if model.labels is not None:
            read_labels(model.labels)  # a faulty file shows before the minutes of building
    placements = call_in_child(_place_all, config.models, _Workshop(), progress=log.info, doing="building the models")
    for name, model_placements in itertools.groupby(placements, lambda placement: placement.name):
        replicas = list(model_placements)
        if replicas[0].notes:
            devices = ", ".join(str(replica.device) for replica in replicas)
            log.warning("%s runs on %s. %s", name, devices, " ".join(replicas[0].notes))
        for warning in dict.fromkeys(warning for replica in replicas for warning in replica.artifact.plan.warnings):
            log.warning("%s: %s", name, warning)
    return placements


def build(build_config: BuildConfig, kind: DeviceKind) -> Artifact:
    return call_in_child(
        _Workshop().build, build_config, kind, progress=log.info, doing=f"building {build_config.path.name}"
    )


class _Workshop:
    """Made in the parent and used in the child, where the device libraries may be imported."""

    def __init__(self) -> None:
        self._home: Path = abreast_home()
        self._board = read_board().build_identity()

    def build(self, build_config: BuildConfig, kind: DeviceKind, progress: Progress) -> Artifact:
        from engines.builds.building import build_artifact
        from engines.builds.store import Store

        try:
            return build_artifact(build_config, kind, Store(self._home / "store"), progress, self._board)
        except OSError as error:
            where = Path(error.filename or self._home)
            if not (where.is_relative_to(self._home) or self._home.is_relative_to(where)):
                raise
            raise AbreastError(
                f"Cannot write to {self._home}: {error.strerror}. "
                "Make room or grant access there, or set ABREAST_HOME to a writable folder."
            ) from error

    def lanes_of(self, device: Device) -> list[Device]:
        if device.kind != "dla":
            return [device]
        from engines.dla.probe import core_count

        cores = [Device("dla", index) for index in range(core_count())]
        if device.index is None and cores:
            return cores
        if device not in cores:
            raise DeviceUnavailable(f"This board has {len(cores)} DLA core(s), counted from 0.")
        return [device]


def _place_all(models: Mapping[str, ModelConfig], workshop: _Workshop, progress: Progress) -> list[Placement]:
    named = {device for model in models.values() for device in (*(model.devices or ()), model.fallback)}
    spare_cpu_lanes = (lane for index in itertools.count() if (lane := Device("cpu", index)) not in named)
    placements = []
    for name, model in models.items():
        try:
            placements += _place_one(name, model, workshop, spare_cpu_lanes, progress)
        except AbreastError as error:
            raise AbreastError(f"models.{name}: {error}") from None
    return placements


def _place_one(
    name: str, model: ModelConfig, workshop: _Workshop, spare_cpu_lanes: Iterator[Device], progress: Progress
) -> list[Placement]:
    artifacts: dict[Device, Artifact] = {}
    obstacles: dict[Device, AbreastError] = {}

    def try_device(device: Device) -> None:
        try:
            lanes = workshop.lanes_of(device)
            artifact = workshop.build(model.build_config(), device.kind, lambda text: progress(f"{name}: {text}"))
        except (DeviceUnavailable, DoesNotFitDla, BuildError) as error:
            obstacles[device] = error
            return
        for lane in lanes:
            artifacts[next(spare_cpu_lanes) if lane == Device("cpu") else lane] = artifact

    for device in dict.fromkeys(model.devices or _BEST_FIRST):
        if model.devices or not artifacts:
            try_device(device)
    if not artifacts and model.fallback and model.fallback not in obstacles:
        try_device(model.fallback)
    notes = tuple(f"Not on {device}: {obstacle}" for device, obstacle in obstacles.items())
    if not artifacts:
        raise AbreastError(" ".join([*notes, 'Name another device, or set fallback = "cpu".']))
    return [Placement(name, device, artifact, model, notes) for device, artifact in artifacts.items()]
