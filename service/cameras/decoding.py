"""In a camera's process: the choice of a decoder, and which packets are worth decoding."""

import time
from collections.abc import Iterable
from typing import Protocol

from service.cameras.frame_writer import FrameSink
from service.cameras.messages import SkipReason, SourceSpec
from service.cameras.packets import Arrival, PacketSource
from service.cameras.software_decoder import SoftwareDecoder

_MOST_LAG_S = 1.0


class FrameDecoder(Protocol):
    name: str

    @property
    def is_behind(self) -> bool: ...
    def decode(self, arrival: Arrival | None) -> bool: ...
    def forget(self) -> None: ...


def open_decoder(source: PacketSource, spec: SourceSpec, sink: FrameSink) -> FrameDecoder:
    if not spec.hardware or source.stream.codec_context.name == "rawvideo":  # which needs no decoder
        return SoftwareDecoder(source.stream, spec, sink)
    from service.cameras.hardware_decoder import HardwareDecoder

    return HardwareDecoder(source.stream, spec, sink)


def decode_all(arrivals: Iterable[Arrival], decoder: FrameDecoder, sink: FrameSink) -> None:
    """A frame builds on those before it, so after any that is lost or damaged all are skipped up to a key frame."""
    gap: SkipReason | None = "joining"
    for arrival in arrivals:
        if arrival.follows_loss or arrival.packet.is_corrupt:
            gap = "damaged"
        elif decoder.is_behind or time.monotonic() - arrival.at > _MOST_LAG_S:
            gap = "decoder"
        elif gap and arrival.packet.is_keyframe:
            if gap != "joining":
                decoder.forget()
            gap = None
        if gap:
            sink.skip(gap)
        elif not decoder.decode(arrival):
            gap = "damaged"
    if not gap:
        decoder.decode(None)
