"""Which models a command works on: those that the user names, else the default ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from service.config.loading import add_models, read_config
from service.config.schema import Config


def load_config(path: Path | None, model_flags: Sequence[str] | None = None) -> Config:
    return with_models(read_config(path), model_flags)


def with_models(config: Config, model_flags: Sequence[str] | None) -> Config:
    return add_models(config, model_flags, _default_models)


def _default_models(home: Path) -> dict[str, dict[str, Any]]:
    from service.models.defaults.models import default_models  # with its HTTP client, which most starts do not need

    return default_models(home)
