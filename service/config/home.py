"""Where downloads, engines and profiles are kept."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def abreast_home() -> Path:
    chosen = os.environ.get("ABREAST_HOME")
    if not chosen:
        return user_cache_path("abreast")
    return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111 (Path's own raises for an unknown ~user)
