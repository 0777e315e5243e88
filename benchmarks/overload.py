"""Admission over HTTP at three times capacity.

    python -m benchmarks.overload [--data FOLDER]

The lane has one core. The load generator and the front share another. One case is a real CPU lane, and the other a
stand-in DLA core that replays recorded outputs after 20 ms.
"""

import statistics
import sys

from benchmarks.clients import answered_per_second, closed_loop
from benchmarks.common import argument_parser, coco_images, machine, pin, split_cores, verdict
from benchmarks.replaying import CACHE, messages_for, replaying, yolo_table
from service.common.percentiles import nearest_rank
from service.tools.bench.load import run_load
from service.tools.bench.streams import Load
from tests.servers import Server, serving

OVERLOAD = 3
DEADLINE_IN_RUNS = 6
SECONDS = 20
CAPACITY_SECONDS = 5


def overload(name: str, server: Server, images: list[bytes], front_core: int) -> None:
    def capacity() -> float:
        return answered_per_second(closed_loop(server.url, messages_for(images), 4, CAPACITY_SECONDS), CAPACITY_SECONDS)

    pin(server.process.pid, front_core)
    before = capacity()
    deadline_s = DEADLINE_IN_RUNS / before
    load = Load(model="yolo", rate=OVERLOAD * before, arrivals="poisson", deadline_ms=1000 * deadline_s)
    requests = run_load(server.url, [load], images, SECONDS).requests
    per_second = (before + capacity()) / 2
    refusals = sorted(1000 * (each.latency - each.lag) for each in requests if each.status == 429)
    admitted = [each for each in requests if each.status != 429]
    on_time = sum(each.status == 200 and each.latency <= deadline_s for each in admitted)
    goodput, refusal_p99 = on_time / SECONDS / per_second, nearest_rank(refusals, 99)
    print(f"\n{name}: capacity {per_second:.1f} a second, {len(requests)} offered, deadline {1000 * deadline_s:.0f} ms")
    share, median = on_time / len(admitted), statistics.median(refusals)
    print(f"  on time at the client: {share:.2%} of {len(admitted)} admitted. Target 99% {verdict(share >= 0.99)}")
    print(f"  goodput: {goodput:.1%} of capacity. Target 90% {verdict(goodput >= 0.9)}")
    print(
        f"  a refusal, upload included: median {median:.2f} ms, p99 {refusal_p99:.2f} ms. "
        f"Target 2 ms {verdict(median < 2)} at the median, {verdict(refusal_p99 < 2)} at p99"
    )


def main() -> int:
    data = argument_parser(__doc__).parse_args().data
    images = list(coco_images(data).values())
    print(f"{machine()}; YOLOv5n; Poisson arrivals at {OVERLOAD}x capacity for {SECONDS} s")
    front_core, on_lane_core = split_cores(own=0)
    with serving(config=yolo_table(data, "yolo", "cpu"), env={"ABREAST_HOME": CACHE}, prefix=on_lane_core) as server:
        overload("A CPU lane", server, images, front_core)
    with replaying(yolo_table(data, "yolo", "dla:0"), images, replay_ms=20, prefix=on_lane_core) as server:
        overload("A stand-in DLA lane", server, images, front_core)
    return 0


if __name__ == "__main__":
    sys.exit(main())
