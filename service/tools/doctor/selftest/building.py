"""Makes each case by the server's own planner and builders. Runs in a child, since it imports TensorRT."""

import struct
from pathlib import Path
from typing import Any

from engines.core.devices import Device, DeviceKind
from engines.core.errors import AbreastError
from engines.core.payloads import Detections, EncodedImage, Options, Tensors
from engines.core.plan import Artifact, BuildConfig, Precision
from service.models.defaults.embedded import SHAPES_MODEL, SHAPES_PICTURE
from service.tools.doctor.selftest.cases import CONFIDENT, IN_SEGMENTS, Case, Convolution

INT8_STEPS = 127


def build_convolution(convolution: Convolution, folder: Path) -> Case:
    import numpy as np

    from engines.cpu.session import open_session
    from service.tools.doctor.selftest.graphs import SEGMENT_RANGES, SILU_INPUT, SILU_RANGE, convolution_graph

    random, shape = np.random.default_rng(0), convolution.input_shape  # so that a report's reader can do the same
    model = convolution_graph(convolution, random).SerializeToString()
    inputs = [(random.integers(-INT8_STEPS, INT8_STEPS + 1, shape) / INT8_STEPS).astype(np.float32) for _ in range(3)]
    session = open_session(model)
    outputs = [session.run(None, {"input": values})[0] for values in inputs]

    path, scales = folder / f"{convolution.name}.onnx", folder / f"{convolution.name}.cache"
    path.write_bytes(model)
    ranges = {"input": 1.0, "output": float(np.abs(outputs).max())}
    ranges |= SEGMENT_RANGES if convolution in IN_SEGMENTS else {SILU_INPUT: SILU_RANGE}
    lines = [f"{name}: {struct.pack('>f', largest / INT8_STEPS).hex()}" for name, largest in ranges.items()]
    scales.write_text("\n".join(["TRT-8600-EntropyCalibration2", *lines]), encoding="ascii")
    return Case(
        convolution.name,
        _build(BuildConfig(path=path, precision=convolution.precision, task="raw", calibration=scales), "dla", folder),
        tuple(Tensors({"input": values}) for values in inputs),
        tuple(Tensors({"output": values}) for values in outputs),
    )


def detector_name(precision: Precision) -> str:
    return f"{precision} detector"


def build_detector(kind: DeviceKind, precision: Precision, folder: Path) -> Case:
    import cv2
    import numpy as np

    from engines.builds.loading import open_engine
    from engines.tasks.processor import Processor

    def encode(pixels: Any) -> bytes:
        return cv2.imencode(".png", np.ascontiguousarray(pixels))[1].tobytes()

    picture: Any = cv2.imdecode(np.frombuffer(SHAPES_PICTURE.read_bytes(), np.uint8), cv2.IMREAD_COLOR)
    payloads = tuple(EncodedImage(encode(pixels)) for pixels in (picture, picture[:, ::-1], picture.swapaxes(0, 1)))
    calibration = folder / "calibration"
    if precision == "int8":
        calibration.mkdir(exist_ok=True)
        lighter, darker = (cv2.convertScaleAbs(picture, alpha=gain) for gain in (1.2, 0.8))
        for index, pixels in enumerate((picture[::-1], np.rot90(lighter), darker[::-1, ::-1])):
            (calibration / f"{index}.png").write_bytes(encode(pixels))

    build_config = BuildConfig(path=SHAPES_MODEL, precision=precision, calibration=calibration, max_batch=1)
    reference = _build(build_config, "cpu", folder)
    with open_engine(reference, Device("cpu")) as engine:
        expected = tuple(Processor(reference).run(engine, payload, Options()) for payload in payloads)
    if not all(isinstance(result, Detections) and (result.scores >= CONFIDENT).any() for result in expected):
        raise AbreastError("The CPU finds nothing in the embedded picture, so it is no reference. Reinstall Abreast.")
    return Case(detector_name(precision), _build(build_config, kind, folder), payloads, expected)


def _build(build_config: BuildConfig, kind: DeviceKind, folder: Path) -> Artifact:
    from engines.builds.building import build_artifact
    from engines.builds.store import Store

    return build_artifact(build_config, kind, Store(folder / "store"), print)
