"""The bytes that all requests together may hold, encoded and decoded."""

from service.config.schema import MEGABYTE
from service.runtime.errors import RequestError


class MemoryBudget:
    def __init__(self, limit_mb: float) -> None:
        self.held = 0
        self._limit_mb = limit_mb

    def check(self, size: int, already: int = 0) -> None:
        """Raises where a request that holds `already` cannot have `size` more."""
        limit = self._limit_mb * MEGABYTE
        if already + size > limit:
            raise RequestError(
                "request_too_large",
                f"This request needs {(already + size) / MEGABYTE:.1f} MB, and all together may hold "
                f"{self._limit_mb:g} MB. Send a smaller one, or raise limits.max_held_mb.",
            )
        if self.held + size > limit:
            raise RequestError(
                "memory",
                f"Requests already hold {self.held / MEGABYTE:.1f} of {self._limit_mb:g} MB, and this one needs "
                f"{size / MEGABYTE:.1f} more. Retry shortly, send smaller images, or raise limits.max_held_mb.",
                retry_after_s=1,
            )

    def take(self, size: int, already: int) -> None:
        self.check(size, already)
        self.held += size

    def give_back(self, size: int) -> None:
        self.held -= size
