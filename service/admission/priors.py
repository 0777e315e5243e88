"""Slowdowns before any live timing: measured mixes first, then fitted curves, then a prior."""

import math
from collections.abc import Collection

import numpy as np

from service.admission.curve import Curve, fit_curve, prior_curve
from service.admission.interface import CostEstimates, Replica, SlowdownSource


class SlowdownPriors:
    def __init__(self, estimates: CostEstimates) -> None:
        self._estimates = estimates
        self._curves: dict[Replica, tuple[Curve, SlowdownSource]] = {}
        self._speeds: dict[Replica, tuple[list[float], list[float]]] = {}  # measured loads, relative speeds
        for replica in estimates.solo:
            self._fit(replica)

    def curve(self, victim: Replica) -> Curve:
        return self._curves[victim][0]

    def under_load(self, victim: Replica, outside_gbps: float) -> float:
        """The slowdown beside this much demand: between the victim's own measurements, else by the curve."""
        curve, own_gbps = self.curve(victim), self._estimates.solo[victim].demand_gbps
        if victim not in self._speeds:
            return curve.slowdown(own_gbps, outside_gbps)
        loads, speeds = self._speeds[victim]
        beyond = max(1.0, curve.slowdown(own_gbps, outside_gbps) / curve.slowdown(own_gbps, loads[-1]))
        return beyond / float(np.interp(outside_gbps, loads, speeds))

    def beside(
        self, victim: Replica, others: Collection[Replica], outside_gbps: float = 0.0
    ) -> tuple[float, SlowdownSource]:
        """The slowdown that `others` add to whatever the outside load does, and where the figure comes from."""
        pressure = sum(self.pressure_gbps(other) for other in others)
        by_curve = self.under_load(victim, pressure + outside_gbps) / self.under_load(victim, outside_gbps)
        measured = self._estimates.slowdowns.get((victim, frozenset(others)))
        if measured is None:
            pairs = [self._estimates.slowdowns.get((victim, frozenset([other]))) for other in others]
            if not any(pairs):
                return max(1.0, by_curve), self._curves[victim][1]
            if not all(pairs):
                each = math.prod(self.beside(victim, [other], outside_gbps)[0] for other in others)
                return each, self._curves[victim][1]
            measured = math.prod(max(1.0, pair) for pair in pairs if pair)
        # Outside load can push a pair over the knee. It may also put it on the plateau, but that is not relied on.
        return max(1.0, measured) * max(1.0, by_curve / self.under_load(victim, pressure)), "measured"

    def pressure_gbps(self, replica: Replica) -> float:
        """What a busy replica draws: the device's demand, and that of decoding and post-processing beside it."""
        solo = self._estimates.solo[replica]
        return solo.demand_gbps + solo.host_bytes / 1e9 / max(solo.run_s, solo.prepare_s + solo.finish_s, 1e-6)

    def _fit(self, replica: Replica) -> None:
        solo = self._estimates.solo
        kind = replica.device.partition(":")[0]
        known = [point for point in self._estimates.points if point.replica in solo and point.outside_gbps > 0]
        own = sorted((point for point in known if point.replica == replica), key=lambda point: point.outside_gbps)
        points = own or [point for point in known if point.replica.device.partition(":")[0] == kind]
        if not points:
            self._curves[replica] = prior_curve(self._estimates.peak_gbps), "prior"
            return
        curve = fit_curve(
            [solo[point.replica].demand_gbps for point in points],
            [point.outside_gbps for point in points],
            [point.slowdown for point in points],
        )
        self._curves[replica] = curve, "curve"
        if own:
            # More load never helps, so noise that says otherwise is averaged between the two monotone envelopes.
            speeds = np.minimum(1.0, [1 / point.slowdown for point in own])
            speeds = (np.minimum.accumulate(speeds) + np.maximum.accumulate(speeds[::-1])[::-1]) / 2
            self._speeds[replica] = [0.0, *(point.outside_gbps for point in own)], [1.0, *speeds.tolist()]
