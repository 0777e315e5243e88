import math
import socket
import threading
from contextlib import nullcontext
from types import SimpleNamespace

from engines.core.payloads import EncodedImage, Options
from service.lanes.messages import Drop, Grant, Prepared, Skipped, Stop, SubmitJob
from service.lanes.worker import Worker
from service.processes.channel import Channel


def test_a_job_dropped_in_the_decoder_still_tells_how_long_that_took():
    decoding, may_end = threading.Event(), threading.Event()

    def prepare(payload):
        decoding.set()
        return may_end.wait(60)

    model = SimpleNamespace(processor=SimpleNamespace(prepare=prepare), free_slots=[])
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(60)
        front = Channel(ours)
        worker = Worker({"a": model}, Channel(theirs), SimpleNamespace(host_step=nullcontext), decoders=1)
        thread = threading.Thread(target=worker.run, daemon=True)
        thread.start()
        front.send(SubmitJob(7, "a", EncodedImage(b""), Options(), 1, math.inf), Grant(7))
        assert decoding.wait(60)
        front.send(Drop(7))
        assert isinstance(front.receive(), Skipped)
        may_end.set()
        report = front.receive()
        front.send(Stop())
        thread.join(60)
    assert isinstance(report, Prepared) and report.id == 7 and report.prepare_s > 0
