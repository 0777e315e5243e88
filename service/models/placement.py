"""Which lanes each model runs on, and its build for each."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from engines.builds.store import is_whole
from engines.core.devices import Device, DeviceKind
from engines.core.errors import AbreastError, BuildError, DeviceUnavailable, DoesNotFitDla
from engines.core.plan import Artifact, BuildConfig, Plan
from engines.tasks.registry import TASKS
from service.admission.interface import Replica
from service.config.labels import read_labels
from service.config.schema import Config, ModelConfig
from service.models.builder import Builder

log = logging.getLogger("abreast")


_BEST_FIRST = (Device("dla"), Device("gpu"), Device("cpu"))


@dataclass(frozen=True)
class Placement:
    name: str
    device: Device
    artifact: Artifact
    config: ModelConfig
    notes: tuple[str, ...] = ()  # why the model is not on a device that it asked for
    reload: int = 0  # the number of the reload at which it took another's place
    segment: int = 0  # a later one is a replica of its own: see stages.py
    whole: "Placement | None" = None  # that such a segment is of

    @property
    def key(self) -> str:
        """Its name to the scheduler and the lanes, which also serve the model that it replaces until that is idle."""
        return f"{self.name} (reload {self.reload})" if self.reload else self.name

    @property
    def replica(self) -> Replica:
        return Replica(self.key, str(self.device))

    @property
    def traffic_bytes(self) -> int:
        plan = self.artifact.plan
        return plan.segments[self.segment].traffic_bytes if plan.segments else plan.traffic_bytes


def place(config: Config, current: Sequence[Placement] = ()) -> list[Placement]:
    """Builds what the store lacks, in a child process, and says where a model left the device it asked for.

    A model keeps the CPU lane that it has among the `current` ones.
    """
    for model in config.models.values():
        if model.labels is not None:
            read_labels(model.labels)  # a faulty file shows before the minutes of building
    named = {device for model in config.models.values() for device in (*(model.devices or ()), model.fallback)}
    kept = [each for each in current if each.device.kind == "cpu" and each.device not in named]
    own_lanes = {each.device: each.name for each in kept if each.name in config.models}
    taken = named | own_lanes.keys()
    spare_cpu_lanes = (lane for index in itertools.count() if (lane := Device("cpu", index)) not in taken)
    placements = []
    with Builder() as builder:
        for name, model in config.models.items():
            cpu_lanes = itertools.chain((lane for lane, owner in own_lanes.items() if owner == name), spare_cpu_lanes)
            try:
                replicas = _place_model(name, model, builder, cpu_lanes)
            except AbreastError as error:
                raise AbreastError(f"models.{name}: {error}") from None
            if not are_alike(replicas, [each for each in current if each.name == name]):
                _log_placement(name, replicas)
            placements += replicas
    return placements


def are_alike(some: Sequence[Placement], others: Sequence[Placement]) -> bool:
    """Whether they are the same builds on the same devices, with the same settings."""
    one, other = ([(each.device, each.artifact, dict(each.config)) for each in side] for side in (some, others))
    return one == other


def _log_placement(name: str, replicas: Sequence[Placement]) -> None:
    if notes := replicas[0].notes:
        devices = ", ".join(str(replica.device) for replica in replicas)
        log.warning("%s runs on %s. %s", name, devices, " ".join(notes))
    _log_reading(name, replicas[0].artifact.plan)
    for warning in dict.fromkeys(text for replica in replicas for text in replica.artifact.plan.warnings):
        log.warning("%s: %s", name, warning)


def _log_reading(name: str, plan: Plan) -> None:
    if plan.question:
        log.warning("%s takes only tensors for now. %s", name, plan.question)
    if plan.reading:
        log.info("%s is read as %s. %s", name, TASKS[plan.task].noun, " ".join(plan.reading))
    if assumed := [sentence for sentence in plan.assumed if sentence not in plan.warnings]:
        log.info("%s, assumed: %s", name, " ".join(assumed))


def build(build_config: BuildConfig, kind: DeviceKind) -> Artifact:
    with Builder() as builder:
        return builder.build(build_config, kind, log.info)


def repair(placements: Iterable[Placement]) -> None:
    """Builds again what was damaged or removed in the store while it was being served."""
    for each in placements:
        folder, kind = each.artifact.folder, each.device.kind
        if not is_whole(folder, kind):
            log.warning("%s: its build in %s is damaged or gone, so it is built again.", each.name, folder)
            whole = each.whole or each
            if build(whole.config.build_config(), whole.device.kind).folder != whole.artifact.folder:
                raise AbreastError(f"The files of {whole.name} have changed since it was loaded. Restart the server.")


def _lanes_of(device: Device, builder: Builder) -> list[Device]:
    if device.kind != "dla":
        return [device]
    cores = [Device("dla", index) for index in range(builder.dla_cores())]
    if device.index is None:
        return cores
    if device not in cores:
        raise DeviceUnavailable(f"This board has {len(cores)} DLA core(s), counted from 0.")
    return [device]


def _place_model(name: str, model: ModelConfig, builder: Builder, spare_cpu_lanes: Iterator[Device]) -> list[Placement]:
    artifacts: dict[Device, Artifact] = {}
    obstacles: dict[Device, AbreastError] = {}

    def try_device(device: Device) -> None:
        try:
            lanes = _lanes_of(device, builder)
            artifact = builder.build(model.build_config(), device.kind, lambda text: log.info("%s: %s", name, text))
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
