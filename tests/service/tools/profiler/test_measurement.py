import numpy as np
import pytest

from service.admission.interface import Replica
from service.telemetry.board import Board
from service.tools.profiler import intervals
from service.tools.profiler.cpu_generator import CpuGenerator
from tests.service.tools.profiler.modelled_machine import Machine, overheating

PAIR = {"yolo@dla:0": (0.004, 30.0), "resnet@gpu": (0.002, 60.0)}
YOLO, RESNET = Replica("yolo", "dla:0"), Replica("resnet", "gpu")


def test_it_finds_the_slowdowns_in_both_directions_within_its_time():
    steps = []
    profile = Machine(PAIR).profile(rates={"resnet": 100}, progress=lambda done, _: steps.append(done))
    estimates = profile.estimates()
    assert estimates.slowdowns == {(YOLO, frozenset([RESNET])): 1.6, (RESNET, frozenset([YOLO])): 1.3}
    assert (estimates.solo[YOLO].run_s, estimates.solo[YOLO].prepare_s) == (0.004, 0.002)
    points = [(point.outside_gbps, point.slowdown) for point in estimates.points if point.replica == YOLO]
    assert points == [(10, 1.1), (20, 1.2), (30, 1.3), (40, 1.4)]
    assert [entry.rate_per_s for entry in profile.replicas] == [30, 100]
    assert profile.replicas[1].paced.runs == pytest.approx(profile.replicas[1].alone.runs / 5, rel=0.15)
    assert profile.seconds == pytest.approx(20, abs=0.2)
    assert steps == sorted(steps) and steps[-1] == 1


def test_the_control_keeps_shared_cores_from_being_blamed_on_dram():
    profile = Machine(PAIR, core_sharing=1.5).profile()
    assert [control.slowdown.value for control in profile.controls] == [1.5, 1.5]
    assert profile.loads[3].slowdown.value == pytest.approx(2.1)
    assert profile.estimates().points[3].slowdown == pytest.approx(1.4)


def test_three_devices_give_pairs_and_all_together_but_never_two_models_on_one():
    profile = Machine({**PAIR, "yolo@dla:1": (0.004, 30.0), "other@gpu": (0.004, 10.0)}).profile()
    of_yolo = {mix.beside: mix.slowdown.value for mix in profile.together if mix.victim == "yolo@dla:0"}
    assert of_yolo == {
        ("resnet@gpu",): 1.6,
        ("other@gpu",): 1.1,
        ("yolo@dla:1",): 1.3,
        ("resnet@gpu", "yolo@dla:1"): 1.9,
        ("other@gpu", "yolo@dla:1"): 1.4,
    }


def test_the_counter_gives_demand_and_the_peak_once_memory_is_full():
    machine = Machine(PAIR, capacity_gbps=100)
    profile = machine.profile(counter=machine.counter)
    assert [(entry.demand_gbps, entry.demand_source) for entry in profile.replicas] == [
        (30, "counter"),
        (60, "counter"),
    ]
    assert (profile.peak.gbps, profile.peak.source) == (100, "counter")
    assert profile.seconds == pytest.approx(20, abs=0.2)

    roomy = Machine(PAIR)
    assert roomy.profile(counter=roomy.counter).peak.source == "assumed"


@pytest.mark.parametrize("counter", [None, lambda: None, lambda: 7.0])
def test_without_a_counter_that_follows_the_load_demand_is_an_estimate(counter):
    profile = Machine(PAIR).profile(counter=counter)
    assert [(each.demand_gbps, each.demand_source) for each in profile.replicas] == [(20, "estimate"), (40, "estimate")]
    assert (profile.peak.gbps, profile.peak.source) == (140, "assumed")
    assert any("estimate" in note for note in profile.notes)


def test_another_machines_peak_is_the_generators():
    peak = Machine(PAIR).profile(Board(name="Example CPU")).peak
    assert (peak.gbps, peak.source) == (50, "generator")


def test_a_model_that_is_slower_than_a_trial_is_still_timed():
    profile = Machine({"slow@cpu:0": (2.0, 1.0)}, core_sharing=5).profile(seconds=1, repeats=2)
    assert profile.replicas[0].alone.p50_ms.value == 2000
    assert profile.controls[0].slowdown.value == 5
    assert any("p99" in note for note in profile.notes)


def test_noise_widens_the_intervals_and_is_named():
    profile = Machine(PAIR, noise=0.2).profile()
    assert profile.together[0].slowdown.low < 1.6 < profile.together[0].slowdown.high
    assert any("wider than 20%" in note for note in profile.notes)


def test_intervals_cover_the_truth_95_times_in_100_when_runs_of_a_repeat_move_together():
    chance = np.random.default_rng(0)

    def repeats(run_s):
        return [run_s * chance.lognormal(0, 0.05) * chance.lognormal(0, 0.01, 30) for _ in range(6)]

    slowdowns = [intervals.slowdown(repeats(1.3), repeats(1.0)) for _ in range(600)]
    means = [intervals.timing(repeats(0.004)).mean_ms for _ in range(300)]
    assert 0.92 <= np.mean([each.low <= 1.3 <= each.high for each in slowdowns]) <= 0.98
    assert 0.91 <= np.mean([each.low <= 4 <= each.high for each in means]) <= 0.99


def test_the_cpu_generator_moves_memory_except_as_the_control():
    generator = CpuGenerator(total_bytes=0)
    try:
        generator.start(0.0)
        assert generator.stop() == 0
        generator.start(0.5)
        assert generator.stop() > 0
        assert generator.peak_gbps(0.01) > 0
    finally:
        generator.close()


def test_the_energy_of_a_run_is_its_power_above_idle_times_its_length():
    profile = overheating(10, hot_repeats=0).profile()
    assert [(entry.power_w, entry.energy_mj) for entry in profile.replicas] == [(10, 12), (27, 40)]
    assert (profile.idle_w, profile.hottest_c, profile.was_throttled) == (7, 60, False)
    assert profile.seconds == pytest.approx(20, abs=0.2)

    blind = Machine(PAIR).profile()
    assert (blind.idle_w, blind.hottest_c, blind.was_throttled, blind.replicas[0].energy_mj) == (None,) * 4


def test_throttled_repeats_are_counted_and_can_be_left_out():
    profile = overheating(10, hot_repeats=3).profile()
    mix = profile.together[0]
    assert (mix.timing.throttled_repeats, profile.replicas[0].alone.throttled_repeats) == (3, 0)
    assert (mix.slowdown.value, mix.unthrottled.value) == pytest.approx((1.1 * 1.5**0.5, 1.1), rel=1e-3)
    assert "lowered a clock" in " ".join(profile.notes)


def test_means_divide_to_their_slowdown_however_noisy():
    profile = Machine(PAIR, noise=0.5).profile()
    for mix, entry in zip(profile.together, profile.replicas, strict=True):
        assert mix.timing.mean_ms.value / entry.alone.mean_ms.value == pytest.approx(mix.slowdown.value, rel=1e-3)


def test_no_load_is_above_the_peak():
    machine = Machine(PAIR)
    machine.peak_gbps = lambda seconds: 39.0
    profile = machine.profile(Board(name="a PC"))
    assert profile.peak.gbps == max(load.outside_gbps for load in profile.loads) == 40


def test_batches_are_timed_by_size_and_the_scheduler_gets_a_figure_for_each_count():
    steps = []
    profile = Machine(PAIR, batches=(2, 4)).profile(progress=lambda done, _: steps.append(done))
    assert steps == sorted(steps) and profile.seconds == pytest.approx(20, abs=0.2)
    solo = profile.estimates().solo
    assert (solo[YOLO].batch_s, solo[YOLO].batch_gbps) == ((), ())
    assert solo[RESNET].batch_s == pytest.approx((0.002, 0.003, 0.005, 0.005))
    # 60 MB of weights, and 20 MB for each input.
    assert solo[RESNET].batch_gbps == pytest.approx((80 / 2, 100 / 3, 140 / 5, 140 / 5), rel=1e-4)


def test_the_counter_reads_the_largest_batch_and_the_bytes_of_the_others_lie_between():
    machine = Machine(PAIR, batches=(2, 4))
    batches = machine.profile(counter=machine.counter).replicas[1].batches
    # A run of one moves 60 x 2 MB, and a run of four 66 x 5.
    assert [(each.demand_gbps, each.demand_source) for each in batches] == [(63.333, "interpolated"), (66, "counter")]
