import pytest

from service.config.schema import MEGABYTE
from service.runtime.budget import MemoryBudget, MemoryClaim
from service.runtime.errors import RequestError


@pytest.fixture
def budget():
    budget = MemoryBudget(10)
    yield budget
    budget.pool.close()


def holding(budget, priority, megabytes):
    claim = MemoryClaim(budget, priority)
    claim.hold(megabytes * MEGABYTE)
    return claim


def test_only_as_many_images_count_as_can_be_decoded_at_once(budget):
    claims = [MemoryClaim(budget, 2) for _ in range(5)]
    for claim, megabytes in zip(claims, (3, 1, 4, 3, 2), strict=True):
        claim.hold_decoded(megabytes * MEGABYTE, "lane", at_once=2)
    held = [budget.held]
    for claim in claims:
        claim.end_decoding()
        held.append(budget.held)
    assert held == [each * MEGABYTE for each in (7, 7, 7, 5, 2, 0)]


def test_the_lowest_and_newest_give_way_and_equals_do_not(budget):
    claims, displaced = [holding(budget, priority, 2) for priority in (3, 2, 3, 2, 1)], []
    for number, claim in enumerate(claims):
        claim.on_give_way = lambda _, number=number: displaced.append(number)
    holding(budget, 1, 5)
    assert (displaced, budget.held) == ([2, 0, 3], 9 * MEGABYTE)
    for refused in (lambda: holding(budget, 2, 2), lambda: claims[0].hold(1)):
        with pytest.raises(RequestError) as raised:
            refused()
        assert raised.value.code == "memory"


def test_a_buffer_is_not_reused_while_a_lane_has_it(budget):
    claim = MemoryClaim(budget, 2)
    offset, _ = claim.share(b"pixels")
    give_back = claim.lend()
    claim.release()
    assert MemoryClaim(budget, 2).share(b"others")[0] != offset
    give_back()
    assert MemoryClaim(budget, 2).share(b"others")[0] == offset


def test_a_borrowed_buffer_is_shared_in_place_and_given_back_after_the_last_lane():
    budget, returned = MemoryBudget(1), []
    buffer, claim = budget.pool.acquire(100), MemoryClaim(budget, 1)
    claim.borrow(buffer, lambda: returned.append(buffer))
    assert claim.share(buffer.view[10:30]) == (buffer.offset + 10, 20)
    lane_lets_go = claim.lend()
    claim.release()
    assert returned == []
    lane_lets_go()
    assert returned == [buffer]
