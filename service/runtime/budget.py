"""The memory that all requests together may hold, and who gets it when it is short."""

import bisect
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable

from engines.core.payloads import Bytes
from service.config.schema import MEGABYTE
from service.processes.shared_memory import Region, SharedBuffer, SharedPool
from service.runtime.errors import RequestError, out_of_memory

log = logging.getLogger("abreast")


class _Decodes:
    """The decoded sizes of images that wait for the same decoders. Only so many can be decoded at once."""

    def __init__(self, at_once: int) -> None:
        self.sizes: list[int] = []  # ascending
        self._at_once = at_once

    def growth_with(self, size: int) -> int:
        return size if len(self.sizes) < self._at_once else max(0, size - self.sizes[-self._at_once])


class _PriorityShare:
    """What the requests of one priority hold."""

    def __init__(self) -> None:
        self.held = 0
        self.claims: dict[MemoryClaim, None] = {}  # oldest first
        self.decodes: dict[Hashable, _Decodes] = {}


class MemoryBudget:
    def __init__(self, limit_mb: float) -> None:
        self.limit = limit_mb * MEGABYTE
        self.pool = SharedPool()
        self.held = 0
        self.levels: defaultdict[int, _PriorityShare] = defaultdict(_PriorityShare)

    def check(self, size: int, priority: int, own: int) -> None:
        """Raises where a request that needs `own` in all cannot have `size` more. Lower priority does not count."""
        if own > self.limit:
            raise RequestError(
                "request_too_large",
                f"This request needs {own / MEGABYTE:.1f} MB, and all together may hold "
                f"{self.limit / MEGABYTE:g} MB. Send a smaller one, or raise limits.max_held_mb.",
            )
        held = sum(level.held for each, level in self.levels.items() if each <= priority)
        if held + size > self.limit:
            raise self._refusal(
                f"Requests already hold {held / MEGABYTE:.1f} of {self.limit / MEGABYTE:g} MB, and this one needs "
                f"{size / MEGABYTE:.1f} more."
            )

    def make_room(self, size: int, priority: int, own: int) -> None:
        """Requests of lower priority give way, the lowest and newest first."""
        self.check(size, priority, own)
        while self.held + size > self.limit:
            lowest = max(each for each, level in self.levels.items() if level.claims)
            next(reversed(self.levels[lowest].claims)).give_way(
                self._refusal("This request had to give its memory to one of higher priority.")
            )

    @staticmethod
    def _refusal(cause: str) -> RequestError:
        remedy = "Retry shortly, send smaller images, or raise limits.max_held_mb."
        return RequestError("memory", f"{cause} {remedy}", retry_after_s=1)


class MemoryClaim:
    """One request's part of the budget, and its shared buffers.

    The request is its first user, and each lane that is sent the payload is another. It ends with the last of them.
    """

    def __init__(self, budget: MemoryBudget, priority: int) -> None:
        self.priority = priority
        self.on_give_way: Callable[[RequestError], None] | None = None
        self._budget = budget
        self._level: _PriorityShare | None = None
        self._size = 0
        self._decode: tuple[_Decodes, int] | None = None
        self._buffers: list[SharedBuffer] = []
        self._borrowed: list[tuple[SharedBuffer, Callable[[], None]]] = []
        self._written = 0
        self._users = 1
        self._displaced: RequestError | None = None

    def check(self, size: int) -> None:
        """Raises where `hold` would, and takes nothing."""
        if self._budget.held + size > self._budget.limit:
            self._budget.check(size, self.priority, self._size + size)

    def hold(self, size: int) -> None:
        self._grow(size, size)
        self._size += size

    def hold_written(self, count: int) -> int:
        """Of the newest buffer, as it fills: a client that only promises a large body takes no fresh memory.

        Returns how much of the buffer is held.
        """
        buffer = self._buffers[-1]
        if (size := min(max(count, buffer.resident), len(buffer.view))) > self._written:
            self.hold(size - self._written)
            self._written = size
        return self._written

    def hold_decoded(self, size: int, decoders: Hashable, at_once: int) -> None:
        """Until `end_decoding`, for an image that waits for these decoders."""
        known = (self._level or self._join()).decodes
        decodes = known.get(decoders) or known.setdefault(decoders, _Decodes(at_once))
        self._grow(decodes.growth_with(size), size)
        bisect.insort(decodes.sizes, size)
        self._decode = decodes, size

    def end_decoding(self) -> None:
        if self._decode is not None and self._level is not None:
            (decodes, size), self._decode = self._decode, None
            del decodes.sizes[bisect.bisect_left(decodes.sizes, size)]
            freed = decodes.growth_with(size)
            self._level.held -= freed
            self._budget.held -= freed

    def change_priority(self, priority: int) -> None:
        if self._level is None:
            self.priority = priority
        elif priority != self.priority:
            size = self._size
            self._leave()
            self.priority = priority
            if size:
                self.hold(size)

    def new_buffer(self, size: int) -> memoryview:
        """Call `hold_written` before or as it is filled."""
        try:
            self._buffers.append(self._budget.pool.acquire(size))
        except OSError as error:
            log.error("There is no shared memory for a request of %d bytes: %s", size, error)
            raise out_of_memory() from None
        self._written = 0
        return self._buffers[-1].view

    def reserve(self, size: int) -> Region:
        """A buffer for a lane to fill."""
        self.hold(size)
        self.new_buffer(size)
        return self._buffers[-1].offset, size

    def borrow(self, buffer: SharedBuffer, give_back: Callable[[], None]) -> None:
        """Another's buffer of the pool, to `share` in place. `give_back` is called once no lane can read it."""
        self._borrowed.append((buffer, give_back))

    def share(self, data: Bytes) -> Region:
        """Where a lane finds these bytes. They are copied only if they are not in one of this claim's buffers."""
        view = data if isinstance(data, memoryview) else memoryview(data)
        for buffer in self._buffers:
            if region := buffer.region_of(view):
                return region
        for buffer, _ in self._borrowed:
            if region := buffer.region_of(view):
                return region
        reserved = self.reserve(len(view))
        self._buffers[-1].view[:] = view
        return reserved

    def lend(self) -> Callable[[], None]:
        """To one more user. Returns what that calls when it has done."""
        self._users += 1
        return self.release

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._leave()
            self._displaced = None
            while self._buffers:
                self._budget.pool.release(self._buffers.pop())
            while self._borrowed:
                self._borrowed.pop()[1]()

    def give_way(self, refusal: RequestError) -> None:
        """It counts no more from here on, though a lane keeps its buffers until it has let go of the job."""
        self._leave()
        self._displaced = refusal
        if self.on_give_way is not None:
            self.on_give_way(refusal)

    def _grow(self, growth: int, size: int) -> None:
        level, budget = self._level or self._join(), self._budget
        if budget.held + growth > budget.limit or self._size + size > budget.limit:
            budget.make_room(growth, self.priority, self._size + size)
        level.held += growth
        budget.held += growth

    def _join(self) -> _PriorityShare:
        if self._displaced is not None:
            raise self._displaced
        level = self._level = self._budget.levels[self.priority]
        level.claims[self] = None
        return level

    def _leave(self) -> None:
        if (level := self._level) is not None:
            if self._decode is not None:
                self.end_decoding()
            level.held -= self._size
            self._budget.held -= self._size
            del level.claims[self]
            self._level, self._size = None, 0
