"""The front's own core as a resource: work that was admitted goes before new arrivals, and refusals get a share."""

import asyncio
import heapq
import itertools
import math
import time
from collections.abc import Callable
from typing import Final

from service.runtime.errors import RequestError

_ARRIVALS_A_PASS: Final = 8  # of the event loop. Between two passes the lanes are heard and answers are written
_REFILL_AT: Final = 4  # places left. To refill them in every pass would cost each request a callback
_WAIT_SHARE: Final = 0.25  # of a deadline. The rest is for the upload, the queue and the work
# Of the front's time, the refusals of one priority get what other requests leave of the first share, or the second.
_BUSY_SHARE: Final = 0.25
_LEAST_REFUSAL_SHARE: Final = 0.05
_REFUSAL_BURST: Final = 32  # so many in a row are never held
_MOST_REQUEST_S: Final = 0.002  # on a quiet server, most of the CPU time is not that of requests
_LATELY_S: Final = 0.25
_LONGEST_HOLD_S: Final = 2.0  # well within the timeouts of proxies
# A pace that followed each burst would release its refusals as a burst again.
_SAMPLE_REQUESTS: Final = 64
_SAMPLE_S: Final = 2.0


class Intake:
    """Lets a few requests in at a time, by priority. Otherwise they would wait in their sockets, where none sees."""

    def __init__(self) -> None:
        self._waiting: list[tuple[int, int, float, asyncio.Future[None]]] = []
        self._order = itertools.count()
        self._places = _ARRIVALS_A_PASS

    def enter(self, priority: int, deadline_s: float) -> "asyncio.Future[None] | None":
        """None where the request may go on at once. Otherwise the future ends in its turn, or with a refusal."""
        if not self._places:
            turn = asyncio.get_running_loop().create_future()
            give_up = time.monotonic() + _WAIT_SHARE * deadline_s
            heapq.heappush(self._waiting, (priority, next(self._order), give_up, turn))
            return turn
        self._places -= 1
        if self._places == _REFILL_AT:
            asyncio.get_running_loop().call_soon(self._next_pass)
        return None

    def _next_pass(self) -> None:
        self._places = _ARRIVALS_A_PASS
        if not self._waiting:
            return
        now = time.monotonic()
        while self._places and self._waiting:
            *_, give_up, turn = heapq.heappop(self._waiting)
            if turn.done():
                continue
            if now > give_up:
                turn.set_exception(_too_busy())
            else:
                self._places -= 1
                turn.set_result(None)
        if self._places <= _REFILL_AT:
            asyncio.get_running_loop().call_soon(self._next_pass)


def _too_busy() -> RequestError:
    message = (
        "More requests arrive than the server's CPU can take in, and this one waited too long for its deadline. "
        "Retry shortly, or send fewer or smaller images."
    )
    return RequestError("deadline", message, retry_after_s=1)


class RefusalPacer:
    """Holds refusals back once they come faster than their share of the front's time allows.

    A client that sends again at once is then slowed, and no other. Each priority has its own pace.
    """

    def __init__(self, cpu_clock: Callable[[], float] = time.thread_time) -> None:
        self._cpu_clock = cpu_clock
        self._interval_s = 0.0
        self._sample_began: tuple[float, float] = (0.0, 0.0)  # by the clock, and by the CPU's
        self._requests = self._refusals = 0
        self._next_at: dict[int, float] = {}
        self._refused_at = -math.inf

    def has_lately_refused(self) -> bool:
        return time.monotonic() - self._refused_at < _LATELY_S

    def count_request(self, now: float) -> None:
        """Of any ending. A refusal is taken to cost what requests have lately cost on average."""
        self._requests += 1
        if self._requests < _SAMPLE_REQUESTS or (self._interval_s and now < self._sample_began[0] + _SAMPLE_S):
            return
        began, self._sample_began = self._sample_began, (now, self._cpu_clock())
        if 0 < began[0] < now:
            request_s = min(_MOST_REQUEST_S, (self._sample_began[1] - began[1]) / self._requests)
            others = (self._requests - self._refusals) * request_s / (now - began[0])
            self._interval_s = request_s / max(_LEAST_REFUSAL_SHARE, _BUSY_SHARE - others)
        self._requests = self._refusals = 0

    def hold_s(self, priority: int, now: float) -> float:
        """How long to keep this refusal from its client."""
        self._refusals, self._refused_at = self._refusals + 1, now
        due = max(self._next_at.get(priority, 0.0), now - _REFUSAL_BURST * self._interval_s)
        self._next_at[priority] = min(due + self._interval_s, now + _LONGEST_HOLD_S)
        return max(0.0, due - now)
