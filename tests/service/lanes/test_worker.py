"""The lane's threads around a fake engine, a fake clock and a decoder that waits until it is told to end."""

import itertools
import math
import os
import queue
import select
import socket
import threading
from collections import defaultdict, namedtuple
from unittest.mock import Mock, patch

import pytest

from engines.core.errors import InputError, ModelError
from engines.core.payloads import EncodedImage, Options
from service.lanes.handles import SharedPayloads, crops_of, handle_of, pack_options
from service.lanes.messages import Done, Drop, Grant, Rejected, Released, Revoke, Skipped, Starved, Stop, SubmitJob
from service.lanes.models import LoadedModel
from service.lanes.progress import FINISHED, JOINED, PREPARED, QUEUED, STARTED, ProgressReader, ProgressWriter
from service.lanes.worker import Worker
from service.processes.channel import Channel, MessageDecoder
from service.processes.shared_memory import SharedPool

RUN_S = 0.02

Event = namedtuple("Event", "at kind id seconds")


def kind_of(news):
    return news.kind if type(news) is Event else type(news)


class FakeLane:
    """The processor and the engine. A payload that starts with `slow` stays in the decoder until it is let go."""

    queue_depth, driver_queue = 2, "the first"

    def __init__(self, decoders, max_batch=1):
        self.max_batch = max_batch
        self.now = 100.0
        self.runs = queue.Queue()  # what each `wait` does: seconds to take, or an error to raise
        self.is_in_driver = threading.Event()
        self.decoding = defaultdict(threading.Event)
        self.may_end = defaultdict(threading.Event)
        self.offered, self.submitted, self.errors, self.heard = [], [], {}, []
        self.wake_ups, self.finished_by_device = 0, []
        self.model = LoadedModel(
            None, self, self, [[None] for _ in range(4 * max_batch)], run_s=RUN_S, max_batch=max_batch
        )
        self.other_engine = Mock(queue_depth=2, driver_queue=self.driver_queue, submit=self.submit, wait=self.wait)
        models = {"a": self.model, "b": LoadedModel(None, self, self.other_engine, [[None], [None]], run_s=RUN_S)}
        self.watchdog = Mock()
        self._pool = SharedPool()
        self._sockets = ours, theirs = socket.socketpair()
        ours.settimeout(60)
        self.front = Channel(ours)
        self._progress = ProgressReader()
        ways = Channel(theirs), ProgressWriter(self._progress.writing_fd), SharedPayloads(self._pool.fd)
        worker = Worker(models, *ways, self.watchdog, decoders, lambda: self.now)
        self._decoder = MessageDecoder()
        self._thread = threading.Thread(target=worker.run, daemon=True)
        self._thread.start()

    def prepare(self, payload):
        name = bytes(payload.data).decode()
        self.decoding[name].set()
        if name.startswith("slow"):
            assert self.may_end[name].wait(60)
        if name in self.errors:
            raise self.errors[name]
        return name

    def load(self, prepared, slot, options):
        slot[0] = prepared

    def finish(self, prepared, slot, options):
        self.finished_by_device.append(threading.current_thread() is self._thread)
        return slot[0]

    def submit(self, slot):
        self.submitted.append(slot[0])

    def submit_batch(self, slots):
        self.submitted.append([slot[0] for slot in slots])

    def wait(self, slot):
        self.is_in_driver.set()
        if isinstance(run := self.runs.get(timeout=60), Exception):
            raise run
        self.now += run

    def offer(self, id, name, *more, priority=2, deadline=math.inf, conf=0.25, permitted=False, due=math.inf):
        """A name with `crop` in it is sent as a pipeline's crop, and one with `other` to the other engine."""
        self.decoding[name], self.may_end[name]  # made here, so that two threads never both make them
        self.offered.append(id)
        buffer = self._pool.acquire(len(name))
        buffer.view[:] = name.encode()
        handle = handle_of(EncodedImage(buffer.view), buffer.region_of)
        if "crop" in name:
            handle = crops_of((*handle, 1, 1, "rgb"), [(0, 0, 1, 1)])
        model, options = "b" if "other" in name else "a", pack_options(Options(conf))
        self.front.send(SubmitJob(id, model, handle, options, priority, deadline, False, permitted, due), *more)

    def run(self, id, name, *runs, **options):
        for run in runs:
            self.runs.put(run)
        self.offer(id, name, Grant(id), **options)

    def hear(self, kind, id):
        return self.hear_any((kind,), id)

    def hear_any(self, kinds, id):
        while not (found := [each for each in self.heard if kind_of(each) in kinds and each.id == id]):
            readable = select.select([self._sockets[0], self._progress.fd], [], [], 60)[0]
            assert readable
            said = list(self._decoder.feed(self._sockets[0].recv(1 << 16))) if self._sockets[0] in readable else []
            self.wake_ups += len(said)
            self.heard += [*map(Event._make, self._progress.read()), *(m for m in said if type(m) is not Starved)]
        return found[0]

    def story(self, id):
        return [kind_of(each) for each in self.heard if each.id == id]

    def close(self):
        for event in self.may_end.values():
            event.set()
        for id in self.offered:  # a lane that is stopped finishes no more jobs, and their slots would look lost
            self.hear_any((Done, Rejected, Skipped), id)
        self.front.send(Stop())
        self._thread.join(60)
        assert len(self.model.free_slots) == 4 * self.max_batch
        os.close(self._pool.fd)
        self._progress.close()
        for each in self._sockets:
            each.close()


@pytest.fixture
def lane():
    lane = FakeLane(decoders=1)
    yield lane
    lane.close()


def test_a_job_is_reported_step_by_step_with_its_own_payload(lane):
    lane.run(1, "one", RUN_S)
    assert lane.hear(Done, 1).result == "one"
    assert lane.story(1) == [PREPARED, STARTED, FINISHED, Done]
    assert lane.hear(FINISHED, 1).seconds == pytest.approx(RUN_S)


def test_the_front_is_woken_once_for_a_job_and_once_more_if_the_device_waits_for_its_grant(lane):
    lane.run(1, "granted", RUN_S)
    lane.hear(Done, 1)
    assert lane.wake_ups == 1
    lane.offer(2, "waiting")
    assert lane.front.receive() == Starved(2)
    lane.hear(PREPARED, 2)
    lane.front.send(Drop(2))
    lane.hear(Skipped, 2)


def test_jobs_run_in_the_order_of_their_grants_and_never_without_one(lane):
    for id, name in enumerate(("a", "b", "c")):
        lane.offer(id, name)
        lane.hear(PREPARED, id)
    for id in (2, 0):
        lane.runs.put(RUN_S)
        lane.front.send(Grant(id))
        lane.hear(Done, id)
    lane.front.send(Drop(1))
    lane.hear(Skipped, 1)
    assert lane.submitted == ["c", "a"]


def test_permitted_jobs_run_with_no_grant_and_wake_the_front_once_each(lane):
    for id in range(12):
        lane.offer(id, f"job {id}", permitted=True)
    for id in range(12):
        lane.runs.put(RUN_S)
        lane.hear(Done, id)
    assert lane.submitted == [f"job {id}" for id in range(12)]
    assert lane.wake_ups == 12


def test_a_grant_that_comes_after_the_lanes_own_changes_nothing(lane):
    for id in range(4):
        lane.offer(id, f"job {id}", permitted=True)
    lane.hear(PREPARED, 3)
    lane.front.send(*map(Grant, range(4)))
    for id in range(4):
        lane.runs.put(RUN_S)
        lane.hear(Done, id)
    assert lane.submitted == [f"job {id}" for id in range(4)]


def test_a_job_whose_permit_is_revoked_waits_for_its_grant(lane):
    lane.offer(1, "slow", permitted=True)
    lane.offer(2, "sign", Revoke(), Drop(2))
    lane.hear(Skipped, 2)
    lane.may_end["slow"].set()
    assert lane.front.receive() == Starved(1)
    lane.front.send(Drop(1))
    lane.hear(Skipped, 1)
    assert lane.submitted == []


def test_an_urgent_job_waits_for_three_permitted_ones_at_most(lane):
    lane.model.run_s = 1000  # so that the device's thread queues a second job
    lane.offer(0, "slow", permitted=True)  # a device that knew of no second job would only wait for the first
    for id in range(1, 6):
        lane.offer(id, f"job {id}", permitted=True)
    lane.offer(9, "sign", Drop(9))
    lane.hear(Skipped, 9)
    lane.may_end["slow"].set()
    lane.hear(QUEUED, 1)
    lane.hear(PREPARED, 5)
    lane.run(6, "urgent", priority=1)
    lane.hear(PREPARED, 6)
    for _ in range(7):
        lane.runs.put(RUN_S)
    lane.hear(Done, 5)
    assert lane.submitted == ["slow", "job 1", "job 2", "urgent", "job 3", "job 4", "job 5"]


def test_only_the_most_urgent_of_a_deep_queue_are_decoded_before_their_grant(lane):
    for id in range(8):
        lane.offer(id, f"job {id}")
    lane.offer(8, "urgent", priority=1)
    lane.hear(PREPARED, 8)
    lane.runs.put(RUN_S)
    lane.front.send(Grant(7))
    lane.hear(Done, 7)
    assert [lane.decoding[f"job {id}"].is_set() for id in (5, 6)] == [False, False]
    lane.front.send(Drop(8), Drop(0))
    lane.hear(PREPARED, 5)
    lane.front.send(*map(Drop, range(1, 7)))
    lane.hear(Skipped, 6)


def test_the_devices_thread_finishes_a_job_only_if_the_last_like_it_was_quick(lane):
    def run(id, conf, prepare_s):
        lane.run(id, f"slow {id}", RUN_S, conf=conf)
        assert lane.decoding[f"slow {id}"].wait(60)
        lane.now += prepare_s
        lane.may_end[f"slow {id}"].set()
        lane.hear(Done, id)

    for id, case in enumerate([(0.25, 100), (0.25, 100), (0.001, 100), (0.001, 0)]):
        run(id, *case)
    assert lane.finished_by_device == [False, True, False, False]


def test_a_job_past_its_deadline_never_reaches_the_device(lane):
    lane.run(1, "late", deadline=lane.now - 1)
    assert not lane.hear(Skipped, 1).still_read
    assert lane.submitted == []


@pytest.mark.parametrize("error", [None, InputError("It is cut.", "damaged_image")])
def test_a_job_dropped_in_the_decoder_keeps_its_memory_until_the_decoder_has_done(lane, error):
    lane.errors = {"slow": error} if error else {}
    lane.run(7, "slow")
    assert lane.decoding["slow"].wait(60)
    lane.front.send(Drop(7))
    assert lane.hear(Skipped, 7).still_read
    lane.now += 3
    lane.may_end["slow"].set()
    lane.hear(Released, 7)
    assert lane.story(7) == ([Skipped, Released] if error else [Skipped, PREPARED, Released])
    assert error or lane.hear(PREPARED, 7).seconds == 3


def test_lower_priority_in_the_decoders_keeps_only_its_equals_waiting(lane):
    for id, priority in enumerate((3, 2)):
        lane.offer(id, f"slow {priority}", priority=priority)
        assert lane.decoding[f"slow {priority}"].wait(60)
    lane.offer(2, "equal", priority=2)
    lane.run(3, "urgent", RUN_S, priority=1)
    lane.hear(Done, 3)
    assert not lane.decoding["equal"].is_set()
    lane.may_end["slow 2"].set()
    lane.hear(PREPARED, 2)
    lane.front.send(Drop(0), Drop(1), Drop(2))
    lane.hear(Skipped, 2)


def test_a_later_stage_waits_for_no_new_image_but_for_other_later_stages(lane):
    lane.offer(0, "slow image", priority=1)
    assert lane.decoding["slow image"].wait(60)
    lane.offer(1, "slow crop")
    assert lane.decoding["slow crop"].wait(60)
    lane.offer(2, "equal crop")
    lane.offer(3, "equal image")
    lane.may_end["slow image"].set()
    lane.run(4, "urgent", RUN_S, priority=1)
    lane.hear(Done, 4)
    assert not lane.decoding["equal crop"].is_set() and not lane.decoding["equal image"].is_set()
    lane.may_end["slow crop"].set()
    lane.hear(PREPARED, 2)
    lane.hear(PREPARED, 3)
    lane.front.send(*map(Drop, range(4)))
    lane.hear(Skipped, 3)


def test_the_images_and_crops_of_three_priorities_leave_a_thread_for_a_higher_one(lane):
    for id, (priority, kind) in enumerate(itertools.product((4, 3, 2), ("image", "crop"))):
        lane.offer(id, name := f"slow {kind} {priority}", priority=priority)
        assert lane.decoding[name].wait(60)
    lane.run(6, "urgent", RUN_S, priority=1)
    lane.hear(Done, 6)
    lane.front.send(*map(Drop, range(6)))
    lane.hear(Skipped, 5)


def test_a_job_behind_another_is_announced_before_the_driver_gets_it(lane):
    lane.model.run_s = 1000  # so that the device's thread waits for the second job
    lane.offer(2, "second")
    lane.hear(PREPARED, 2)
    lane.run(1, "first")
    lane.hear(STARTED, 1)
    lane.front.send(Grant(2))
    lane.hear(QUEUED, 2)
    lane.runs.put(RUN_S)
    lane.runs.put(RUN_S)
    lane.hear(Done, 1)
    lane.hear(Done, 2)
    assert lane.story(2) == [PREPARED, QUEUED, STARTED, FINISHED, Done]
    assert lane.hear(STARTED, 2).at == lane.hear(FINISHED, 1).at


@pytest.mark.parametrize(("driver_queue", "is_queued"), [("the first", True), ("its own", False)])
def test_a_job_is_queued_behind_another_engines_only_where_the_driver_keeps_their_order(lane, driver_queue, is_queued):
    lane.other_engine.driver_queue = driver_queue
    lane.offer(1, "first")
    lane.offer(2, "other")
    lane.offer(3, "sign")  # one decoder takes them in turn
    lane.hear(PREPARED, 3)
    lane.front.send(Drop(3), Grant(1), Grant(2))
    assert lane.is_in_driver.wait(60)
    assert lane.submitted == (["first", "other"] if is_queued else ["first"])
    lane.runs.put(RUN_S)
    lane.runs.put(RUN_S)
    assert [lane.hear(Done, id).result for id in (1, 2)] == ["first", "other"]


def test_one_stall_changes_no_estimate_and_a_lasting_change_does(lane):
    def limits(first, runs):
        lane.watchdog.reset_mock()
        for id, run_s in enumerate(runs, first):
            lane.run(id, "frame", run_s)
            lane.hear(Done, id)
        return [call.args[0] for call in lane.watchdog.device_started.call_args_list]

    assert limits(0, [RUN_S, 0.05, 0.00128, *[RUN_S] * 15]) == pytest.approx([RUN_S] * 18)
    assert limits(100, [2 * RUN_S] * 13)[-1] == pytest.approx(2 * RUN_S)


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (InputError("No such index.", "bad_tensor"), InputError),
        (MemoryError(), MemoryError),
        (ModelError("It failed."), type(None)),
    ],
)
def test_a_failure_says_whose_it_is_and_the_lane_goes_on(lane, caplog, error, told):
    lane.errors["bad"] = error
    lane.run(1, "bad")
    lane.run(2, "good", error)
    assert [type(lane.hear(Rejected, id).error) for id in (1, 2)] == [told, told]
    assert len(caplog.records) == (0 if told is InputError else 2)
    lane.run(3, "good", RUN_S)
    assert lane.hear(Done, 3).result == "good"


@pytest.fixture
def batching():
    lane = FakeLane(decoders=1, max_batch=3)
    yield lane
    lane.close()


def wait_together(lane, *jobs):
    """They become ready while a first job has the device, each with its own settings."""
    lane.run(0, "first")
    assert lane.is_in_driver.wait(60)
    for id, settings in enumerate(jobs, 1):
        lane.offer(id, f"job {id}", **settings)
    lane.offer(99, "sign")  # one decoder takes them in turn
    lane.hear(PREPARED, 99)
    lane.front.send(Drop(99))
    lane.hear(Skipped, 99)
    for _ in range(len(jobs) + 1):
        lane.runs.put(RUN_S)


def test_jobs_that_wait_together_run_as_one_batch_and_each_has_its_own_answer(batching):
    wait_together(batching, *[{"permitted": True}] * 4)
    assert [batching.hear(Done, id).result for id in range(1, 5)] == [f"job {id}" for id in range(1, 5)]
    assert batching.submitted == ["first", ["job 1", "job 2", "job 3"], "job 4"]
    assert batching.story(2) == [PREPARED, JOINED, FINISHED, Done]


def test_a_job_without_a_grant_or_a_permit_joins_no_batch(batching):
    wait_together(batching, {"permitted": True}, {}, {"permitted": True})
    batching.hear(Done, 3)
    assert batching.submitted == ["first", ["job 1", "job 3"]]
    batching.front.send(Drop(2))
    batching.hear(Skipped, 2)


def test_a_batch_grows_only_while_all_its_jobs_are_on_time(batching):
    room_for_two = batching.now + 3.5 * RUN_S
    wait_together(batching, {"permitted": True, "due": room_for_two}, {"permitted": True}, {"permitted": True})
    batching.hear(Done, 3)
    assert batching.submitted == ["first", ["job 1", "job 2"], "job 3"]


def test_a_failed_batch_fails_each_of_its_jobs_and_frees_their_slots(batching):
    with patch.object(batching.runs, "put"):
        wait_together(batching, *[{"permitted": True}] * 2)
    for run in (RUN_S, MemoryError()):
        batching.runs.put(run)
    assert [type(batching.hear(Rejected, id).error) for id in (1, 2)] == [MemoryError] * 2
