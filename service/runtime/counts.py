"""How each model's requests have ended since the server started."""

from collections import Counter
from collections.abc import Iterable

from service.runtime.records import Outcome, RequestRecord


class RequestCounts:
    def __init__(self, models: Iterable[str]) -> None:
        self.outcomes: dict[str, Counter[Outcome]] = {}
        self.refusals: dict[str, Counter[str]] = {}
        self.admitted: Counter[str] = Counter()
        self._crops: dict[tuple[str, str], dict[str, int]] = {}
        for name in models:
            self.include(name)

    def include(self, model: str) -> None:
        """The counts of a model that has left stay, so that they never fall."""
        self.outcomes.setdefault(model, Counter())
        self.refusals.setdefault(model, Counter())

    def crops_of(self, pipeline: str, model: str) -> dict[str, int]:
        """Of its answered requests, by what became of them."""
        return self._crops.setdefault((pipeline, model), {"done": 0, "left_out": 0, "over_max_count": 0})

    def count(self, record: RequestRecord) -> None:
        outcome = record.outcome
        self.outcomes[record.model][outcome] += 1
        if record.device:
            self.admitted[record.model] += 1
        if outcome == "refused" and record.error is not None:
            self.refusals[record.model][record.error.code] += 1
        for crops in record.crops if record.error is None else ():
            counts = self.crops_of(record.model, crops.model)
            counts["done"] += len(crops.answers)
            counts["left_out"] += crops.left_out
            counts["over_max_count"] += crops.over_max_count
