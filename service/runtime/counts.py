"""How each model's requests have ended since the server started."""

from collections import Counter
from collections.abc import Iterable

from service.runtime.records import Outcome, RequestRecord


class RequestCounts:
    def __init__(self, models: Iterable[str]) -> None:
        self.outcomes: dict[str, Counter[Outcome]] = {name: Counter() for name in models}
        self.refusals: dict[str, Counter[str]] = {name: Counter() for name in self.outcomes}
        self.admitted: Counter[str] = Counter()

    def count(self, record: RequestRecord) -> None:
        outcome = record.outcome
        self.outcomes[record.model][outcome] += 1
        if record.device is not None:
            self.admitted[record.model] += 1
        if outcome == "refused" and record.problem is not None:
            self.refusals[record.model][record.problem.code] += 1
