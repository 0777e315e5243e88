"""Turns and the pacer, on a clock of the test's own."""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from service.cameras.pacer import Pacer, PacerGroup
from service.cameras.turns import Turns, spread


def taken(turns, source_fps, seconds=20, jitter_s=0.0, start=1000.0):
    rng = random.Random(1)
    frames = range(round(seconds * source_fps))
    return [number for number in frames if turns.takes(start + number / source_fps + rng.uniform(0, jitter_s))]


@pytest.mark.parametrize(("source_fps", "fps"), [(30, 15), (30, 10), (25, 10), (30, 29), (15, 0.5), (60, 1)])
def test_turns_keep_to_their_rate(source_fps, fps):
    assert len(taken(Turns(1 / fps), source_fps, 60, jitter_s=0.01)) == pytest.approx(60 * fps, abs=3, rel=0.01)


@pytest.mark.parametrize(("source_fps", "fps"), [(15, 15), (15.2, 15), (10, 15), (30, None)])
def test_a_source_that_is_no_faster_loses_no_frame_to_its_jitter(source_fps, fps):
    frames = taken(Turns(1 / fps if fps else 0.0), source_fps, jitter_s=0.02)
    assert set(frames) >= set(range(5, round(20 * source_fps)))


def test_jitter_seldom_moves_a_frame_to_another_turn():
    uneven = []
    for start in range(20):
        frames = taken(Turns(1 / 10), 30, jitter_s=0.012, start=1000 + start / 600)[3:]
        uneven += [later - earlier != 3 for earlier, later in itertools.pairwise(frames)]
    assert sum(uneven) < 0.02 * len(uneven)  # 12% by the times of arrival themselves


def test_the_rate_holds_after_a_break():
    turns = Turns(1 / 15)
    taken(turns, 30, 5)
    assert len(taken(turns, 30, 4, start=1100.0)) == pytest.approx(60, abs=2)


def test_cameras_in_step_take_different_frames():
    phases = spread(dict.fromkeys("abc", 0.1))
    counts = Counter(frame for phase in phases.values() for frame in taken(Turns(0.1, phase), 30, start=1000.01))
    assert {counts[frame] for frame in range(3, 600)} == {1}


def test_cameras_of_different_rates_do_not_all_begin_together():
    assert spread({"a": 0.1, "b": 0.2, "c": 0.1}) == {"a": 0.0, "c": 0.5, "b": 0.5}


@dataclass
class Played:
    fps: float
    phase: float
    deadline_s: float = 0.1
    priority: int = 2
    lane: str = "gpu"
    begins: float = 0.0
    stalled: tuple[float, float] = (0.0, 0.0)  # its frames in this time are refused, whatever the load
    waiting: float | None = None
    results: list[tuple[float, float]] = field(default_factory=list)  # when, and how old

    def rate(self, since=20, until=60):
        return sum(since <= at < until for at, _ in self.results) / (until - since)


def play(cameras, run_s, *, host_s=0.0, yields=True, seconds=60):
    """Each lane takes what it can finish in time, in the order of arrival."""
    group, free_at, order = PacerGroup(), Counter(), itertools.count()
    events = []
    for camera in cameras:
        (pacer := Pacer(group)).configure(camera.priority, [camera.lane])
        times = (camera.begins + (number + camera.phase) / camera.fps for number in range(int(seconds * camera.fps)))
        events += [(at, next(order), camera, pacer, None) for at in times]
    heapq.heapify(events)
    while events:
        now, _, camera, pacer, result = heapq.heappop(events)
        if result is None:
            pacer.note_frame(now, 1 / camera.fps)
            camera.waiting = now
        else:
            arrived, offered = result
            pacer.answered(now, now - offered, now - offered - run_s - host_s, run_s)
            camera.results.append((now, now - arrived))
        if camera.waiting is not None and pacer.has_room:
            arrived, camera.waiting = camera.waiting, None
            if (result and now + run_s + host_s > arrived + camera.deadline_s) or (yields and pacer.must_yield(now)):
                continue
            pacer.offered()
            end = max(now, free_at[camera.lane]) + run_s
            if end + host_s > arrived + camera.deadline_s or camera.stalled[0] <= now < camera.stalled[1]:
                pacer.refused(now)
            else:
                free_at[camera.lane] = end
                heapq.heappush(events, (end + host_s, next(order), camera, pacer, (arrived, now)))
    return [camera.rate() for camera in cameras]


@pytest.mark.parametrize("run_s", [1 / 30, 1 / 45, 0.0173])
@pytest.mark.parametrize("phases", [[0] * 6, [0, 0.05, 0.1, 0.15, 0.2, 0.6], [number / 6 for number in range(6)]])
def test_under_overload_cameras_lose_frames_evenly_and_the_device_stays_busy(phases, run_s):
    rates = play([Played(15, phase) for phase in phases], run_s)
    assert min(rates) > 0.93 * max(rates)
    assert sum(rates) > 0.9 / run_s


def test_admission_alone_would_starve_some_of_them():
    rates = play([Played(15, phase) for phase in (0, 0.05, 0.1, 0.15, 0.2, 0.6)], 1 / 30, yields=False)
    assert min(rates) < 0.1 * max(rates)


def test_a_slow_camera_keeps_its_frames_while_the_fast_ones_lose():
    slow, *fast = play([Played(1, 0.3), *(Played(30, number / 4) for number in range(4))], 1 / 30)
    assert slow > 0.9 and min(fast) > 6.5


def test_cameras_that_fit_lose_nothing_though_their_frames_overlap():
    assert play([Played(30, 0), Played(30, 0)], 0.012, host_s=0.05) == pytest.approx([30, 30], abs=0.1)


@pytest.mark.parametrize(("fps", "lost"), [(15, 2), (15, 5), (1, 1)])
def test_a_brief_stall_of_one_camera_costs_the_others_no_frame(fps, lost):
    *others, stalled = *(Played(15, number / 1000) for number in range(15)), Played(fps, 0.015)
    stalled.stalled = 30, 30 + lost / fps
    play([*others, stalled], 0.002, host_s=0.011)
    assert len(stalled.results) == 60 * fps - lost
    assert [len(each.results) for each in others] == [900] * 15


def test_with_a_slow_model_and_a_long_deadline_no_frame_waits_behind_another():
    camera = Played(30, 0, deadline_s=60)
    assert play([camera], 0.1) == pytest.approx([10], abs=0.1)
    assert max(age for _, age in camera.results[5:]) < 0.1 + 1 / 30 + 1e-6


def test_a_camera_whose_deadline_cannot_be_met_holds_no_other_back():
    assert play([Played(15, 0), Played(15, 0.1, deadline_s=0.005)], 0.02)[0] > 14.3


def test_only_cameras_of_one_priority_on_one_lane_yield_to_each_other():
    crowd = [Played(15, number / 6) for number in range(6)]
    assert play([Played(15, 0.2, lane="dla:0"), *crowd], 1 / 30)[0] == pytest.approx(15, abs=0.1)
    crowd = [Played(15, number / 6) for number in range(6)]
    assert play([Played(15, 0.2, deadline_s=1, priority=1), *crowd], 1 / 30)[0] > 9


def test_a_newcomer_gets_its_share_and_no_more():
    cameras = [*(Played(15, number / 5) for number in range(5)), Played(15, 0.5, begins=30)]
    play(cameras, 1 / 30)
    assert [each.rate(30, 34) for each in cameras] == pytest.approx([5] * 6, abs=1)
