"""Commands and servers on emulated Arm."""

import os
import subprocess

import pytest

from tests.servers import AS_JETSON, serving

AS_ARM = AS_JETSON.with_name("as-arm")
PATIENCE_S = 1500
LONG = bool(os.environ.get("TEST_ARM_LONG"))

patient = pytest.mark.timeout(PATIENCE_S)
long_form = pytest.mark.skipif(not LONG, reason="takes minutes; set TEST_ARM_LONG=1")


def run_on_arm(*command, mode="agx-30w", env=None, **options):
    env = {**os.environ, "STANDIN_POWER_MODE": mode, **(env or {})}
    return subprocess.run([AS_ARM, *command], env=env, capture_output=True, text=True, **options)


def serving_on_arm(config, *, jetson=False, packages=None):
    """`packages` is a folder to import from in place of the checkout."""
    # The prefix drops the start of the usual command, which names this machine's Python.
    prefix = [AS_ARM, *[AS_JETSON] * jetson, "sh", "-c", 'shift 3; exec abreast "$@"', "sh"]
    if packages is not None:
        prefix = ["env", f"PYTHONPATH={packages}", *prefix]
    config = f"[server]\ndevice_timeout_s = 600\n{config}"
    return serving(config=config, prefix=prefix, env={"STANDIN_POWER_MODE": "agx-30w"}, ready_within=PATIENCE_S)


def detections(server, model, image, device):
    reply = server.http.post(f"/v1/models/{model}/infer?deadline_ms=600000", content=image, timeout=PATIENCE_S)
    assert reply.status_code == 200, reply.text
    assert reply.json()["device"] == device
    return reply.json()["detections"]
