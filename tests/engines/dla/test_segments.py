"""Models of several segments, from their files to their results on the stand-ins."""

import json
import os
import shutil
import struct

import numpy as np
import pytest

from engines.builds.building import build_artifact
from engines.builds.loading import open_engine, open_parts
from engines.builds.store import Store
from engines.core.devices import Device
from engines.core.errors import BuildError, DeviceUnavailable
from engines.core.payloads import Options, Tensors
from engines.core.plan import BuildConfig
from engines.graph.folding import load_network
from engines.graph.network import Runner
from engines.images.inputs import model_input
from engines.tasks.processor import Processor
from engines.tasks.warm_up import sample_payload, time_stages
from tests import graphs
from tests.engines.dla.jetson import live_handles, on_jetson
from tests.engines.graph.plans import noise
from tests.engines.graph.test_partition import random_graph
from tests.engines.graph.test_segments import MORE_OFTEN
from tests.segmented import DETECTOR_ANCHORS, eager_to_cut, segmented_classifier, segmented_detector, with_heavy_tail

DLA = Device("dla", 0)
KINDS = ("dla", "cpu")
PICTURE = np.random.default_rng(0).random((1, 3, 12, 12), np.float32)


def build(board, path, kind="dla", **settings):
    return build_artifact(BuildConfig(path=path, **settings), kind, Store(board.folder / "store"), lambda text: None)


def error_of(result, path, feeds):
    """As a share of the largest value."""
    expected = graphs.run(path, feeds)
    return max(np.abs(result.arrays[name] - true).max() / np.abs(true).max() for name, true in expected.items())


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@on_jetson
def test_slots_take_turns_on_the_dla_in_any_order_of_segments(board, precision):
    path = segmented_classifier(board.folder / "m.onnx", blocks=2, tail=True)
    images = graphs.pictures(board.folder / "images", 2)
    artifact = build(board, path, precision=precision, calibration=images)
    plan, before = artifact.plan, live_handles()
    assert [segment.device for segment in plan.segments] == ["dla", "cpu"] * 3
    (passed,) = set(plan.segments[0].outputs) - set(plan.outputs)
    assert passed in plan.segments[2].inputs and passed not in plan.inputs
    assert (passed.layout, passed.scale) == (("chw32", plan.scales[passed.name]) if plan.scales else ("chw16", None))

    processor, share = Processor(artifact), {"fp16": 0.01, "int8": 0.1}[precision]
    feeds = [{"input": model_input(file.read_bytes(), plan.image)} for file in sorted(images.iterdir())]
    with open_engine(artifact, DLA, slots=2) as engine:
        first, second = jobs = [(Tensors(feed), slot) for feed, slot in zip(feeds, engine.slots, strict=True)]
        for job in jobs:
            processor.load(*job, Options())
        for together in ([first], [second, first], [first, second], [second]):
            for _, slot in together:
                engine.submit(slot)
            for prepared, slot in together:
                engine.wait(slot)
                if slot.segment < 4:
                    processor.advance(prepared, slot)
        for job, feed, other in zip(jobs, feeds, feeds[::-1], strict=True):
            result = processor.finish(*job, Options())
            assert error_of(result, path, feed) < share < error_of(result, path, other)
        with pytest.raises(ValueError, match="No DLA segment"):
            processor.advance(*first)
    assert live_handles() == before


@pytest.mark.parametrize("unsupported_on", ["cpu", "gpu"])
@on_jetson
def test_warm_up_times_each_dla_segment_without_the_gpu(board, unsupported_on):
    artifact = build(board, segmented_classifier(board.folder / "m.onnx"), unsupported_on=unsupported_on)
    assert [segment.device for segment in artifact.plan.segments] == ["dla", unsupported_on, "dla"]
    with open_engine(artifact, DLA) as engine:
        times = time_stages(Processor(artifact), engine, sample_payload(artifact.plan), 2, 60)
        assert engine.slots[0].segment == 0
    ((between_s, run_s),) = times.later
    assert min(between_s, run_s, *times[:3]) > 0
    assert times.total_s == pytest.approx(sum(times[:3]) + between_s + run_s)


@on_jetson
def test_a_core_whose_loadables_run_out_says_how_many_are_taken_and_frees_them_again(board):
    artifact, before = build(board, segmented_classifier(board.folder / "m.onnx", blocks=2)), live_handles()
    engines = [open_engine(artifact, DLA) for _ in range(5)]
    with pytest.raises(DeviceUnavailable, match=r"core 0 .* 15 are taken, and this model needs 3.*max_dla_segments"):
        open_engine(artifact, DLA)
    engines.pop().close()
    engines.append(open_engine(artifact, DLA))
    for engine in engines:
        engine.close()
    assert live_handles() == before


def run_whole(artifact, payload):
    with open_engine(artifact, DLA) as engine, open_parts(artifact) as parts:
        return Processor(artifact).run(engine, payload, Options(), parts)


@on_jetson
def test_random_graphs_in_segments_pass_the_dlas_rules_and_give_the_wholes_results(board):
    counts = []
    for seed in range(12):
        path = random_graph(board.folder / "m.onnx", seed, (12, 24), MORE_OFTEN)
        settings, feeds = {"task": "raw", "unsupported_on": ("cpu", "gpu")[seed % 3 == 0]}, {"x": PICTURE}
        if seed % 2:
            settings |= {"precision": "int8", "calibration": write_scales(path, feeds)}
        with eager_to_cut():
            artifact = build(board, path, **settings)
        assert not any("TensorRT rejects" in node.reason for node in artifact.plan.moved)
        assert error_of(run_whole(artifact, Tensors(feeds)), path, feeds) < (0.01, 0.1)[seed % 2], seed
        counts.append(len(artifact.plan.device_segments()))
    assert sum(count > 1 for count in counts) >= 8, counts


def write_scales(path, feeds):
    """A calibration cache for these inputs."""
    network, _ = load_network(BuildConfig(path=path))
    tensors = feeds | Runner(network.between(network.inputs, list(network.producers())))(feeds)
    scales = {name: max(np.abs(values).max(), 1e-3) / 127 for name, values in tensors.items()}
    lines = [f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items()]
    path.with_suffix(".cache").write_text("\n".join(["TRT-8600-EntropyCalibration2", *lines]))
    return path.with_suffix(".cache")


@pytest.mark.parametrize("unsupported_on", ["cpu", "gpu"])
@on_jetson
def test_a_detector_with_heads_in_several_segments_replies_as_on_the_cpu(board, unsupported_on):
    path = segmented_detector(board.folder / "m.onnx")
    artifact, whole = (build(board, path, k, anchors=DETECTOR_ANCHORS, unsupported_on=unsupported_on) for k in KINDS)
    payload, options, processor = sample_payload(whole.plan), Options(conf=0.05, max_det=5), Processor(artifact)
    with open_engine(whole, Device("cpu")) as engine:
        expected = Processor(whole).run(engine, payload, options)
    with open_engine(artifact, DLA) as engine, open_parts(artifact) as parts:
        found = processor.run(engine, payload, options, parts)
        reply = json.loads(processor.replier("abc")(processor.prepare(payload), engine.slots[0], options))
    assert len(expected.scores) == 5
    for scores in (found.scores, [each["score"] for each in reply["detections"]]):
        np.testing.assert_allclose(scores, expected.scores, atol=0.005)


@on_jetson
def test_a_tail_on_the_gpu_gives_the_results_and_is_mended_with_its_model(board):
    path = with_heavy_tail(board.folder / "m.onnx")
    (part,) = build(board, path, unsupported_on="gpu").parts.values()
    assert (part.plan.target, part.plan.task) == ("gpu", "raw")
    shutil.rmtree(part.folder)
    artifact = build(board, path, unsupported_on="gpu")
    assert artifact.parts == {1: part} and artifact.first_release_key is None
    feeds = noise(artifact.plan)
    assert error_of(run_whole(artifact, Tensors(feeds)), path, feeds) < 0.01


@pytest.mark.parametrize(("variable", "fault"), [("STANDIN_DLA_REJECT", ""), ("STANDIN_DLA_BUILD_FAULT", "split:")])
@pytest.mark.parametrize("culprit", ["around0", "after0"])
@on_jetson
def test_a_layer_that_tensorrt_rejects_in_any_segment_moves_to_the_cpu(board, variable, fault, culprit):
    os.environ[variable] = fault + culprit
    path = segmented_classifier(board.folder / "m.onnx", blocks=2)
    artifact = build(board, path)
    plan = artifact.plan
    assert [node.name for node in plan.moved if "TensorRT rejects" in node.reason] == [culprit]
    assert len(list(artifact.folder.glob("*.bin"))) == len(plan.device_segments()) > 1
    assert error_of(run_whole(artifact, Tensors(noise(plan))), path, noise(plan)) < 0.01


@on_jetson
def test_a_later_segment_that_does_not_build_names_the_way_around_it(board):
    os.environ["STANDIN_DLA_BUILD_FAULT"] = "error:after0"
    path = segmented_classifier(board.folder / "m.onnx")
    with pytest.raises(BuildError, match="segment 3, which max_dla_segments = 1 avoids"):
        build(board, path)
    assert build(board, path, max_dla_segments=1).plan.segments == ()
