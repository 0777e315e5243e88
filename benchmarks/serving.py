"""What the server adds to a request, whether it keeps a DLA core busy, and its memory.

    python -m benchmarks.serving [--data FOLDER]

The CPU lane is real. The DLA is the stand-in, replaying recorded outputs after 3.82 ms.
"""

import json
import re
import socket
import statistics
import sys
import time

from benchmarks import baseline
from benchmarks.clients import answered_per_second, closed_loop
from benchmarks.common import (
    argument_parser,
    coco_images,
    cpu_seconds,
    machine,
    reference_boxes,
    resident_mb,
    verdict,
)
from benchmarks.replaying import CACHE, REPLAY_MS, agreement_of, messages_for, replaying, yolo_table
from engines.images.memory import keep_large_buffers
from tests.boxes import Agreement, match_boxes
from tests.servers import Server, serving

MOST_DECODES, AIMED_DECODES = 2.5, 1.7
LEAST_SHARE_OF_LIMIT = 0.95
MOST_MB = 150
ROUNDS = 5
SECONDS = 4


def exchange(connection: socket.socket, request: bytes) -> bytes:
    """A bare client, so that the time is the server's and the wire's."""
    connection.sendall(request)
    head, _, body = connection.recv(1 << 16).partition(b"\r\n\r\n")
    missing = int(re.search(rb"content-length: (\d+)", head)[1]) - len(body)
    return body + connection.recv(missing, socket.MSG_WAITALL) if missing else body


def overhead(name: str, server: Server, images: list[bytes]) -> list[list]:
    """One request at a time, each after a bare decode of its image. Returns the detections."""
    connection = socket.create_connection(server.address)
    decodes, rests, stages, detections = [], [], [], []
    for head, image in messages_for(images):
        request = b"%b%d\r\n\r\n%b" % (head, len(image), image)
        own_decodes, own_rests = [], []
        for _ in range(ROUNDS):
            began = time.perf_counter()
            baseline.decode(image)
            decoded = time.perf_counter()
            body = exchange(connection, request)
            answered = time.perf_counter()
            answer = json.loads(body)
            own_decodes.append(1000 * (decoded - began))
            own_rests.append(1000 * (answered - decoded) - answer["timing_ms"]["infer"])
            stages.append(answer["timing_ms"])
        decodes.append(statistics.median(own_decodes))
        rests.append(statistics.median(own_rests))
        detections.append(answer["detections"])
    connection.close()
    ratio = sum(rests) / sum(decodes)
    parts = ", ".join(
        f"{stage} {statistics.mean(each[stage] for each in stages):.2f}"
        for stage in ("preprocess", "postprocess", "queue")
    )
    print(
        f"{name}: all but the network {statistics.mean(rests):.2f} ms ({parts}), a bare decode "
        f"{statistics.mean(decodes):.2f} ms: {ratio:.2f}x. Target {MOST_DECODES}x {verdict(ratio <= MOST_DECODES)}, "
        f"aim {AIMED_DECODES}x {verdict(ratio <= AIMED_DECODES)}"
    )
    return detections


def saturate(name: str, server: Server, images: list[bytes], alone: list[list]) -> bool:
    pids = {"front": server.process.pid, "lane": server.lanes()["dla:0"]["pid"]}
    rates, cpu_ms, memory, agreement = [], [], [], Agreement()
    for _ in range(ROUNDS):
        cpu_before = cpu_seconds(server.process.pid)
        replies = closed_loop(server.url, messages_for(images), 12, SECONDS)
        cpu_ms.append(1000 * (cpu_seconds(server.process.pid) - cpu_before) / len(replies))
        rates.append(answered_per_second(replies, SECONDS))
        memory.append({role: resident_mb(pid) for role, pid in pids.items()})
        agreement += agreement_of(replies, alone, pixels=0, score=0)
    share = statistics.median(rates) * REPLAY_MS / 1000
    print(
        f"{name}, one core, 12 clients: {statistics.median(rates):.0f} requests a second ({min(rates):.0f} to "
        f"{max(rates):.0f}), {share:.1%} of the limit, at {statistics.median(cpu_ms):.2f} ms of CPU each. "
        f"Target {LEAST_SHARE_OF_LIMIT:.0%} {verdict(share >= LEAST_SHARE_OF_LIMIT)}"
    )
    for role in pids:
        sizes = [each[role] for each in memory]
        print(
            f"  {role}: {sizes[0]:.0f} MB after the first round, {sizes[-1]:.0f} after the last. "
            f"Target {MOST_MB} MB {verdict(max(sizes) < MOST_MB)}"
        )
    print(f"  against the answers to lone requests: {agreement}")
    return agreement.found == 1 and agreement.extra == 0


def main() -> int:
    data = argument_parser(__doc__).parse_args().data
    files, golden = coco_images(data), reference_boxes(data)
    images, right = list(files.values()), True
    keep_large_buffers()  # as the lanes do, so that the bare decode takes no page faults that they are spared
    print(f"{machine()}; {len(images)} COCO images; YOLOv5n. The DLA is a stand-in that replays after {REPLAY_MS} ms.")

    def check(detections: list[list], share: float, pixels: float, score: float, least_score: float = 0) -> bool:
        references = [[box for box in golden[name] if box[4] >= least_score] for name in files]
        pairs = zip(references, detections, strict=True)
        agreement = sum((match_boxes(*pair, pixels=pixels, score=score) for pair in pairs), Agreement())
        print(f"  {agreement.found:.1%} of {agreement.expected} FP32 reference boxes within {pixels} px and {score}")
        return agreement.found >= share

    with serving(config=yolo_table(data, "yolo", "cpu"), env={"ABREAST_HOME": CACHE}) as server:
        right &= check(overhead("CPU lane", server, images), 0.99, 1, 0.01)
    # INT8 moves boxes and scores, and benchmarks.accuracy judges it. Here it must only find the confident objects.
    for precision, demands in (("int8", (0.9, 32, 0.25, 0.5)), ("fp16", (0.97, 2, 0.03))):
        with replaying(yolo_table(data, "yolo", "dla:0", precision=precision), images) as server:
            name = f"DLA lane, {precision.upper()}"
            alone = overhead(name, server, images)
            right &= check(alone, *demands)
            right &= saturate(name, server, images, alone)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
