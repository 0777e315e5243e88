"""What an open dashboard costs the server, in throughput and in time on its event loop.

    python -m benchmarks.dashboard_cost [--data FOLDER]

YOLOv5n runs on two stand-in DLA cores that replay recorded outputs after 1 ms. That makes the CPU the limit, so that
any work for the page comes out of the throughput. The page's requests are made as by a browser on another machine.
One page's cost is under the noise of a short run, so it is also taken from many pages at once.
"""

import json
import math
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from benchmarks.clients import Message, Reply, closed_loop
from benchmarks.common import argument_parser, coco_images, cpu_seconds, machine, reference_boxes, verdict
from benchmarks.replaying import agreement_of, messages_for, replaying, yolo_table
from service.api.history import KEPT_RUNS
from tests.servers import Server

MOST_COST = 0.02
MOST_STALL_MS = 1.0
REPLAY_MS = 1.0
IMAGES = 8
CLIENTS = 12
MANY = 40
PAGES = (0, 1, MANY)
SLICE_S = 1.0  # the page's interval
RUNS_A_POLL = 500


class Page:
    """Asks as the dashboard does, always for a busy second's worth of runs."""

    def __init__(self, server: Server) -> None:
        self._connection = HTTPConnection(*server.address)
        self._seen = self.open()["seen"]

    def get(self, path: str) -> bytes:
        self._connection.request("GET", path)
        reply = self._connection.getresponse()
        assert reply.status == 200, reply.status
        return reply.read()

    def open(self) -> dict:
        return json.loads(self.get("/dashboard/news"))

    def catch_up(self) -> None:
        self._seen = self.open()["seen"]

    def poll(self) -> bytes:
        seen = {**self._seen, "runs": max(0, self._seen["runs"] - RUNS_A_POLL)}
        return self.get(f"/dashboard/news?{urlencode(seen)}")

    def close(self) -> None:
        self._connection.close()


def one_slice(server: Server, page: Page, messages: list[Message], pages: int) -> list[Reply]:
    page.catch_up()
    with ThreadPoolExecutor(1) as thread:
        load, began = thread.submit(closed_loop, server.url, messages, CLIENTS, SLICE_S), time.monotonic()
        for number in range(pages):
            time.sleep(max(0.0, began + SLICE_S * (number + 0.5) / pages - time.monotonic()))
            page.poll()
        return load.result()


def interleave(server: Server, page: Page, messages: list[Message], rounds: int) -> tuple[dict, list[Reply]]:
    """Answers a second in each round, by the number of pages. The order turns, so that drift favours none."""
    rates: dict[int, list[float]] = {pages: [] for pages in PAGES}
    replies = []
    for turn in range(rounds):
        for pages in (PAGES * 2)[turn % len(PAGES) :][: len(PAGES)]:
            answered = one_slice(server, page, messages, pages)
            rates[pages].append(sum(reply.status == 200 for reply in answered) / SLICE_S)
            replies += answered
    return rates, replies


def cost_of(rates: dict[int, list[float]], pages: int) -> tuple[float, float]:
    """The share of throughput lost to each page, and two standard errors of it."""
    closed = statistics.fmean(rates[0])
    losses = [(without - rate) / closed / pages for without, rate in zip(rates[0], rates[pages], strict=True)]
    return statistics.fmean(losses), 2 * statistics.stdev(losses) / math.sqrt(len(losses))


def loop_ms(server: Server, ask: Callable[[], object], times: int = 200) -> float:
    """CPU time of the event loop's thread for each call, with nothing else asked of the server."""

    def spent_ns() -> int:
        return int(Path(f"/proc/{server.process.pid}/schedstat").read_text().split()[0])

    before = spent_ns()
    for _ in range(times):
        ask()
    return (spent_ns() - before) / times / 1e6


def browser_share(server: Server, messages: list[Message], seconds: float = 6) -> float:
    """Of one core, for Chromium with the page open and no GPU, while the server is under load."""
    from tests.browser import chromium, visit

    with chromium() as browser, visit(browser, server.url) as tab, ThreadPoolExecutor(1) as thread:
        tab.page.wait_for_selector("#status.good")
        processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
        pid = next(each["id"] for each in processes if each["type"] == "browser")
        thread.submit(closed_loop, server.url, messages, CLIENTS, 3).result()
        before = cpu_seconds(pid)
        thread.submit(closed_loop, server.url, messages, CLIENTS, seconds).result()
        spent = cpu_seconds(pid) - before
        assert tab.errors == [] and "runs in" in tab.page.text_content("#timeline-summary")
        return spent / seconds


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="each takes about 3 s")
    arguments = parser.parse_args()
    images = dict(list(coco_images(arguments.data).items())[:IMAGES])
    references = [reference_boxes(arguments.data)[name] for name in images]
    messages = messages_for(list(images.values()))
    config = yolo_table(arguments.data, "yolo", "dla")
    print(f"{machine()}; stand-in DLA cores, replaying after {REPLAY_MS:g} ms; {CLIENTS} clients in a closed loop")
    with replaying(config, list(images.values()), replay_ms=REPLAY_MS) as server, closing(Page(server)) as page:
        closed_loop(server.url, messages, CLIENTS, 2)
        rates, replies = interleave(server, page, messages, arguments.rounds)
        page.catch_up()
        poll_ms, poll_bytes = loop_ms(server, page.poll), len(page.poll())
        kept, opening_ms = page.open(), loop_ms(server, lambda: page.get("/dashboard/news"))
        scrape_ms = loop_ms(server, lambda: page.get("/metrics"))
        refused = closed_loop(server.url, messages_for(list(images.values()), query="?deadline_ms=0.01"), CLIENTS, 2)
        page.catch_up()
        flooded_ms = loop_ms(server, page.poll)
        browser = browser_share(server, messages) if shutil.which("chromium") else None

    agreement = agreement_of(replies, references, pixels=3, score=0.05)
    print(f"With no page: {statistics.fmean(rates[0]):.0f} answers a second; {agreement.found:.1%} of reference boxes")
    cost, noise = cost_of(rates, 1)
    print(f"One page, directly: {cost:+.1%} of throughput lost, noise ±{noise:.1%} (two standard errors)")
    cost, noise = cost_of(rates, MANY)
    checks = {
        f"one page of {MANY} costs {cost:.2%} ±{noise:.2%} (under {MOST_COST:.0%})": cost + noise < MOST_COST,
        f"a poll with {RUNS_A_POLL} runs, {poll_bytes / 1000:.0f} kB, takes the event loop {poll_ms:.2f} ms; "
        f"{flooded_ms:.2f} ms after {sum(reply.status == 429 for reply in refused)} refusals in 2 s "
        f"(at most {MOST_STALL_MS:g})": max(poll_ms, flooded_ms) <= MOST_STALL_MS,
        f"the server keeps {len(kept['runs'])} of {kept['seen']['runs']} runs": len(kept["runs"]) <= KEPT_RUNS,
        "every request was answered, with its boxes": agreement.found > 0.95
        and all(reply.status == 200 for reply in replies),
    }
    for claim, met in checks.items():
        print(f"{verdict(met):7}{claim}")
    print(f"Opening the page, with all runs and {len(kept['seconds'])} seconds: {opening_ms:.2f} ms, once")
    print(f"A scrape of /metrics: {scrape_ms:.2f} ms, in pieces between which requests go on")
    if browser is not None:
        print(f"Chromium itself, drawing without a GPU: {browser:.1%} of a core, on whichever machine it runs")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
