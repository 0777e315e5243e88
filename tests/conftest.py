import os
from pathlib import Path

import pytest

from engines.cpu.offline_cores import guard_onnxruntime

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # as the command does, before any test imports ONNX Runtime
guard_onnxruntime()

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        reason = "needs the reference models and images in ../shared/data"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def _offline_in_a_home_of_its_own(tmp_path_factory):
    """No test downloads a default model, or touches the user's store or key."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ABREAST_OFFLINE", "1")
        patch.setenv("ABREAST_HOME", str(tmp_path_factory.mktemp("home")))
        for name in ("ABREAST_API_KEY", "ABREAST_API_KEY_FILE", "ABREAST_COUNTERS"):
            patch.delenv(name, raising=False)
        yield
