"""Simulated cameras, which go through the server's own pacer, and clients."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from functools import partial

from service.cameras.pacer import Pacer
from service.tools.planning.site import Workload
from service.tools.simulator.modelled_requests import ModelledRequest
from service.tools.simulator.simulation import Simulation

_JITTER_S = 0.002  # of a frame's arrival

# When a frame or request arrived, its age at its result if it had one in time, and the share of its crops in that.
Count = Callable[[float, float | None, float], None]


def arrivals(workload: Workload, turn: float, seconds: float, chance: random.Random) -> Iterator[float]:
    """At a random phase. A camera with an `fps` below its own passes on the first frame after each of its turns."""
    period_s, source = 1 / workload.per_second, workload.source
    gap_s = 1 / source.fps if source else period_s
    first = chance.random() * min(gap_s, seconds)
    for index in itertools.count():
        frame = index if gap_s >= period_s else math.ceil(((index + turn) * period_s - first) / gap_s)
        if (at := first + frame * gap_s + chance.random() * min(_JITTER_S, gap_s)) >= seconds:
            return
        yield at


class ModelledClient:
    def __init__(self, simulation: Simulation, workload: Workload, delay_s: float, count: Count) -> None:
        """`delay_s` passes before admission sees a request."""
        self._simulation, self._workload, self._delay_s, self._count = simulation, workload, delay_s, count

    def send(self, times: Iterator[float]) -> None:
        if (arrived := next(times, None)) is not None:
            self._simulation.at(arrived + self._delay_s, partial(self._step, times), arrived)

    def _step(self, times: Iterator[float], arrived: float) -> None:
        self.send(times)
        self._arrive(arrived)

    def _arrive(self, arrived: float) -> None:
        self._simulation.offer(self._workload.route, arrived, "", self._end)

    def _end(self, request: ModelledRequest) -> None:
        spec, now, crops = request.spec, self._simulation.now, sum(request.crops.values())
        if request.is_answered and now <= spec.deadline:
            self._count(spec.arrived, now - spec.arrived, 1 - request.left_out / max(1, crops))
        else:
            self._count(spec.arrived, None, 0.0)


class ModelledCamera(ModelledClient):
    """As the server's `Camera`, it keeps only its newest frame."""

    def __init__(
        self, simulation: Simulation, workload: Workload, delay_s: float, count: Count, name: str, pacer: Pacer
    ) -> None:
        super().__init__(simulation, workload, delay_s, count)
        self._name, self._pacer = name, pacer
        self._waiting: float | None = None
        self._work_s = 0.0
        simulation.expect(name, workload.route, 1 / workload.per_second)

    def _arrive(self, arrived: float) -> None:
        self._pacer.note_frame(arrived, 1 / self._workload.per_second)
        if self._waiting is not None:
            self._count(self._waiting, None, 0.0)
        self._waiting = arrived
        self._offer_waiting(0.0)

    def _offer_waiting(self, work_s: float) -> None:
        if self._waiting is None or not self._pacer.has_room:
            return
        arrived, self._waiting, now, route = self._waiting, None, self._simulation.now, self._workload.route
        if now + work_s > arrived + route.deadline_s or self._pacer.must_yield(now):
            self._count(arrived, None, 0.0)
        else:
            self._pacer.offered()
            self._simulation.offer(route, arrived, self._name, partial(self._take_result, now))

    def _take_result(self, offered: float, request: ModelledRequest) -> None:
        now = self._simulation.now
        if request.is_answered:
            self._work_s = request.host_s + request.run_s
            self._pacer.answered(now, now - offered, max(0.0, now - offered - self._work_s), request.run_s)
        else:
            self._pacer.refused(now)
        self._end(request)
        self._offer_waiting(self._work_s)
