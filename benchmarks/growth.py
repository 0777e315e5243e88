"""How the server's cost grows with the image, the confidence, the clients and the models.

    python -m benchmarks.growth [--data FOLDER]

YOLOv5n in FP16 on two stand-in DLA cores that replay recorded outputs after 3.82 ms.
"""

import sys

import cv2

from benchmarks import baseline
from benchmarks.clients import Message, answered_per_second, closed_loop, percentile_ms
from benchmarks.common import argument_parser, coco_images, cpu_seconds, machine, reference_boxes, resident_mb
from benchmarks.replaying import agreement_of, messages_for, replaying, yolo_table
from tests.servers import Server

SECONDS = 3
FRAME_SIZES = [(640, 480), (1280, 720), (1920, 1080), (3840, 2160)]


def row(name: str, server: Server, messages: list[Message], clients: int, references: list[list] | None = None) -> bool:
    closed_loop(server.url, messages, clients, 0.5)
    seconds = SECONDS + clients // 32  # many clients need longer, or filling the queue would be much of the run
    cpu_before = cpu_seconds(server.process.pid)
    replies = closed_loop(server.url, messages, clients, seconds)
    cpu_ms = 1000 * (cpu_seconds(server.process.pid) - cpu_before) / (len(replies) + clients)
    lane_mb = max(resident_mb(lane["pid"]) for lane in server.lanes().values())
    failed = sum(reply.status != 200 for reply in replies)
    print(
        f"{name:28}{answered_per_second(replies, seconds):8.0f}{cpu_ms:8.2f}{percentile_ms(replies, 50):9.1f}"
        f"{percentile_ms(replies, 99):9.1f}{resident_mb(server.process.pid):9.0f}{lane_mb:8.0f}{failed:8}"
    )
    if references is None:
        return not failed and any(b'"box"' in reply.body for reply in replies)
    return not failed and agreement_of(replies, references, pixels=2, score=0.03).found >= 0.97


def main() -> int:
    data = argument_parser(__doc__).parse_args().data
    files, golden = dict(list(coco_images(data).items())[::4]), reference_boxes(data)
    images, references = list(files.values()), [golden[name] for name in files]
    frames = {
        size: [cv2.imencode(".jpg", cv2.resize(baseline.decode(image), size))[1].tobytes() for image in images[:5]]
        for size in FRAME_SIZES
    }
    print(f"{machine()}; stand-in DLA cores; 8 clients unless said")
    print(f"{'':28}{'req/s':>8}{'CPU ms':>8}{'p50 ms':>9}{'p99 ms':>9}{'front MB':>9}{'lane MB':>8}{'not 200':>8}")
    right = True
    with replaying(yolo_table(data, "yolo", "dla"), images) as server:
        for conf in (0.25, 0.05, 0.01, 0.001):
            right &= row(f"confidence {conf}", server, messages_for(images, query=f"?conf={conf}"), 8, references)
        for clients in (1, 4, 16, 64, 256):
            right &= row(f"{clients} clients", server, messages_for(images), clients, references)
    for reduced in (False, True):
        config = yolo_table(data, "yolo", "dla", reduced_decode=reduced)
        with replaying(config, [frame for each in frames.values() for frame in each]) as server:
            for (width, height), each in frames.items():
                right &= row(f"{width}x{height}{', reduced decode' * reduced}", server, messages_for(each), 8)
    for count in (2, 6, 20):
        names = [f"m{number}" for number in range(count)]
        with replaying("".join(yolo_table(data, name, "dla") for name in names), images, names[0]) as server:
            messages = [messages_for([image], names[turn % count])[0] for turn, image in enumerate(images * 3)]
            right &= row(f"{count} models of one file", server, messages, 8, references)
    print("Every answer was right." if right else "Some answers were WRONG or missing.")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
