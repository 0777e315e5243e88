"""One camera: from its newest frame to an event, with every frame accounted for."""

import asyncio
import logging
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, get_args

from service.cameras.analysis import Analysis
from service.cameras.feed import Feed, source_spec
from service.cameras.frames import CameraFrame
from service.cameras.messages import FramePace, SkipReason, Skips
from service.cameras.pacer import Pacer
from service.cameras.snapshots import encode_jpeg
from service.cameras.tracking import ObjectTracker
from service.config.cameras import CameraConfig
from service.models.served import Served
from service.runtime.errors import RequestError
from service.runtime.records import REFUSAL_CODES
from service.runtime.runtime import Runtime

log = logging.getLogger("abreast")

_LATELY_S = 5.0
_FIRST_PERIOD_S = 1 / 30  # until a second frame tells
_PERIOD_TOLERANCE = 0.05  # within which the scheduler is not told again
_WARN_AFTER_S = 5.0  # of frames without one event


class CameraSnapshot(NamedTuple):
    jpeg: bytes
    event: bytes  # of the same frame
    frame: int


class Camera:
    """Call `configure` at once, and at each reload. Its counts and its tracks' numbers go on through those."""

    analysis: Analysis

    def __init__(self, name: str, runtime: Runtime, pacer: Pacer, publish: Callable[[str, bytes], None]) -> None:
        self.name = name
        self.received = self.analysed = 0
        self.skipped: Skips = dict.fromkeys(get_args(SkipReason), 0)
        self.size: tuple[int, int] | None = None
        self.source_fps: float | None = None
        self.last_refusal: str | None = None  # why the last frame that was offered has no event
        self.feed = Feed(name, runtime.budget.pool, runtime.config.limits.max_megapixels, self)
        self._runtime, self._pacer, self._publish = runtime, pacer, publish
        self._tracker = ObjectTracker()
        self._waiting: CameraFrame | None = None
        self._latest: tuple[CameraFrame, bytes] | None = None  # that has an event
        self._tasks: set[asyncio.Task[None]] = set()
        self._recent: deque[tuple[float, float]] = deque()  # of each event: when, and its age in milliseconds
        self._work_s = 0.0  # that a frame takes if it waits for nothing
        self._told_period_s: float | None = None
        self._refused_since: float | None = None
        self._has_warned = self._is_stopping = False
        self._encoding = asyncio.Lock()
        self._snapshots: dict[int | None, CameraSnapshot] = {}  # of one frame, by width

    def configure(self, config: CameraConfig, served: Served, phase: float) -> None:
        runtime, old = self._runtime, getattr(self, "analysis", None)
        if old is None or old.config != config or old.served is not served:
            self.analysis, self._work_s = Analysis(self.name, config, served, runtime, self._tracker), 0.0
            self._tell_scheduler(None)
        self._pacer.configure(self.analysis.priority, served.first.devices)
        self.feed.set_pace(FramePace(1 / config.fps if config.fps else 0.0, phase, self.analysis.deadline_s))
        self.feed.follow(source_spec(config, runtime.board.is_jetson, runtime.budget.pool.fd), config.address)

    async def stop(self) -> None:
        self._is_stopping = True
        if self._waiting is not None:
            self._skip(self._waiting, "busy")
            self._waiting = None
        self.went_down()
        await self.feed.stop()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._pacer.leave()
        self._keep(None)

    def lately(self) -> tuple[float, float | None]:
        """Its events a second, and their median age in milliseconds."""
        self._forget_old(now := time.monotonic())
        if not self._recent:
            return 0.0, None
        events, age_ms = len(self._recent), statistics.median(age_ms for _, age_ms in self._recent)
        span_s = self._recent[-1][0] - self._recent[0][0]
        is_regular = events > 1 and now - self._recent[-1][0] < 2 * span_s / (events - 1)
        return ((events - 1) / span_s if is_regular else events / _LATELY_S), age_ms

    async def snapshot(self, max_width: int | None = None) -> CameraSnapshot | None:
        """The latest frame that has an event. It is encoded once, however many ask."""
        async with self._encoding:
            if self._latest is None:
                return None
            (frame, event), known = self._latest, self._snapshots
            if max_width not in known:
                encoding = asyncio.ensure_future(asyncio.to_thread(encode_jpeg, frame.pixels, max_width))
                release = frame.lend()
                encoding.add_done_callback(lambda _: release())
                known[max_width] = CameraSnapshot(await asyncio.shield(encoding), event, frame.number)
            return known[max_width]

    def frames_skipped(self, skips: Skips) -> None:
        for reason, count in skips.items():
            self.received += count
            self.skipped[reason] += count
        if "decoder" in skips:
            self._note_refusal("Decoding took too long. Use a smaller stream, or raise deadline_ms.")

    def frame_came(self, frame: CameraFrame) -> None:
        if self._is_stopping:
            frame.release()
            return
        frame.number, self.received = self.received, self.received + 1
        self.size = frame.pixels.width, frame.pixels.height
        self.source_fps = frame.source_period_s and 1 / frame.source_period_s
        fps = self.analysis.config.fps
        period_s = max(frame.source_period_s or _FIRST_PERIOD_S, 1 / fps if fps else 0.0)
        if abs(period_s - (self._told_period_s or 0.0)) > _PERIOD_TOLERANCE * period_s:
            self._tell_scheduler(period_s)
        self._pacer.note_frame(frame.arrived, period_s)
        if self._waiting is not None:
            self._skip(self._waiting, "busy")
        else:  # not at once: after a stall, a newer one is in the same read
            asyncio.get_running_loop().call_soon(self._offer_waiting)
        self._waiting = frame

    def went_down(self) -> None:
        self.source_fps = None
        self._tell_scheduler(None)

    def _tell_scheduler(self, period_s: float | None) -> None:
        self._told_period_s, analysis = period_s, self.analysis
        self._runtime.scheduler.expect(self.name, analysis.served.first.key, analysis.priority, period_s)

    def _offer_waiting(self, *, has_waited: bool = False) -> None:
        if self._waiting is None or not self._pacer.has_room:
            return
        frame, self._waiting, now = self._waiting, None, time.monotonic()
        if has_waited and now + self._work_s > frame.arrived + self.analysis.deadline_s:
            self._skip(frame, "busy")
        elif self._pacer.must_yield(now):
            self._skip(frame, "overload")
        else:
            self._pacer.offered()
            self._tasks.add(task := asyncio.create_task(self._analyse(frame, now - frame.arrived)))
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: frame.release())  # also if it is cancelled before it begins

    async def _analyse(self, frame: CameraFrame, waited_s: float) -> None:
        analysis = self.analysis
        try:
            event, timing_ms = await analysis.event_of(frame)
        except RequestError as error:
            if error.code in REFUSAL_CODES or error.code == "deadline_missed":
                self._pacer.refused(time.monotonic())
                self._lose("overload" if error.code in REFUSAL_CODES else "late", error.message)
            else:
                self._pacer.failed()
                self._lose("failed", error.message)
        except Exception as error:  # it must not end the camera
            if self.last_refusal != repr(error):
                log.exception("The camera %s could not analyse a frame", self.name)
            self._pacer.failed()
            self._lose("failed", repr(error))
        else:
            age_s, queue_s, run_s = (timing_ms[key] / 1000 for key in ("total", "queue", "infer"))
            self._work_s = age_s - queue_s
            self._pacer.answered(frame.arrived + age_s, age_s - waited_s, queue_s - waited_s, run_s)
            if age_s > analysis.deadline_s:
                self._lose("late", f"A result came after {1000 * age_s:.0f} ms. Raise deadline_ms.")
            elif self._latest is not None and self._latest[0].number > frame.number:
                self.skipped["late"] += 1
            elif not self._is_stopping:
                self._announce(frame, event, timing_ms["total"])
        self._offer_waiting(has_waited=True)

    def _announce(self, frame: CameraFrame, event: bytes, age_ms: float) -> None:
        self._publish(self.name, event)
        self.analysed += 1
        self.last_refusal = self._refused_since = None
        frame.lend()
        self._keep((frame, event))
        self._recent.append((now := time.monotonic(), age_ms))
        self._forget_old(now)

    def _lose(self, reason: SkipReason, message: str) -> None:
        self.skipped[reason] += 1
        self._note_refusal(message)

    def _note_refusal(self, message: str) -> None:
        self.last_refusal, now = message, time.monotonic()
        if self._refused_since is None:
            self._refused_since, self._has_warned = now, False
        elif not self._has_warned and now - self._refused_since > _WARN_AFTER_S:
            self._has_warned = True
            log.warning("The camera %s has frames, and no event for %g s: %s", self.name, _WARN_AFTER_S, message)

    def _skip(self, frame: CameraFrame, reason: SkipReason) -> None:
        self.skipped[reason] += 1
        frame.release()

    def _keep(self, latest: tuple[CameraFrame, bytes] | None) -> None:
        if self._latest is not None:
            self._latest[0].release()
        self._latest, self._snapshots = latest, {}

    def _forget_old(self, now: float) -> None:
        while self._recent and self._recent[0][0] < now - _LATELY_S:
            self._recent.popleft()
