"""Which models a command works on: those that the user names, else the default ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engines.core.errors import AbreastError
from service.config.cameras import CameraConfig
from service.config.loading import add_cameras, add_models, read_config
from service.config.schema import Config
from service.models.origin import Origin, origin_of


class ConfigSource:
    """A server's configuration file and flags, which can be read again."""

    def __init__(
        self,
        path: Path | None,
        written: Config,
        model_flags: Sequence[str] | None,
        server_flags: Mapping[str, object],
        flag_cameras: Mapping[str, CameraConfig] | None = None,
    ) -> None:
        """`written` is what the file holds now."""
        self._path = path
        self._model_flags = model_flags
        self._server_flags = server_flags
        self._flag_cameras = flag_cameras or {}
        self._named_models = bool(written.models)
        self.first, self.first_origin = self._completed(written)

    def read_again(self) -> tuple[Config, Origin]:
        written = read_config(self._path)
        # A file that is being written is empty for a moment, and must not bring in the default models.
        if self._named_models and not written.models and not self._model_flags:
            raise AbreastError(f"{self._path} names no model. Add one, or restart the server for the default models.")
        self._named_models |= bool(written.models)
        return self._completed(written)

    def _completed(self, written: Config) -> tuple[Config, Origin]:
        loaded = with_models(add_cameras(written, self._flag_cameras), self._model_flags)
        origin = origin_of(self._path, self._model_flags, written, loaded)
        return loaded.model_copy(update={"server": loaded.server.model_copy(update=self._server_flags)}), origin


def load_config(path: Path | None, model_flags: Sequence[str] | None = None) -> Config:
    return with_models(read_config(path), model_flags)


def with_models(config: Config, model_flags: Sequence[str] | None) -> Config:
    return add_models(config, model_flags, _default_models)


def _default_models(home: Path) -> dict[str, dict[str, Any]]:
    from service.models.defaults.models import default_models  # with its HTTP client, which most starts do not need

    return default_models(home)
