"""On a real GPU.

TEST_TIMING_CACHE   a file that keeps TensorRT's timings between runs; without them a build takes minutes
TEST_RESNET18       the default model resnet18.onnx, which `abreast build` puts in ABREAST_HOME/models
"""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from engines.builds.planner import make_plan
from engines.core.errors import DeviceUnavailable
from engines.core.payloads import EncodedImage, Options
from engines.core.plan import Artifact, BuildConfig, Preprocess
from engines.cpu.engine import CpuEngine
from engines.gpu.builder import build_engine
from engines.gpu.driver import call, import_bindings, import_pycuda
from engines.gpu.engine import GpuEngine
from engines.gpu.probe import gpu_identity
from engines.tasks.processor import Processor
from tests.boxes import match_images
from tests.engines.gpu import plans
from tests.engines.gpu.observed import ObservedEngine

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    try:
        if gpu_identity()["name"] == "Stand-in GPU":
            pytest.skip("needs a real GPU, not the stand-in")
    except DeviceUnavailable as error:
        pytest.skip(f"needs a real GPU: {error}")
    cache = Path(os.environ.get("TEST_TIMING_CACHE") or tmp_path_factory.mktemp("cache") / "timings")

    def build(build_config, target="gpu"):
        folder = tmp_path_factory.mktemp(target)
        plan = make_plan(build_config, target, folder)
        if target == "gpu":
            build_engine(plan, folder, folder, timing_cache=cache, progress=print)
        return Artifact(plan=plan, folder=folder)

    return build


@pytest.fixture(scope="module")
def yolo(build, shared_data):
    return build(BuildConfig(path=shared_data / "models" / "yolov5n.onnx"))


@pytest.fixture(scope="module")
def photos(yolo, shared_data):
    return read_images(shared_data / "coco")


def read_images(folder):
    return {path.name: EncodedImage(path.read_bytes()) for path in sorted((folder / "images").iterdir())}


def run_all(artifact, engine, images):
    processor = Processor(artifact)
    return {name: processor.run(engine, image, Options()) for name, image in images.items()}


def assert_reference_boxes(detections, shared_data, *, pixels=2, score=0.03, share=0.97):
    golden = json.loads((shared_data / "golden" / "yolov5n.json").read_bytes())
    agreement = match_images(golden, detections, pixels=pixels, score=score)
    print(agreement)
    assert agreement.found >= share
    assert agreement.extra <= 1 - share


def test_fp16_boxes_match_the_reference(yolo, photos, shared_data):
    with ObservedEngine(yolo) as engine:
        assert engine.replays_graphs
        assert_reference_boxes(run_all(yolo, engine, photos), shared_data)


def test_fp32_boxes_match_the_reference(build, photos, shared_data):
    yolo = build(BuildConfig(path=shared_data / "models" / "yolov5n.onnx", precision="fp32"))
    with GpuEngine(yolo) as engine:
        assert_reference_boxes(run_all(yolo, engine, photos), shared_data, pixels=1, score=0.01, share=0.99)


@pytest.mark.parametrize("conf", [0.25, 0.001])
def test_the_shortlist_gives_the_boxes_of_the_whole_heads(yolo, photos, conf):
    processor, options = Processor(yolo), Options(conf=conf, multi_label=True)
    either, whole, shortlisted = {}, {}, 0
    with GpuEngine(yolo, slots=2) as engine:
        first, second = engine.slots
        for name, photo in photos.items():
            prepared = processor.prepare(photo)
            processor.load(prepared, first, options)
            processor.load(prepared, second, options)
            second.score_floor = -math.inf
            engine.submit(first)
            engine.submit(second)
            engine.wait(first)
            engine.wait(second)
            assert second.shortlist is None
            shortlisted += first.shortlist is not None
            either[name], whole[name] = (processor.finish(prepared, slot, options) for slot in engine.slots)
    agreement = match_images(whole, either, pixels=1e-3, score=1e-6)
    print(f"{shortlisted} of {len(photos)} by the shortlist; {agreement}")
    assert shortlisted > 0
    assert (agreement.found, agreement.extra) == (1, 0)


@contextmanager
def green_stream(multiprocessors):
    """A stream whose kernels have only some of the GPU."""
    cuda, driver = import_pycuda(), import_bindings()
    if cuda.get_driver_version() < 12040:
        pytest.skip("green contexts need CUDA 12.4")
    cuda.Device(0).retain_primary_context().push()
    try:
        device = call(driver.cuDeviceGet, 0)
        whole = call(driver.cuDeviceGetDevResource, device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
        parts = call(driver.cuDevSmResourceSplitByCount, 1, whole, 0, multiprocessors)
        description = call(driver.cuDevResourceGenerateDesc, parts, 1)
        default = int(driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
        context = call(driver.cuGreenCtxCreate, description, device, default)
        stream = call(driver.cuGreenCtxStreamCreate, context, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING), 0)
        yield int(stream)
        call(driver.cuStreamDestroy, stream)
        call(driver.cuGreenCtxDestroy, context)
    finally:
        cuda.Context.pop()


def test_an_engine_on_a_borrowed_stream_runs_beside_another(yolo, photos, shared_data):
    def detect(stream):
        with ObservedEngine(yolo, stream=stream) as engine:
            assert engine.replays_graphs
            return run_all(yolo, engine, photos)

    with green_stream(4) as stream, ThreadPoolExecutor(2) as threads:
        for detections in threads.map(detect, [stream, None]):
            assert_reference_boxes(detections, shared_data)


def test_resnet_agrees_with_the_cpu(build, shared_data):
    path = Path(os.environ.get("TEST_RESNET18", ""))
    if not path.is_file():
        pytest.skip("needs the path of resnet18.onnx in TEST_RESNET18")
    images = read_images(shared_data / "imagenet")
    build_config = BuildConfig(path=path, preprocess=Preprocess(resize=235, crop=224, interpolation="bicubic"))
    results = []
    for target, engine_type in (("gpu", GpuEngine), ("cpu", CpuEngine)):
        artifact = build(build_config, target)
        with engine_type(artifact) as engine:
            results.append(list(run_all(artifact, engine, images).values()))
    same = [gpu.class_ids[0] == cpu.class_ids[0] for gpu, cpu in zip(*results, strict=True)]
    error = max(np.abs(gpu.scores - cpu.scores).max() for gpu, cpu in zip(*results, strict=True))
    print(f"{sum(same)} of {len(same)} best classes agree; scores differ by at most {error:.4f}")
    assert sum(same) >= len(images) - 1
    assert error <= 0.03


def test_an_int8_engine_computes_its_graph(build, tmp_path):
    scales = {"images": 1 / 127, "fine": 6 / 127}
    plan = plans.detector(tmp_path, precision="int8", scales=scales, fp16_nodes=("coarse/Conv",))
    build_engine(plan, tmp_path, tmp_path, timing_cache=tmp_path / "timings")
    pixels = plans.random_pixels(plan, seed=1)
    with GpuEngine(Artifact(plan=plan, folder=tmp_path)) as engine:
        (slot,) = engine.slots
        slot.inputs["images"].write(pixels)
        engine.run(slot)
        for name, expected in plans.reference(plan, tmp_path, pixels).items():
            np.testing.assert_allclose(slot.outputs[name].read(), expected, atol=0.1)
