import json
import logging
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engines.core.errors import BuildError, DeviceFault, DeviceUnavailable
from engines.core.plan import Artifact, ImageInput, TensorSpec
from engines.gpu.builder import build_engine
from engines.gpu.engine import GpuEngine
from engines.gpu.manifest import ENGINE_FILE, MANIFEST_FILE
from engines.gpu.probe import gpu_identity
from engines.gpu.wrapping import SHORTLIST_ROWS
from tests.engines.gpu import plans
from tests.engines.gpu.observed import ObservedEngine
from tests.engines.gpu.standins import VERSIONS, standins_fixture  # noqa: F401


def build(plan, folder):
    build_engine(plan, folder, folder, timing_cache=folder / "timings")
    return Artifact(plan=plan, folder=folder)


@pytest.fixture
def gpu(standins):
    return standins()


@pytest.fixture
def detector(gpu, tmp_path):
    return build(plans.detector(tmp_path), tmp_path)


def load(artifact, slot, seed, floor=-math.inf):
    """Fills the slot, and returns the rows that it should give."""
    pixels = plans.random_pixels(artifact.plan, seed)
    slot.inputs["images"].write(pixels)
    slot.score_floor = floor
    return plans.head_rows(artifact.plan, plans.reference(artifact.plan, artifact.folder, pixels))


def assert_whole_heads(artifact, slot, expected):
    assert slot.shortlist is None
    heads = {name: buffer.read() for name, buffer in slot.outputs.items()}
    np.testing.assert_allclose(plans.head_rows(artifact.plan, heads), expected, atol=0.01)


def assert_runs(artifact, engine, seed=1):
    expected = load(artifact, engine.slots[0], seed)
    engine.run(engine.slots[0])
    assert_whole_heads(artifact, engine.slots[0], expected)


@pytest.mark.parametrize(
    ("version", "precision", "opset"),
    [*((version, "fp16", 13) for version in VERSIONS), ("8.5", "fp32", 9), ("11.4", "fp32", 18)],
)
def test_only_the_shortlist_comes_back_and_it_has_every_passing_row(standins, tmp_path, version, precision, opset):
    gpu = standins(version)
    artifact = build(plans.detector(tmp_path, precision=precision, opset=opset), tmp_path)
    with ObservedEngine(artifact) as engine:
        assert engine.replays_graphs
        (slot,) = engine.slots
        expected = load(artifact, slot, seed=1)
        slot.score_floor = floor = float(np.sort(expected[:, 4])[-300])
        gpu.copied_bytes.update(to_device=0, to_host=0)
        engine.run(slot)

        assert set(np.flatnonzero(expected[:, 4] > floor)) <= set(slot.shortlist.positions)
        np.testing.assert_allclose(slot.shortlist.logits, expected[slot.shortlist.positions], atol=0.01)
        row_bytes = 4 + plans.FIELDS * (2 if precision == "fp16" else 4)
        assert gpu.copied_bytes == {"to_device": 64 * 96 * 3, "to_host": SHORTLIST_ROWS * row_bytes}


def test_whole_heads_come_back_exactly_when_the_weakest_picked_row_passes(detector):
    with GpuEngine(detector) as engine:
        (slot,) = engine.slots
        expected = load(detector, slot, seed=2, floor=math.inf)
        engine.run(slot)
        weakest = float(slot.shortlist.logits[:, 4].min())

        slot.score_floor = weakest
        engine.run(slot)
        assert slot.shortlist is not None
        slot.score_floor = weakest - 1e-6  # less than FP16 can tell apart
        engine.run(slot)
        assert_whole_heads(detector, slot, expected)


def test_a_head_with_fewer_rows_than_the_shortlist_comes_back_whole(gpu, tmp_path):
    artifact = build(plans.detector(tmp_path, height=16, width=24), tmp_path)
    with GpuEngine(artifact) as engine:
        expected = load(artifact, engine.slots[0], seed=3, floor=5.0)
        engine.run(engine.slots[0])
        assert_whole_heads(artifact, engine.slots[0], expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_pixels_are_normalised_on_the_device(gpu, tmp_path, channels):
    image = ImageInput(height=5, width=7, channels=channels, fit="crop", mean=(0.1, 0.5, 0.8), std=(0.2, 0.3, 0.4))
    inputs, outputs = (plans.floats("x", 1, channels, 5, 7),), (plans.floats("y", 1, channels, 5, 7),)
    plan = plans.save_plan(tmp_path, [plans.node("Neg", ["x"], "y")], {}, inputs, outputs, image=image)
    pixels = plans.random_pixels(plan, 4)
    with GpuEngine(build(plan, tmp_path)) as engine:
        (slot,) = engine.slots
        slot.inputs["x"].memory[:] = pixels.transpose(0, 2, 3, 1).ravel()
        engine.run(slot)
        np.testing.assert_allclose(slot.outputs["y"].read(), plans.reference(plan, tmp_path, pixels)["y"], atol=1e-5)


@pytest.mark.parametrize(("version", "index_type"), [("8.6", "int32"), ("10.3", "int64")])
def test_raw_tensors_take_the_types_that_tensorrt_gives_them(standins, tmp_path, version, index_type):
    standins(version)
    inputs = (plans.floats("table", 5), TensorSpec(name="index", shape=(3,), dtype="int64"))
    nodes = [plans.node("Gather", ["table", "index"], "picked")]
    plan = plans.save_plan(tmp_path, nodes, {}, inputs, (plans.floats("picked", 3),))
    with GpuEngine(build(plan, tmp_path)) as engine:
        (slot,) = engine.slots
        assert slot.inputs["index"].spec.dtype == index_type
        slot.inputs["table"].write(np.float32([10, 11, 12, 13, 14]))
        slot.inputs["index"].write(np.int64([4, 0, 2]))
        engine.run(slot)
        assert slot.outputs["picked"].read().tolist() == [14, 10, 12]


@pytest.mark.parametrize("borrowed", [False, True])
def test_queued_slots_keep_their_own_results(detector, borrowed):
    import pycuda.driver as cuda

    cuda.init()
    cuda.Device(0).retain_primary_context().push()
    stream = cuda.Stream()
    cuda.Context.pop()
    with ObservedEngine(detector, slots=3, stream=stream.handle if borrowed else None) as engine:
        queue = []
        for seed in range(7):
            slot = engine.slots[seed % 3]
            queue.append((slot, load(detector, slot, seed)))
            engine.submit(slot)
            if len(queue) == engine.queue_depth:
                slot, expected = queue.pop(0)
                engine.wait(slot)
                assert_whole_heads(detector, slot, expected)
    assert (stream._resource.completed > 0) == borrowed


def test_slots_out_of_turn_are_refused(detector):
    with GpuEngine(detector, slots=3) as engine:
        first, second, third = engine.slots
        engine.submit(first)
        with pytest.raises(ValueError, match="Wait for a submitted slot"):
            engine.submit(first)
        engine.submit(second)
        with pytest.raises(ValueError, match="Wait for a submitted slot"):
            engine.submit(third)
        with pytest.raises(ValueError, match="in the order"):
            engine.wait(second)


def test_engines_of_one_thread_close_in_any_order(detector, gpu):
    first, second, third = (GpuEngine(detector) for _ in range(3))
    first.close()
    assert_runs(detector, second)
    third.close()
    assert_runs(detector, second, seed=2)
    second.close()
    second.close()
    assert gpu.leaks() == []
    with pytest.raises(DeviceFault, match="closed"):
        second.submit(second.slots[0])


def test_engines_of_one_thread_run_in_the_order_of_submission(detector):
    with GpuEngine(detector) as first, GpuEngine(detector) as second:
        assert first.driver_queue is second.driver_queue
        expected = load(detector, first.slots[0], seed=3)
        first.submit(first.slots[0])
        assert_runs(detector, second)
        before = first._own[first.slots[0]].done._resource
        assert before.stream.completed >= before.position  # with no wait of its own
        first.wait(first.slots[0])
        assert_whole_heads(detector, first.slots[0], expected)


def test_an_engine_lives_in_any_one_thread(detector, gpu):
    with ThreadPoolExecutor(1) as owner, GpuEngine(detector) as here:
        engine = owner.submit(GpuEngine, detector).result()
        assert engine.driver_queue is not here.driver_queue
        with pytest.raises(gpu.Misuse, match="outside the thread"):
            engine.submit(engine.slots[0])
        owner.submit(assert_runs, detector, engine).result()
        owner.submit(engine.close).result()


@pytest.mark.parametrize("cause", ["cuda-bindings cannot be loaded", "cannot start a run"])
def test_without_a_graph_it_warns_and_still_runs(detector, monkeypatch, caplog, cause):
    if "bindings" in cause:
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    else:
        monkeypatch.setenv("STANDIN_GPU_FAULT", "capture")
    with caplog.at_level(logging.WARNING), ObservedEngine(detector, slots=2) as engine:
        assert not engine.replays_graphs
        assert_runs(detector, engine)
    (warning,) = caplog.messages
    assert "without a CUDA graph" in warning
    assert cause in warning


def test_a_cuda_error_is_a_fault_from_then_on(detector, monkeypatch):
    monkeypatch.setenv("STANDIN_GPU_FAULT", "error:3")
    with GpuEngine(detector) as engine:
        assert_runs(detector, engine)
        for _ in range(2):
            with pytest.raises(DeviceFault, match=r"ILLEGAL_ADDRESS.*start again"):
                engine.run(engine.slots[0])


def test_a_failed_engines_stream_is_not_shared_with_another_driver(detector, standins, monkeypatch):
    monkeypatch.setenv("STANDIN_GPU_FAULT", "error:2")
    with GpuEngine(detector) as failed, pytest.raises(DeviceFault):
        assert_runs(detector, failed)
    monkeypatch.delenv("STANDIN_GPU_FAULT")
    standins()
    with GpuEngine(detector) as engine:
        assert_runs(detector, engine)


def test_a_cuda_error_while_opening_is_a_fault(detector, monkeypatch):
    monkeypatch.setenv("STANDIN_GPU_FAULT", "error:2")
    with pytest.raises(DeviceFault, match="ILLEGAL_ADDRESS"):
        GpuEngine(detector, slots=3)


def test_replay_gives_each_input_its_own_outputs(detector, monkeypatch):
    monkeypatch.setenv("STANDIN_GPU_REPLAY_MS", "1")
    with GpuEngine(detector) as engine:
        for seed in (1, 2, 1, 2):
            assert_runs(detector, engine, seed)


def test_an_engine_from_another_tensorrt_is_explained(detector, standins):
    standins("8.6")
    with pytest.raises(BuildError, match=r"built by TensorRT 10\.3\.0 and cannot run on 8\.6\.2"):
        GpuEngine(detector)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (ENGINE_FILE, lambda data: data[:-9], "damaged or for another GPU"),
        (ENGINE_FILE, None, "cannot be read"),
        (MANIFEST_FILE, lambda data: data[:-9], "missing or damaged"),
        (MANIFEST_FILE, lambda data: b"[]", "missing or damaged"),
        (MANIFEST_FILE, None, "missing or damaged"),
        (MANIFEST_FILE, lambda data: json.dumps({"version": 2, "other": 1}).encode(), "newer Abreast"),
        (MANIFEST_FILE, lambda data: data.replace(b"float16", b"float32"), "other tensors"),
    ],
)
def test_damaged_files_are_explained(detector, name, change, message):
    path = detector.folder / name
    if change is None:
        path.unlink()
    else:
        path.write_bytes(change(path.read_bytes()))
    with pytest.raises(BuildError, match=message):
        GpuEngine(detector)


def test_identity(gpu):
    assert gpu_identity() == {"name": "Stand-in GPU", "compute_capability": "8.7", "tensorrt": "10.3.0"}


@pytest.mark.parametrize(
    ("missing", "message"), [("tensorrt", "--system-site-packages"), ("pycuda", r"abreast\[gpu\]"), (None, "no GPU")]
)
def test_what_is_missing_is_named(gpu, monkeypatch, missing, message):
    monkeypatch.setenv("STANDIN_NO_GPU", "1")
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(DeviceUnavailable, match=message):
        gpu_identity()
