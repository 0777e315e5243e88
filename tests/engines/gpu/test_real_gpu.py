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

from engines.builds.loading import open_parts
from engines.builds.parts import with_parts
from engines.builds.planner import make_plan
from engines.core.errors import DeviceUnavailable
from engines.core.payloads import EncodedImage, Options, Tensors
from engines.core.plan import Artifact, BuildConfig, Preprocess
from engines.cpu.engine import CpuEngine
from engines.gpu.builder import build_engine
from engines.gpu.driver import call, import_bindings, import_pycuda
from engines.gpu.engine import GpuEngine
from engines.gpu.probe import gpu_identity
from engines.images.fitting import fit_payload
from engines.images.inputs import float_input
from engines.tasks.processor import Processor
from tests.boxes import match_images
from tests.engines.gpu import plans
from tests.engines.gpu.observed import ObservedEngine
from tests.engines.graph.plans import run_segments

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
            max_batch = build_config.max_batch or 1
            build_engine(plan, folder, folder, timing_cache=cache, max_batch=max_batch, progress=print)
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


@pytest.fixture(scope="module")
def resnet_config():
    path = Path(os.environ.get("TEST_RESNET18", ""))
    if not path.is_file():
        pytest.skip("needs the path of resnet18.onnx in TEST_RESNET18")
    return BuildConfig(path=path, preprocess=Preprocess(resize=235, crop=224, interpolation="bicubic"), max_batch=16)


@pytest.fixture(scope="module")
def resnet(build, resnet_config):
    return build(resnet_config)


def compare_classes(some, others):
    """How many best classes differ, and the largest difference of a score."""
    differing = sum(some[name].class_ids[0] != others[name].class_ids[0] for name in some)
    error = max(np.abs(some[name].scores - others[name].scores).max() for name in some)
    print(f"{differing} of {len(some)} best classes differ; scores differ by at most {error:.4f}")
    return differing, error


def test_resnet_agrees_with_the_cpu(build, resnet, resnet_config, shared_data):
    images, on_cpu = read_images(shared_data / "imagenet"), build(resnet_config, "cpu")
    with GpuEngine(resnet) as gpu, CpuEngine(on_cpu) as cpu:
        differing, error = compare_classes(run_all(resnet, gpu, images), run_all(on_cpu, cpu, images))
    assert differing <= 1
    assert error <= 0.03


def run_in_batches(artifact, engine, images, size, options):
    """In slots that are drawn at random, with two runs queued."""
    processor, names, results, queued = Processor(artifact), list(images), {}, []
    free, random = list(engine.slots), np.random.default_rng(size)
    while names or queued:
        if names and len(queued) < engine.queue_depth:
            run = {free.pop(random.integers(len(free))): names.pop() for _ in names[:size]}
            prepared = {slot: processor.prepare(images[name]) for slot, name in run.items()}
            for slot in run:
                processor.load(prepared[slot], slot, options)
            engine.submit_batch(list(run))
            queued.append((run, prepared))
            continue
        run, prepared = queued.pop(0)
        engine.wait(next(iter(run)))
        results |= {name: processor.finish(prepared[slot], slot, options) for slot, name in run.items()}
        free += run
    return results


def test_resnets_batches_give_the_classes_of_single_runs(resnet, shared_data):
    images = read_images(shared_data / "imagenet")
    with ObservedEngine(resnet, slots=2) as engine:
        assert (engine.max_batch, engine.replays_graphs) == (16, True)
        alone = run_all(resnet, engine, images)
        sizes = (2, 3, 8, 11, 16)
        found = [compare_classes(alone, run_in_batches(resnet, engine, images, size, Options())) for size in sizes]
    assert [differing for differing, _ in found] == [0] * len(sizes)
    assert max(error for _, error in found) <= 0.02


def test_runs_that_are_queued_behind_another_engines_give_the_same_results(yolo, resnet, photos):
    detector, classifier, options = Processor(yolo), Processor(resnet), Options()
    with GpuEngine(yolo) as first, GpuEngine(resnet) as second:
        boxes, classes = run_all(yolo, first, photos), run_all(resnet, second, photos)
        queued_boxes, queued_classes = {}, {}
        both = [(detector, first, queued_boxes), (classifier, second, queued_classes)]
        for name, photo in photos.items():
            both.reverse()
            prepared = [processor.prepare(photo) for processor, _, _ in both]
            for (processor, engine, _), fitted in zip(both, prepared, strict=True):
                processor.load(fitted, engine.slots[0], options)
            for _, engine, _ in both:
                engine.submit(engine.slots[0])
            for (processor, engine, results), fitted in zip(both, prepared, strict=True):
                engine.wait(engine.slots[0])
                results[name] = processor.finish(fitted, engine.slots[0], options)
    agreement = match_images(boxes, queued_boxes, pixels=1e-3, score=1e-6)
    assert (agreement.found, agreement.extra, *compare_classes(classes, queued_classes)) == (1, 0, 0, 0)


def test_a_dla_models_gpu_segments_compute_their_graphs(build, photos, shared_data):
    """YOLO26n's two attention blocks, on what photos give them. ONNX Runtime takes the DLA's place."""
    model = with_parts(
        build(BuildConfig(path=shared_data / "zoo" / "yolo26n.onnx", unsupported_on="gpu"), "dla"), build
    )
    plan, errors = model.plan, []
    with open_parts(model) as parts:
        assert len(parts) == 2
        for photo in list(photos.values())[:8]:
            feeds = {plan.model_inputs[0].name: float_input(fit_payload(photo, plan.image), plan.image)}
            known = run_segments(plan, model.folder, feeds)
            for index, part in parts.items():
                inputs = Tensors({spec.name: known[spec.name] for spec in plan.segments[index].inputs})
                for name, values in part(inputs).arrays.items():
                    errors.append(np.linalg.norm(values - known[name]) / np.linalg.norm(known[name]))
    print(f"{len(errors)} outputs, with a relative error of at most {max(errors):.4f}")
    assert np.max(errors) <= 0.01


def test_yolos_batches_give_the_reference_boxes(build, photos, shared_data):
    yolo = build(BuildConfig(path=shared_data / "models" / "yolov5n.onnx", max_batch=4))
    with ObservedEngine(yolo, slots=2) as engine:
        assert (engine.max_batch, engine.replays_graphs) == (4, True)
        for size in (1, 2, 3, 4):
            assert_reference_boxes(run_in_batches(yolo, engine, photos, size, Options()), shared_data)
        low = Options(conf=0.001)  # at which some shortlists are too short
        alone, together = (run_in_batches(yolo, engine, photos, size, low) for size in (1, 4))
    agreement = match_images(alone, together, pixels=2, score=0.03)
    print(agreement)
    assert agreement.found >= 0.9


@pytest.mark.parametrize("count", [1, 2])
def test_an_int8_engine_computes_its_graph(build, tmp_path, count):
    scales = {"images": 1 / 127, "fine": 6 / 127}
    plan = plans.detector(tmp_path, precision="int8", scales=scales, fp16_nodes=("coarse/Conv",))
    build_engine(plan, tmp_path, tmp_path, timing_cache=tmp_path / "timings", max_batch=count)
    images = [plans.random_pixels(plan, seed) for seed in range(count)]
    with GpuEngine(Artifact(plan=plan, folder=tmp_path)) as engine:
        for slot, pixels in zip(engine.slots, images, strict=True):
            slot.inputs["images"].write(pixels)
        engine.submit_batch(engine.slots)
        engine.wait(engine.slots[0])
        for slot, pixels in zip(engine.slots, images, strict=True):
            for name, expected in plans.reference(plan, tmp_path, pixels).items():
                np.testing.assert_allclose(slot.outputs[name].read(), expected, atol=0.1)
