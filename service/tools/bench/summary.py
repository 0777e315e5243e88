"""What a load's requests came to."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from service.common.percentiles import nearest_rank
from service.tools.bench.connection import NO_REPLY
from service.tools.bench.load import UNSENT, LoadRun, SentRequest
from service.tools.bench.streams import Load

LAG_SHARE = 0.1  # of the tightest deadline; sends that are later than this distort the count of misses
LAG_RANGE_MS = (1.0, 20.0)
BUSY_CPU_SHARE = 0.9


class Percentiles(BaseModel):
    p50: float
    p90: float
    p99: float
    max: float


class CropSummary(BaseModel):
    done: int
    left_out: int  # for lack of time
    partial_answers: int  # that left some out


class LoadSummary(BaseModel):
    """`offered` is the sum of `on_time`, `late`, `dropped`, `refused`, `failed` and `unsent`."""

    model: str
    rate: float
    arrivals: str
    deadline_ms: float | None
    priority: int | None
    offered: int
    on_time: int
    late: int  # answered after the deadline
    dropped: int  # admitted and then given up: 504
    refused: int  # 429
    failed: int
    unsent: int
    goodput_per_s: float
    latency_ms: Percentiles | None  # of the answered
    refusal_ms: Percentiles | None
    refusals: dict[str, int]  # by the server's code
    failures: dict[str, int]  # by status and text
    crops: CropSummary | None = None  # of a pipeline


class GeneratorSummary(BaseModel):
    lag_ms: Percentiles | None
    cpu_share: float
    limits: list[str]  # how the generator, and not the server, limited the run; a sentence each


class Summary(BaseModel):
    seconds: float
    loads: list[LoadSummary]
    generator: GeneratorSummary


def summarise(run: LoadRun, served: Mapping[str, Mapping[str, Any]] | None = None) -> Summary:
    """`served` is from `served_models`, for the loads that left their deadline or priority to the server."""
    loads = [
        _summarise_load(
            load,
            [request for request in run.requests if request.load == index],
            run.seconds,
            (served or {}).get(load.model, {}),
        )
        for index, load in enumerate(run.loads)
    ]
    return Summary(seconds=run.seconds, loads=loads, generator=_summarise_generator(run, loads))


def percentiles_ms(seconds: Iterable[float]) -> Percentiles | None:
    ordered = sorted(seconds)
    if not ordered:
        return None
    p50, p90, p99, highest = (round(1000 * nearest_rank(ordered, percent), 3) for percent in (50, 90, 99, 100))
    return Percentiles(p50=p50, p90=p90, p99=p99, max=highest)


def _summarise_load(
    load: Load, requests: Sequence[SentRequest], seconds: float, served: Mapping[str, Any]
) -> LoadSummary:
    deadline_ms = load.deadline_ms or served.get("deadline_ms")
    statuses = Counter(request.status for request in requests)
    answered = [request.latency for request in requests if request.status == 200]
    refused = [request for request in requests if request.status == 429]
    failed = [request for request in requests if request.status not in (200, 429, 504, UNSENT)]
    on_time = sum(1000 * latency <= (deadline_ms or math.inf) for latency in answered)
    return LoadSummary(
        model=load.model,
        rate=load.rate,
        arrivals=load.arrivals,
        deadline_ms=deadline_ms,
        priority=load.priority or served.get("priority"),
        offered=len(requests),
        on_time=on_time,
        late=len(answered) - on_time,
        dropped=statuses[504],
        refused=len(refused),
        failed=len(failed),
        unsent=statuses[UNSENT],
        goodput_per_s=round(on_time / seconds, 3),
        latency_ms=percentiles_ms(answered),
        refusal_ms=percentiles_ms(request.latency for request in refused),
        refusals=Counter(_field(request, "code") or "unknown" for request in refused),
        failures=dict(Counter(map(_describe_failure, failed)).most_common(10)),
        crops=_summarise_crops([request.crops for request in requests if request.crops]),
    )


def _summarise_crops(counts: Sequence[tuple[int, int]]) -> CropSummary | None:
    if not counts:
        return None
    done, left_out = zip(*counts, strict=True)
    return CropSummary(done=sum(done), left_out=sum(left_out), partial_answers=sum(map(bool, left_out)))


def _field(request: SentRequest, name: str) -> str | None:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(request.body)[name])
    return None


def _describe_failure(request: SentRequest) -> str:
    if request.status == NO_REPLY:
        return request.body.decode()
    return f"{request.status} {_field(request, 'error') or ''}".strip()


def _summarise_generator(run: LoadRun, loads: Sequence[LoadSummary]) -> GeneratorSummary:
    lag = percentiles_ms(request.lag for request in run.requests)
    tightest_ms = min((load.deadline_ms for load in loads if load.deadline_ms), default=math.inf)
    allowed_ms = min(max(LAG_SHARE * tightest_ms, LAG_RANGE_MS[0]), LAG_RANGE_MS[1])
    limits = []
    if unsent := sum(load.unsent for load in loads):
        limits.append(f"{unsent} requests were not sent, because every connection was waiting. Raise --connections.")
    if lag is not None and lag.p99 > allowed_ms:
        limits.append(
            f"1% of the requests left {lag.p99:.1f} ms late or more, which counts in their latency. "
            "Give the generator a core of its own, or another machine."
        )
    if run.cpu_share > BUSY_CPU_SHARE:
        limits.append(f"It used {run.cpu_share:.0%} of a core. Lower the rate, or share it among several generators.")
    return GeneratorSummary(lag_ms=lag, cpu_share=round(run.cpu_share, 3), limits=limits)
