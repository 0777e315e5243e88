"""Other people's programs that tests run. `.ci/run` installs them."""

import os
import shutil

import pytest
from platformdirs import user_cache_path


def find(program):
    folders = [os.environ.get("PATH", ""), "/usr/sbin", str(user_cache_path("abreast-mediamtx") / "bin")]
    return shutil.which(program, path=os.pathsep.join(folders))


def lacking(what):
    """Skips the test, except in CI."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def required(program):
    return find(program) or lacking(program)
