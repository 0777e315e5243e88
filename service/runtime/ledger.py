"""Requests that have ended, on their way to whatever counts them."""

from collections.abc import Callable
from typing import Final

from service.runtime.records import RequestRecord

_BATCH_S: Final = 0.05


class Ledger:
    """Answered requests are passed on in batches: code that runs once a request finds the CPU's caches cold.

    Call `flush` before reading what a listener has counted.
    """

    def __init__(self) -> None:
        self.listeners: list[Callable[[RequestRecord], None]] = []
        self._ended: list[RequestRecord] = []
        self._flush_at = 0.0

    def add(self, record: RequestRecord) -> None:
        self._ended.append(record)
        if record.error is not None or record.ended >= self._flush_at:  # an error's traceback holds the body
            self._flush_at = record.ended + _BATCH_S
            self.flush()

    def flush(self) -> None:
        ended, self._ended = self._ended, []
        for listener in self.listeners:
            for record in ended:
                listener(record)
