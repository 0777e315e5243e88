"""Ends a lane whose device or decoder hangs, since neither can be cancelled."""

import os
import threading
import time
from contextlib import suppress
from typing import NoReturn

from service.lanes.messages import HEARTBEAT_S, Failed, Heartbeat, LaneSpec
from service.processes.channel import Channel

_HUNG_AFTER_SOLO_RUNS = 20
_LEAST_ACCELERATOR_LIMIT_S = 2.0
_LEAST_CPU_LIMIT_S = 10.0  # a starved CPU is slow, not hung
_HOST_STEP_LIMIT_S = 60.0


def fail(channel: Channel, reason: str, *, device_at_fault: bool) -> NoReturn:
    """Leaves with no clean-up: freeing buffers that a device may still write to can crash the driver."""
    with suppress(OSError):
        channel.send(Failed(reason, device_at_fault))
    os._exit(1)


class Watchdog:
    def __init__(self, spec: LaneSpec, channel: Channel) -> None:
        self._spec = spec
        self._channel = channel
        self._device_job: tuple[float, float] | None = None  # when it started, and how long it may take
        self._host_steps: dict[int, float] = {}
        threading.Thread(target=self._watch, daemon=True).start()

    def device_started(self, solo_s: float) -> None:
        least = _LEAST_CPU_LIMIT_S if self._spec.device.kind == "cpu" else _LEAST_ACCELERATOR_LIMIT_S
        self._device_job = time.monotonic(), self._spec.device_timeout_s or max(least, _HUNG_AFTER_SOLO_RUNS * solo_s)

    def device_finished(self) -> None:
        self._device_job = None

    def host_step_started(self) -> None:
        self._host_steps[threading.get_ident()] = time.monotonic()

    def host_step_finished(self) -> None:
        del self._host_steps[threading.get_ident()]

    def _watch(self) -> None:
        while True:
            time.sleep(HEARTBEAT_S)
            now, job = time.monotonic(), self._device_job
            if job is not None and now - job[0] > job[1]:
                reason = (
                    f"a job did not leave the device within {job[1]:.1f} s; "
                    "raise server.device_timeout_s if the model can really take that long"
                )
                fail(self._channel, reason, device_at_fault=True)
            if any(now - since > _HOST_STEP_LIMIT_S for since in list(self._host_steps.values())):
                reason = f"decoding or post-processing a request took over {_HOST_STEP_LIMIT_S:.0f} s"
                fail(self._channel, reason, device_at_fault=False)
            self._channel.send(Heartbeat())
