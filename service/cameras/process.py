"""The main function of a camera's process."""

import os
import queue
import threading
import time
import traceback
from collections.abc import Iterable, Iterator

from service.cameras.decoding import decode_all, open_decoder
from service.cameras.frame_writer import FrameWriter
from service.cameras.messages import Connected, FileEnded, FramePace, FreeBuffer, Printed, SourceFault, SourceSpec
from service.cameras.packets import Arrival, PacketSource
from service.processes.channel import Channel

_LONGEST_WAIT_S = 30.0  # for a whole frame, while packets come. Some cameras send a key frame every 12 s


def main(channel: Channel) -> None:
    _send_output_to(channel)
    spec: SourceSpec = channel.receive()
    writer = FrameWriter(channel, spec.shared_memory_fd)
    attempts: queue.SimpleQueue[object] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, writer, attempts), daemon=True).start()
    while True:  # the front ends the process once it has been connected, so that nothing need be closed
        attempts.get()
        try:
            _stream(spec, writer, channel)
            ending: FileEnded | SourceFault = FileEnded()
        except SourceFault as fault:
            ending = fault
        except Exception:
            ending = SourceFault("crashed", "Its process failed.", traceback.format_exc())
        writer.report_skips()
        channel.send(ending)


def _stream(spec: SourceSpec, writer: FrameWriter, channel: Channel) -> None:
    if spec.kind == "csi":
        from service.cameras.hardware_decoder import CsiCapture

        capture = CsiCapture(spec, writer)
        channel.send(Connected(capture.name))
        capture.run()
    source = PacketSource(spec)
    channel.send(Connected(None))
    decoder = open_decoder(source, spec, writer)
    channel.send(Connected(decoder.name))
    decode_all(_while_decodable(source, writer), decoder, writer)


def _while_decodable(arrivals: Iterable[Arrival], writer: FrameWriter) -> Iterator[Arrival]:
    writer.whole_frame_at = time.monotonic()
    for arrival in arrivals:
        if arrival.at - writer.whole_frame_at > _LONGEST_WAIT_S:
            remedy = 'Check the network, use transport = "tcp", or have the camera send key frames more often.'
            raise SourceFault("damaged", f"No whole frame has come for {_LONGEST_WAIT_S:g} s. {remedy}")
        yield arrival


def _listen(channel: Channel, writer: FrameWriter, attempts: "queue.SimpleQueue[object]") -> None:
    try:
        while True:
            for message in channel.receive_batch():
                if isinstance(message, FreeBuffer):
                    writer.add_buffer(message)
                elif isinstance(message, FramePace):
                    writer.set_pace(message)
                else:
                    attempts.put(message)
    except EOFError:
        return


def _send_output_to(channel: Channel) -> None:
    """Whatever a library prints goes to the front, which strikes the password from it."""
    reading, writing = os.pipe()
    for stream in (1, 2):
        os.dup2(writing, stream)
    os.close(writing)

    def forward() -> None:
        with os.fdopen(reading, errors="replace") as lines:
            for line in filter(None, map(str.strip, lines)):
                channel.send(Printed(line))

    threading.Thread(target=forward, daemon=True).start()
