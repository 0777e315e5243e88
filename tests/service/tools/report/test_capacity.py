import pytest

from service.tools.report import capacity
from service.tools.report.figures import work_out
from service.tools.report.findings import profile_findings
from tests.service.tools.report.examples import pair, profile, replica

CAMERA = {"priority": 1, "rate_per_s": 120}


@pytest.fixture(autouse=True)
def one_short_row(monkeypatch):
    monkeypatch.setattr(capacity, "REQUESTS", 200)
    monkeypatch.setattr(capacity, "MOST_REQUESTS", 100)


def test_with_long_deadlines_the_rates_are_those_of_arithmetic():
    found = capacity.find_capacity(work_out(pair(first={**CAMERA, "deadline_ms": 1000}, second={"deadline_ms": 1000})))
    (row,) = found.rows
    assert (found.lead, row.lead_per_s) == ("yolo", 120)
    assert found.host_cores == pytest.approx(0.002 * (120 + row.total("contention")), abs=0.05)
    # yolo is busy for 120 x 5 ms, in which resnet takes 2.2 ms, and 2 ms for the rest; in turns, for 120 x 4 ms.
    free, turns = 600 / 2.2 + 400 / 2, 520 / 2
    for policy, limit in (("fifo", free), ("contention", free), ("turns", turns)):
        assert 0.85 * limit <= row.total(policy) <= 1.02 * limit, policy


def test_with_a_tight_deadline_contention_holds_more_than_the_baselines():
    figures = work_out(pair(first={**CAMERA, "deadline_ms": 6.4}))
    found = capacity.find_capacity(figures)
    (row,) = found.rows
    assert row.total("contention") > row.total("turns") > row.total("fifo")
    last = [*profile_findings(figures, found)][-1]
    assert last.basis == "simulated"
    assert f"120 a second and 99% of requests on time, resnet can hold {row.total('contention'):.0f} a" in last.text


def test_where_nothing_can_be_simulated_the_reason_is_given():
    assert capacity.find_capacity(work_out(profile([replica("a", "dla:0", 4, 9), replica("a", "gpu", 2, 9)]))) is None
    hopeless = capacity.find_capacity(work_out(pair(second={"deadline_ms": 3})))
    assert hopeless.rows == ()
    assert hopeless.reason == "No rate can be held: resnet needs 4.00 ms even alone, and its deadline is 3 ms."
    uneven = profile([replica("a", "gpu", 0.01, 9), replica("b", "cpu:0", 500, 9, deadline_ms=5000)])
    assert "differ too much" in capacity.find_capacity(work_out(uneven)).reason
