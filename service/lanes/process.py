"""The main function of a lane's process."""

import gc
import logging
import sys
import threading
from contextlib import ExitStack
from typing import NoReturn

from engines.core.errors import AbreastError, DeviceFault
from engines.images.memory import keep_large_buffers
from service.common.logs import configure_logging
from service.lanes.messages import LaneReady, LaneSpec
from service.lanes.models import load_models
from service.lanes.progress import ProgressWriter
from service.lanes.watchdog import Watchdog, fail
from service.lanes.worker import Worker
from service.processes.channel import Channel
from service.processes.shared_memory import SharedReader

log = logging.getLogger("abreast")

_SWITCH_INTERVAL_S = 0.0005  # the default, 5 ms, could keep the device's thread from the GIL for longer than a job


def main(channel: Channel) -> None:
    spec: LaneSpec = channel.receive()
    configure_logging(spec.log_format)
    keep_large_buffers()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    threading.excepthook = lambda crash: _die(channel, crash.exc_value)
    with ExitStack() as closing:
        try:
            memory, progress = SharedReader(spec.shared_memory_fd), ProgressWriter(spec.progress_fd)
            models = load_models(spec, closing)
            gc.freeze()
            channel.send(LaneReady())
            Worker(models, channel, progress, memory, Watchdog(spec, channel), spec.prepare_workers).run()
        except Exception as error:
            _die(channel, error)


def _die(channel: Channel, error: BaseException | None) -> NoReturn:
    if not isinstance(error, AbreastError | EOFError | ConnectionError):
        log.error("a lane failed", exc_info=error)
    reason = str(error) if isinstance(error, AbreastError) else repr(error)
    fail(channel, reason, device_at_fault=isinstance(error, DeviceFault))
