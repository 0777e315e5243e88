"""Times an engine's batches."""

import statistics
import time
from collections.abc import Sequence

from engines.core.batch_figures import times_by_count
from engines.core.engine import Engine, Slot

MOST_ROUNDS = 7
LEAST_ROUNDS = 2


def time_batches(engine: Engine, seconds: float = 0.3) -> tuple[float, ...]:
    """A run's seconds for 1 to `max_batch` inputs, none less than the one before. Empty where that is one.

    The slots must be idle. They get the first one's inputs, which the model must be able to take.
    """
    if engine.max_batch == 1:
        return ()
    fill_slots(engine.slots[: engine.max_batch])
    timed: dict[int, list[float]] = {size: [] for size in run_sizes(engine)}
    end = time.monotonic() + seconds
    for done in range(MOST_ROUNDS):  # in rounds, so that a change of the clocks touches every size
        if done >= LEAST_ROUNDS and time.monotonic() > end:
            break
        for size, times in timed.items():
            began = time.monotonic()
            engine.submit_batch(engine.slots[:size])
            engine.wait(engine.slots[0])
            times.append(time.monotonic() - began)
    return times_by_count({size: statistics.median_low(times) for size, times in timed.items()})


def run_sizes(engine: Engine) -> tuple[int, ...]:
    """The sizes that the engine has runs of. It pads a batch to the next."""
    return getattr(engine, "batch_sizes", None) or tuple(range(1, engine.max_batch + 1))


def fill_slots(slots: Sequence[Slot]) -> None:
    """Gives them all the inputs of the first."""
    first, *others = slots
    for slot in others:
        slot.score_floor = first.score_floor
        for name, buffer in slot.inputs.items():
            buffer.memory[:], buffer.writers_note = first.inputs[name].memory, None
