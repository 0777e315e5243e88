import asyncio
import time

import pytest

from service.runtime.errors import RequestError
from service.runtime.intake import Intake, RefusalPacer


def test_a_crowd_enters_by_priority_and_those_who_waited_too_long_are_refused():
    async def scenario():
        intake, entered = Intake(), []

        async def arrive(name, priority, deadline_s):
            try:
                if turn := intake.enter(priority, deadline_s):
                    await turn
                entered.append(name)
            except RequestError as error:
                entered.append(error.code)

        await asyncio.gather(*(arrive(number, 2, 600) for number in range(14)), arrive("", 2, 0), arrive("a", 1, 600))
        assert entered == [*range(8), "a", *range(8, 14), "deadline"]
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        assert intake.enter(2, 1) is None

    asyncio.run(scenario())


def holds(per_second, seconds):
    """Of refusals that each cost a millisecond."""
    count, held = 0, []
    pacer = RefusalPacer(lambda: count / 1000)
    for count in range(per_second * seconds):
        pacer.count_request(now := 10 + count / per_second)
        held.append(pacer.hold_s(2, now))
    return held, pacer.hold_s(1, now)


def test_refusals_wait_only_in_a_storm_and_only_those_of_its_priority():
    assert max(holds(200, 5)[0]) == 0
    in_a_storm, of_another = holds(900, 8)
    assert (in_a_storm[-1], of_another) == (pytest.approx(2, abs=0.01), 0)


def test_a_refusal_is_soon_forgotten():
    pacer = RefusalPacer()
    pacer.hold_s(2, time.monotonic() - 1)
    assert not pacer.has_lately_refused()
    pacer.hold_s(2, time.monotonic() + 600)
    assert pacer.has_lately_refused()
