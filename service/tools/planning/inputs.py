"""A configuration and the profile that goes with it, on any machine and with no build."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, field_validator, model_validator

from engines.builds.store import file_digest
from engines.core.errors import AbreastError
from service.config.cameras import CameraConfig
from service.config.schema import Config, ModelConfig
from service.config.toml_files import read_toml
from service.models.profiles import Profile, load_profile, timed_settings
from service.telemetry.board import Board


class _PortableModel(ModelConfig):
    @field_validator("path", "labels", "calibration")
    @classmethod
    def _exists(cls, path: Path | None) -> Path | None:
        return path


class _PortableCamera(CameraConfig):
    @model_validator(mode="before")
    @classmethod
    def _without_password_file(cls, table: Any) -> Any:
        return {**table, "password_file": None} if isinstance(table, dict) else table


class _PortableConfig(Config):
    """Its files may be on the board alone, and no password is read."""

    models: dict[str, _PortableModel] = Field(default_factory=dict)  # type: ignore[assignment]
    cameras: dict[str, _PortableCamera] = Field(default_factory=dict)  # type: ignore[assignment]
    mqtt: dict[str, Any] | None = None  # type: ignore[assignment]


class Mismatch(NamedTuple):
    changes: list[str]
    unchecked: list[str]  # sentences


def read_portable(path: Path) -> Config:
    if path.suffix.lower() == ".onnx":
        raise AbreastError(f"{path} is a model. Give the server's configuration, a TOML file.")
    config = read_toml(path, _PortableConfig)
    if not config.models:
        raise AbreastError(f"{path} names no model. Add a [models.NAME] table for each, and run `abreast profile`.")
    return config


def mismatch(config: Config, profile: Profile) -> Mismatch:
    """The profile may have further models."""
    changes, absent, old = [], [], []
    for name, model in config.models.items():
        devices = [entry.device for entry in profile.replicas if entry.model == name]
        if not devices:
            changes.append(f"{name} is not in it")
        elif (then := profile.models.get(name)) is None:
            old.append(name)
            changes += _device_changes(name, model, devices)
        else:
            now = timed_settings(model)
            keys = [key for key in {**now, **then.settings} if now.get(key) != then.settings.get(key)]
            changes += [f"models.{name}.{key} has changed" for key in keys]
            if not model.path.is_file():
                absent.append(name)
            elif file_digest(model.path) != then.sha256:
                changes.append(f"the file of {name} has changed")
    unchecked = {
        "The file of {} is not here, so it is taken to be the one that was profiled.": absent,
        "The profile is of an older release, so the file and settings of {} are taken to be the same.": old,
    }
    return Mismatch(changes, [text.format(", ".join(names)) for text, names in unchecked.items() if names])


def _device_changes(name: str, model: ModelConfig, profiled: list[str]) -> list[str]:
    if not model.devices:
        return []
    allowed = {str(device) for device in (*model.devices, model.fallback)}
    return [f"{name} is no longer on {each}" for each in profiled if not allowed & {each, each.partition(":")[0]}]


def check_profile(config: Config, profile: Profile, path: Path) -> None:
    """`path` is the configuration's."""
    if changes := mismatch(config, profile).changes:
        raise _stale(profile, changes, path)


def stored_profile(config: Config, path: Path, folder: Path, board: Board) -> tuple[Path, Profile]:
    """The newest of these models on this board as it is set now."""
    ranked, unreadable = [], ""
    for file in sorted(folder.glob("*.json")):
        try:
            profile = load_profile(file)
        except (AbreastError, OSError) as error:
            unreadable = f" Passed over: {error}"
            continue
        if any(entry.model in config.models for entry in profile.replicas):
            ranked.append((mismatch(config, profile).changes + board.changes_since(profile.board), file, profile))
    if not ranked:
        raise AbreastError(
            f"There is no profile of these models in {folder}. Run `abreast profile {path}` on the board. "
            f"On another machine, give the file that its -o writes as --profile.{unreadable}"
        )
    changes, file, profile = min(ranked, key=lambda each: (len(each[0]), -each[2].created.timestamp()))
    if changes:
        raise _stale(profile, changes, path)
    return file, profile


def _stale(profile: Profile, changes: list[str], path: Path) -> AbreastError:
    return AbreastError(
        f"The profile of {profile.created:%Y-%m-%d} is stale: {'; '.join(changes)}. "
        f"Run `abreast profile {path}` on the board again."
    )
