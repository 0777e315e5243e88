"""Models of several segments, from their files to their results on the stand-ins."""

import numpy as np
import pytest

from engines.builds.building import build_artifact
from engines.builds.loading import open_engine
from engines.builds.store import Store
from engines.core.devices import Device
from engines.core.errors import DeviceUnavailable
from engines.core.payloads import Options, Tensors
from engines.core.plan import BuildConfig
from engines.images.inputs import model_input
from engines.tasks.processor import Processor
from engines.tasks.warm_up import sample_payload, time_stages
from tests import graphs
from tests.engines.dla.jetson import live_handles, on_jetson
from tests.segmented import segmented_classifier

DLA = Device("dla", 0)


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
