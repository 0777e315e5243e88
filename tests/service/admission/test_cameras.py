"""Cameras whose periods the scheduler is told. Times are milliseconds."""

import pytest

from service.admission.interface import Admission
from service.admission.rhythms import Beat, told_rhythm
from tests.service.admission.harness import Harness, model

FRAME, LONG = model("frame", "gpu", 2, deadline=5, priority=1), model("long", "gpu", 10, deadline=200)


def frames_refused(periods, *, told, forgotten=False):
    """In 1.5 s, beside a flood of jobs that are too long to wait for. Also returns how many of those ran."""
    harness, running, refused, long_jobs = Harness(FRAME, LONG), None, 0, 0
    for source, period in periods.items() if told else ():
        harness.scheduler.expect(source, "frame", 1, period / 1e3)
        if forgotten:
            harness.scheduler.expect(source, "frame", 1, None)
    names = {}
    for ms in range(1500):
        if running and running[1] == ms:
            harness.scheduler.finished(running[0], harness.now, 0.002 if names[running[0]] == "frame" else 0.01)
            long_jobs, running = long_jobs + (names[running[0]] == "long"), None
        coming = [("frame", source) for source, period in periods.items() if ms % period == period % 7]
        for name, source in coming + [("long", "")] * (ms % 5 == 0 and ms > 10):
            if isinstance(harness.offer(name, source=source), Admission):
                names[harness.last_id] = name
                harness.scheduler.prepared(harness.last_id, harness.now, 0)
            else:
                refused += name == "frame"
        for job in harness.grants():
            harness.scheduler.started(job, harness.now)
            running = job, ms + (2 if names[job] == "frame" else 10)
        harness.wait(1)
    return refused, long_jobs


def test_lower_priority_runs_between_the_frames_of_cameras_of_unlike_rates():
    periods = {"gate": 33, "yard": 50, "door": 71}
    refused, long_jobs = frames_refused(periods, told=True)
    assert refused <= 1 and long_jobs > 60
    anonymous = frames_refused(periods, told=False)  # no rhythm can be guessed
    assert long_jobs > 1.3 * anonymous[1]
    assert frames_refused(periods, told=True, forgotten=True) == anonymous


def beat_with(*frames):
    beat = Beat("frame", 1, 0.040)
    for at in frames:
        beat.arrive(at / 1e3)
    return beat


@pytest.mark.parametrize(("now", "expected"), [(130, 160), (165, 160), (175, 200)])
def test_a_camera_keeps_its_phase_through_skipped_frames(now, expected):
    rhythm = told_rhythm([beat_with(0, 41, 120)], now / 1e3)
    assert rhythm.sources == [(pytest.approx(expected / 1e3), 0.040)]
    assert rhythm.jitter_s == pytest.approx(0.001)


def test_frames_that_do_not_keep_to_their_period_are_not_foreseen():
    assert told_rhythm([beat_with(0, 40, 80), beat_with(0, 55, 80)], 0.09) is None
