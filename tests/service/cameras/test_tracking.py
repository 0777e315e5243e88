"""Tracks, and what is remembered of their crops."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service.cameras.crop_memory import CropMemory
from service.cameras.tracking import ObjectTracker, detector_conf, without_strays
from service.cameras.tracking_motion import BoxMotion

CONF = 0.5


def box(x, score=0.9, class_id=0, side=100, **more):
    return {"box": [x, 0, x + side, side], "score": score, "class_id": class_id, **more}


def follow(frames, times=None):
    """Each frame's track numbers, at ten frames a second."""
    tracker = ObjectTracker()
    for index, detections in enumerate(frames):
        tracker.update(detections, times[index] if times else index / 10, CONF)
    return [[each.get("track_id") for each in detections] for detections in frames]


def test_an_object_is_numbered_at_its_second_sighting_and_a_flicker_never():
    frames = [[], [box(0), box(500)], [box(5)], [box(500), box(10)], []]
    assert follow(frames) == [[], [None, None], [1], [None, 1], []]


def test_those_of_the_first_frame_are_numbered_at_once_unless_they_are_barely_strong():
    assert follow([[box(0), box(200, CONF + 0.05), box(400)]]) == [[1, None, 2]]


@pytest.mark.parametrize("conf", [0.05, 0.25, 0.6, 0.95, 1])
def test_a_track_is_kept_as_easily_at_any_conf(conf):
    tracker, frames = ObjectTracker(), [[box(0, 1)], [box(45, conf)]]
    for at, detections in enumerate(frames):
        tracker.update(detections, at / 10, conf)
    assert frames[1][0]["track_id"] == 1


def test_the_tracks_box_is_steadier_than_the_detectors():
    frames = [[box(5 * (-1) ** frame)] for frame in range(20)]
    follow(frames)
    assert [abs(each["track_box"][0]) < 4 < abs(each["box"][0]) for (each,) in frames[5:]] == [True] * 15


def test_a_weak_detection_continues_a_track_and_starts_none():
    frames = [[box(0, 0.9 if frame < 2 else 0.2), box(500, 0.2)] for frame in range(20)]
    assert follow(frames)[1:] == [[1, None]] * 19
    assert without_strays(frames[0], CONF) == frames[0][:1] and without_strays(frames[-1], CONF) == frames[-1][:1]
    assert (detector_conf(CONF), detector_conf(0.01)) == (0.1, 0.01)


def test_a_strong_detection_goes_before_a_weak_one_that_fits_better():
    assert follow([[box(0)], [box(0)], [box(0, 0.2), box(40)]])[-1] == [None, 1]


def test_only_a_strong_detection_brings_a_lost_track_back():
    assert follow([[box(0)], [box(0)], [], [box(0, 0.2)], [box(0)]])[-2:] == [[None], [1]]


@pytest.mark.parametrize(("hidden", "number"), [(8, 1), (11, 2)])
def test_a_moving_object_keeps_its_number_if_hidden_for_under_a_second(hidden, number):
    assert follow([[] if 10 <= frame < 10 + hidden else [box(30 * frame)] for frame in range(25)])[-1] == [number]


def test_motion_is_by_the_clock_however_frames_are_skipped():
    """A jump of the leader's is as long as its lead, so by the count of frames the follower would get its number."""
    times = [0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.8, 0.85, 1.35, 1.4, 2.9]
    assert follow([[box(400 * at + 200), box(400 * at)] for at in times], times)[1:] == [[1, 2]] * 11


def test_nothing_is_the_same_object_after_a_long_outage():
    assert follow([[box(0)] for _ in range(4)], [0, 1, 60, 61]) == [[1], [1], [2], [2]]


def test_the_assignment_is_the_best_for_all_and_not_for_the_closest_pair():
    assert follow([[box(0), box(50)], [box(0), box(50)], [box(20), box(-40)]])[-1] == [2, 1]


@pytest.mark.parametrize(("shift", "number"), [(5, 1), (40, None)])
def test_a_track_changes_its_class_only_where_the_box_stays(shift, number):
    assert follow([[box(0)], [box(0)], [box(shift, class_id=7)]])[-1] == [number]


def test_the_motion_is_that_of_a_kalman_filter_with_whole_matrices():
    motion, state, covariance = BoxMotion(), np.array([10.0, 0]), np.diag([0.1**2, (300 / 160) ** 2])
    motion.add(np.full((1, 4), 10.0))
    for dt, seen in [(0.1, 12), (0.03, 15), (0.7, 31), (0.2, 30)]:
        step = np.array([[1, dt], [0, 1]])
        noise = np.diag([0.075 * dt, 0]) + 30 * (30 / 160) ** 2 * np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]])
        state, covariance = step @ state, step @ covariance @ step.T + noise
        gain = covariance[:, 0] / (covariance[0, 0] + 0.05**2)
        state, covariance = state + gain * (seen - state[0]), covariance - np.outer(gain, covariance[0])
        motion.predict(dt)
        motion.correct(np.array([0]), np.full((1, 4), seen))
        assert motion.boxes[0] == pytest.approx([state[0]] * 4)


BOXES = st.builds(box, st.integers(0, 99), st.sampled_from([0.2, 0.9]), st.integers(0, 1), st.sampled_from([0, 50, 99]))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.lists(BOXES, max_size=5), st.sampled_from([-0.1, 0, 0.1, 3, 1e6])), min_size=1))
def test_no_frame_has_a_number_twice_whatever_its_boxes_and_times(steps):
    frames, gaps = zip(*steps, strict=True)
    for numbers in follow(frames, np.cumsum(gaps).tolist()):
        given = [number for number in numbers if number is not None]
        assert len(set(given)) == len(given) and all(type(number) is int and number > 0 for number in given)


@pytest.mark.parametrize(("sequence", "mota"), [("TUD-Campus", 0.641), ("TUD-Stadtmitte", 0.725)])
def test_the_scores_on_mot15_are_the_documented_ones(shared_data, sequence, mota):
    from tests import mot15

    assert mot15.score(shared_data, sequence)["mota"] == pytest.approx(mota, abs=0.001)


def classify(memory, detections, at, left_out=()):
    """As a pipeline with the models `make` and `colour` does. A result says when it was made."""
    skips = memory.skips(detections, at)
    for index, detection in enumerate(detections):
        for model in {"make", "colour"} - {*skips.get(index, ()), *left_out}:
            detection.setdefault("crops", {})[model] = {"at": at}
    memory.fill(detections, at)
    return detections[0].get("crops")


@pytest.fixture
def memory():
    memory = CropMemory(["make", "colour"], CONF, refresh_s=1)
    assert classify(memory, [box(0, track_id=1)], 100) == {"make": {"at": 100}, "colour": {"at": 100}}
    return memory


def test_a_result_is_carried_with_its_age_until_it_is_due(memory):
    results = [classify(memory, [box(0, track_id=1)], at)["make"] for at in (100.25, 100.75, 101, 101.5)]
    assert results == [{"at": 100, "age_ms": 250}, {"at": 100, "age_ms": 750}, {"at": 101}, {"at": 101, "age_ms": 500}]


@pytest.mark.parametrize(
    "other", [box(0), box(0, track_id=2), box(0, class_id=3, track_id=1), box(0, side=130, track_id=1)]
)
def test_no_result_is_carried_to_another_track_or_class_or_to_a_box_that_has_grown(memory, other):
    assert classify(memory, [other], 100.5)["make"] == {"at": 100.5}


def test_a_crop_that_was_left_out_keeps_its_old_result_and_stays_due(memory):
    assert classify(memory, [box(0, track_id=1)], 102, left_out=["make"])["make"] == {"at": 100, "age_ms": 2000}
    crops = classify(memory, [box(0, track_id=1)], 102.5)
    assert crops == {"make": {"at": 102.5}, "colour": {"at": 102, "age_ms": 500}}


def test_a_weak_detection_is_never_cropped(memory):
    assert classify(memory, [box(0, 0.2)], 105) is None
    assert classify(memory, [box(0, 0.2, track_id=1)], 105)["make"] == {"at": 100, "age_ms": 5000}


def test_ended_tracks_are_forgotten_and_a_lasting_one_is_not(memory):
    for second in range(1, 200):
        crops = classify(memory, [box(0, 0.2, track_id=1), box(0, track_id=1 + second)], 100 + second)
    assert len(memory) <= 21 and crops["make"]["at"] == 100
