"""How each model's requests have ended since the server started."""

from collections import Counter
from collections.abc import Iterable

from service.runtime.records import Outcome, RequestRecord


class RequestCounts:
    def __init__(self, models: Iterable[str]) -> None:
        self.outcomes: dict[str, Counter[Outcome]] = {}
        self.refusals: dict[str, Counter[str]] = {}
        self.admitted: Counter[str] = Counter()
        for name in models:
            self.include(name)

    def include(self, model: str) -> None:
        """The counts of a model that has left stay, so that they never fall."""
        self.outcomes.setdefault(model, Counter())
        self.refusals.setdefault(model, Counter())

    def count(self, record: RequestRecord) -> None:
        outcome = record.outcome
        self.outcomes[record.model][outcome] += 1
        if record.device:
            self.admitted[record.model] += 1
        if outcome == "refused" and record.error is not None:
            self.refusals[record.model][record.error.code] += 1
