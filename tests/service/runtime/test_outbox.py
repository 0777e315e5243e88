import pytest

from service.lanes.messages import Grant, Revoke, SubmitJob
from service.runtime.outbox import Outbox


class Writes(list):
    def send(self, *messages):
        self.append(list(messages))


def job(id, *, permitted):
    return SubmitJob(id, "a", (), b"", 1, 0.0, is_permitted=permitted)


@pytest.fixture
def lanes():
    return {"dla:0": Writes(), "gpu:0": Writes()}


def test_the_grant_of_a_permitted_job_waits_for_the_next_write_and_any_other_does_not(lanes):
    outbox = Outbox(lanes)
    strict, first, second = job(1, permitted=False), job(2, permitted=True), job(3, permitted=True)
    for step, argument in ((outbox.submit, strict), (outbox.submit, first), (outbox.grant, 1), (outbox.grant, 2)):
        step("dla:0", argument)
        outbox.send()
    assert lanes == {"dla:0": [[strict], [first], [Grant(1)]], "gpu:0": []}
    outbox.submit("dla:0", second)
    outbox.send()
    assert lanes["dla:0"][3:] == [[Grant(2), second]]


def test_revoking_reaches_each_lane_with_permits_once_behind_the_grants_that_waited(lanes):
    outbox = Outbox(lanes)
    for id in (1, 2):
        outbox.submit("dla:0", job(id, permitted=True))
    outbox.send()
    outbox.grant("dla:0", 1)
    for _ in range(2):
        outbox.revoke()
        outbox.send()
    outbox.grant("dla:0", 2)
    outbox.send()
    assert lanes["dla:0"][1:] == [[Grant(1), Revoke()], [Grant(2)]]
    assert lanes["gpu:0"] == []


def test_a_job_that_is_not_permitted_revokes_the_permits_of_other_lanes(lanes):
    outbox = Outbox(lanes)
    easy, strict = job(1, permitted=True), job(2, permitted=False)
    outbox.submit("dla:0", easy)
    outbox.submit("gpu:0", strict)
    outbox.send()
    assert lanes == {"dla:0": [[easy, Revoke()]], "gpu:0": [[strict]]}
