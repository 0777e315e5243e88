"""The energy of one run: the module's power while a model runs back to back, less its idle power."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from service.tools.profiler.executors import LoadedReplica
from service.tools.profiler.intervals import rounded
from service.tools.profiler.trials import Trial, TrialRunner

LEAST_RISE = 1.02  # over the idle power; the monitor's steps are about half of that


@dataclass(frozen=True)
class PowerReadings:
    """Empty where the rails cannot be read."""

    idle_w: float | None = None
    power_w: dict[LoadedReplica, float] = field(default_factory=dict)
    energy_mj: dict[LoadedReplica, float] = field(default_factory=dict)


def meter_power(
    runner: TrialRunner,
    replicas: Sequence[LoadedReplica],
    read: Callable[[], float | None],
    seconds: float,
    announce: Callable[[Trial], None],
) -> PowerReadings:
    idle_w, _ = runner.meter(Trial(), seconds, read)
    if not idle_w:
        return PowerReadings()
    readings = PowerReadings(rounded(idle_w))
    for replica in replicas:
        announce(trial := Trial((replica,)))
        watts, result = runner.meter(trial, max(seconds, trial.shortest_s), read)
        runs = result.runs[replica]
        if watts and runs and not replica.stand_in:
            readings.power_w[replica] = rounded(watts)
            if watts > LEAST_RISE * idle_w:
                each_s = (runs[-1].ended - runs[0].started) / len(runs)
                readings.energy_mj[replica] = rounded(1000 * (watts - idle_w) * each_s)
    return readings
