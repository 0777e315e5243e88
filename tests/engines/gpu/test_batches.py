import math

import numpy as np
import pytest

from engines.builds.batch_times import time_batches
from engines.builds.building import build_artifact, toolchain
from engines.builds.store import Store
from engines.core.batch_figures import times_by_count
from engines.core.plan import Artifact, BuildConfig, TensorSpec
from engines.gpu import engine as engine_module
from engines.gpu.batch_sizes import batch_sizes, default_max_batch
from engines.gpu.builder import build_engine
from engines.gpu.engine import GpuEngine
from engines.gpu.streams import Stream
from tests import graphs
from tests.engines.gpu import plans
from tests.engines.gpu.observed import ObservedEngine
from tests.engines.gpu.standins import VERSIONS, standins_fixture  # noqa: F401
from tests.engines.gpu.test_engine import assert_whole_heads, load

pytestmark = pytest.mark.usefixtures("standins")


def build(plan, folder, max_batch):
    build_engine(plan, folder, folder, timing_cache=folder / "timings", max_batch=max_batch)
    return Artifact(plan=plan, folder=folder)


def negation(folder, width, max_batch=8):
    """Two inputs of other sizes than TensorRT's alignment, one with a first side of its own."""
    inputs = (plans.floats("x", 1, width), TensorSpec(name="n", shape=(3, 5), dtype="int32"))
    outputs = tuple(spec.model_copy(update={"name": f"-{spec.name}"}) for spec in inputs)
    nodes = [plans.node("Neg", [spec.name], f"-{spec.name}") for spec in inputs]
    return build(plans.save_plan(folder, nodes, {}, inputs, outputs, precision="fp32"), folder, max_batch)


@pytest.fixture
def stored(tmp_path):
    toolchain.cache_clear()
    yield lambda path, **settings: build_artifact(BuildConfig(path=path, **settings), "gpu", Store(tmp_path), print)
    toolchain.cache_clear()


@pytest.mark.parametrize("version", VERSIONS)
def test_each_slot_of_a_detectors_batch_gets_its_own_shortlist_or_heads(standins, tmp_path, version):
    standins(version)
    artifact = build(plans.detector(tmp_path), tmp_path, 6)
    with ObservedEngine(artifact, slots=2) as engine:
        assert (engine.max_batch, len(engine.slots), engine.replays_graphs) == (6, 12, True)
        runs = [[engine.slots[index] for index in each] for each in ((9, 2, 3, 11, 0), (5, 1), (4,))]
        rows = {slot: load(artifact, slot, seed) for seed, slot in enumerate(engine.slots)}
        crowded = {engine.slots[3], engine.slots[1]}
        for slot in set(engine.slots) - crowded:
            slot.score_floor = float(np.sort(rows[slot][:, 4])[-300])
        engine.submit_batch(runs[0])
        engine.submit_batch(runs[1])
        engine.wait(runs[0][0])
        engine.submit_batch(runs[2])  # in the first one's buffers
        engine.wait(runs[1][0])
        engine.wait(runs[2][0])
        for slot in (slot for run in runs for slot in run):
            if slot in crowded:
                assert_whole_heads(artifact, slot, rows[slot])
            else:
                assert set(np.flatnonzero(rows[slot][:, 4] > slot.score_floor)) <= set(slot.shortlist.positions)
                np.testing.assert_allclose(slot.shortlist.logits, rows[slot][slot.shortlist.positions], atol=0.01)


@pytest.mark.parametrize("width", [7, 40_000], ids=["staged", "direct"])
def test_any_slots_in_any_order_get_their_own_outputs_and_no_other_slot_is_touched(tmp_path, width):
    random = np.random.default_rng(0)
    with GpuEngine(negation(tmp_path, width), slots=2) as engine:
        expected = {slot: {name: buffer.read() for name, buffer in slot.outputs.items()} for slot in engine.slots}
        for count in range(1, 9):
            run = [engine.slots[index] for index in random.permutation(16)[:count]]
            for slot in run:
                for name, buffer in slot.inputs.items():
                    buffer.write(values := random.integers(-999, 999, buffer.spec.shape))
                    expected[slot][f"-{name}"] = -values
            engine.submit_batch(run)
            engine.wait(run[0])
            for slot in engine.slots:
                assert all(np.array_equal(buffer.read(), expected[slot][name]) for name, buffer in slot.outputs.items())


def test_neighbours_share_a_copy_and_a_small_batch_moves_only_its_own_bytes(standins, tmp_path, monkeypatch):
    gpu, uploads, upload = standins(), [], Stream.upload
    with GpuEngine(negation(tmp_path, 7)) as engine:
        monkeypatch.setattr(Stream, "upload", lambda *given: (uploads.append(given), upload(*given)))
        gpu.copied_bytes.update(to_device=0, to_host=0)
        engine.submit_batch([engine.slots[index] for index in (6, 2, 1, 3)])
        engine.wait(engine.slots[6])
    assert len(uploads) == 2 * 2  # stretches, tensors
    assert gpu.copied_bytes == dict.fromkeys(("to_device", "to_host"), 4 * 4 * (7 + 15))


def test_a_batch_that_the_engine_cannot_take_is_refused(tmp_path):
    with GpuEngine(negation(tmp_path, 7, max_batch=2), slots=2) as engine:
        first, second, third, _ = engine.slots
        for slots in ([], [first, first], [first, second, third]):
            with pytest.raises(ValueError, match="1 to 2 slots"):
                engine.submit_batch(slots)
        engine.submit_batch([second, first])
        with pytest.raises(ValueError, match="Wait for a submitted slot"):
            engine.submit_batch([third, first])
        with pytest.raises(ValueError, match="in the order"):
            engine.wait(first)


def test_large_slots_are_few_but_fill_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_module, "MOST_SLOT_BYTES", 2 * 8 * (7 + 15))
    with GpuEngine(negation(tmp_path, 7), slots=4) as engine:
        assert len(engine.slots) == 8 + 3 + 2


def test_batches_run_without_cuda_graphs_too(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_GPU_FAULT", "capture")
    with ObservedEngine(negation(tmp_path, 1)) as engine:
        for value, slot in enumerate(engine.slots):
            slot.inputs["x"].write(np.float32(value))
        engine.submit_batch(engine.slots[1:4])
        engine.wait(engine.slots[1])
        assert not engine.replays_graphs
        assert [slot.outputs["-x"].read().item() for slot in engine.slots[1:4]] == [-1, -2, -3]


def test_an_int8_batch_has_the_scales_of_the_single_engine(tmp_path):
    from tensorrt._runtime import read_engine

    plan = plans.detector(
        tmp_path, precision="int8", scales={"images": 1 / 127, "fine": 0.1}, fp16_nodes=("coarse/Conv",)
    )
    build(plan, tmp_path, 2)
    single, batched = (read_engine((tmp_path / name).read_bytes())[0] for name in ("model.engine", "batches.engine"))
    assert all(single[key] == batched[key] and single[key] for key in ("scales", "fp16_layers", "flags"))


@pytest.mark.parametrize(
    ("height", "width", "megabytes", "expected"),
    [(32, 32, 1, 16), (224, 224, 47, 16), (224, 224, 344, 1), (256, 256, 9, 8), (416, 416, 9, 4), (384, 640, 7, 1)],
)
def test_the_default_batch_falls_with_the_size_of_the_input(tmp_path, height, width, megabytes, expected):
    assert default_max_batch(plans.detector(tmp_path, height, width), megabytes << 20) == expected


def test_a_batch_is_padded_by_less_than_half_where_contexts_share_a_profile():
    for most in range(2, 65):
        sizes = batch_sizes(most, shares_profile=True)
        assert sizes[-1] == most
        assert all(min(size for size in sizes if size >= count) < 1.5 * count for count in range(2, most + 1))


def test_only_the_batch_that_is_built_tells_stored_builds_apart(stored, tmp_path):
    small, large = (graphs.classifier(tmp_path / f"{size}.onnx", size=size) for size in (32, 640))
    assert (
        stored(small).key
        == stored(small, max_batch=16).key
        != stored(small, max_batch=1).key
        == stored(small).unbatched_key
    )
    assert stored(large).key == stored(large, max_batch=1).key
    for artifact, most in ((stored(small), 16), (stored(large), 1)):
        with GpuEngine(artifact) as engine:
            assert engine.max_batch == most


def test_a_model_that_mixes_its_inputs_runs_them_singly_and_says_so_whenever_batches_are_asked_for(stored, tmp_path):
    graph = graphs.Graph()
    x = graph.input("x", [1, 6])
    path = graph.save(tmp_path / "centre.onnx", [graph.add("Sub", x, graph.add("ReduceMean", x), name="centred")])
    assert stored(path).plan.warnings == ()
    artifact = stored(path, max_batch=16)  # which is in the store by now
    (warning,) = artifact.plan.warnings
    assert "max_batch is 16" in warning and "centred_out is not what each input gives alone" in warning
    with GpuEngine(artifact) as engine:
        assert (engine.max_batch, time_batches(engine)) == (1, ())


def test_a_model_is_served_singly_where_tensorrt_fails_on_its_batches(stored, tmp_path, monkeypatch):
    from tensorrt import _builder

    def fail_with_profiles(network, config):
        if config._profiles:
            raise ValueError("out of memory")

    monkeypatch.setattr(_builder, "_check_profiles", fail_with_profiles)
    artifact = stored(graphs.classifier(tmp_path / "model.onnx"), max_batch=4)
    assert "batches of up to 4 (out of memory)" in artifact.plan.warnings[-1]
    with GpuEngine(artifact) as engine:
        assert engine.max_batch == 1


def test_batches_are_timed_with_the_first_slots_input(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_GPU_REPLAY_MS", "2")
    with GpuEngine(negation(tmp_path, 1, max_batch=6)) as engine:
        engine.slots[0].inputs["x"].write(np.float32(math.e))
        times = time_batches(engine, seconds=0)
        assert engine.slots[5].outputs["-x"].read().item() == pytest.approx(-math.e)
    assert len(times) == 6 and times[0] >= 0.002 and times[4] == times[5] >= 0.0045


def test_a_padded_batch_takes_the_time_of_its_run_and_no_less_than_a_smaller_one():
    assert times_by_count({1: 2.0, 2: 1.9, 4: 3.0, 6: 5.0}) == (2.0, 2.0, 3.0, 3.0, 5.0, 5.0)
