"""The main function of a lane's process."""

import faulthandler
import gc
import logging
import sys
import threading
from typing import NoReturn

from engines.core.errors import AbreastError, DeviceFault
from engines.images.memory import keep_large_buffers
from service.common.logs import configure_logging
from service.lanes.handles import SharedPayloads
from service.lanes.loader import Loader
from service.lanes.messages import LaneReady, LaneSpec
from service.lanes.models import LoadedModels
from service.lanes.progress import ProgressWriter
from service.lanes.watchdog import Watchdog, fail
from service.lanes.worker import Worker
from service.processes.channel import Channel

log = logging.getLogger("abreast")

_SWITCH_INTERVAL_S = 0.0005  # the default, 5 ms, could keep the device's thread from the GIL for longer than a job


def main(channel: Channel) -> None:
    spec: LaneSpec = channel.receive()
    configure_logging(spec.log_format)
    if spec.log_format == "text":  # it cannot write JSON
        faulthandler.enable()  # after a crash in a driver or a decoder, the log says where each thread was
    keep_large_buffers()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    threading.excepthook = lambda crash: _die(channel, crash.exc_value)
    try:
        memory, progress = SharedPayloads(spec.shared_memory_fd), ProgressWriter(spec.progress_fd)
        models = LoadedModels(spec)
        models.load_and_warm()
        gc.freeze()
        channel.send(LaneReady())
        worker = Worker(models.by_key, channel, progress, memory, Watchdog(spec, channel), spec.prepare_workers)
        worker.run(Loader(models, worker, channel).orders.put)
        models.close()
    except Exception as error:
        _die(channel, error)


def _die(channel: Channel, error: BaseException | None) -> NoReturn:
    if not isinstance(error, AbreastError | EOFError | ConnectionError):
        log.error("a lane failed", exc_info=error)
    reason = str(error) if isinstance(error, AbreastError) else repr(error)
    fail(channel, reason, device_at_fault=isinstance(error, DeviceFault))
