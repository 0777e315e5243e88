"""How long a job keeps its device."""

from typing import Final


class RunTime:
    """For one number of inputs on one replica, with nothing else running. Its `ReplicaCost` keeps it up to date."""

    typical_s: float = 0.0  # with the handover
    handover_s: float = 0.0
    device_s: float = 0.0
    least_s: float = 0.0  # with less time left, starting is pointless
    run_variance: float = 0.0
    variance: float = 0.0
    doubt_s: float = 0.0  # an error that all its runs share

    def __init__(self, inputs: int, count: int) -> None:
        self.inputs = inputs
        self.count = count  # of the runs that so many inputs take


NO_RUN: Final = RunTime(0, 0)  # of a job whose input is counted in another's run
