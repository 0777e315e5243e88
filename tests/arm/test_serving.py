"""The server on emulated Arm, in the power mode that an AGX Orin ships in."""

import json
from pathlib import Path

from tests.arm.emulation import LONG, detections, patient, serving_on_arm
from tests.boxes import match_images
from tests.scenes import PICTURE, assert_shows_the_scene, distinct_pictures, shapes_table
from tests.servers import run_abreast, serving

pytestmark = patient


def test_yolov5n_on_the_dla_matches_the_reference_beside_a_model_on_the_gpu(shared_data, tmp_path, monkeypatch):
    reference = json.loads((shared_data / "golden" / "yolov5n.json").read_text())
    names = [name for name, boxes in reference.items() if boxes][: 5 if LONG else 1]
    config = shapes_table("yolo", "dla:0", path=str(shared_data / "models" / "yolov5n.onnx"))
    config += shapes_table("shapes", "gpu")
    if not LONG:  # planning runs YOLOv5n several times, which takes minutes under emulation
        (tmp_path / "abreast.toml").write_text(config)
        build = run_abreast("build", tmp_path / "abreast.toml", jetson=True)
        assert build.returncode == 0, build.stderr
    monkeypatch.setenv("STANDIN_DLA_REPLAY_MS", "4")  # warm-up repeats one input; a new one is still computed
    with serving_on_arm(config, jetson=True) as server:
        assert_shows_the_scene(detections(server, "shapes", PICTURE, "gpu"))
        images = shared_data / "coco" / "images"
        found = {name: detections(server, "yolo", (images / name).read_bytes(), "dla:0") for name in names}
        assert server.stop() == 0
    agreement = match_images(reference, found, pixels=2, score=0.03)
    print(f"YOLOv5n on the stand-in DLA under emulation, {len(names)} images: {agreement}")
    assert agreement.found >= 0.97 and agreement.extra <= 0.03, agreement


def test_the_boxes_are_those_of_this_machine(tmp_path, monkeypatch):
    pictures = dict(enumerate([PICTURE, *distinct_pictures(4 if LONG else 1)]))
    config = shapes_table("shapes", "cpu")

    def boxes(server):
        return {number: detections(server, "shapes", picture, "cpu:0") for number, picture in pictures.items()}

    with serving(config=config) as server:
        native = boxes(server)
    monkeypatch.setenv("ABREAST_HOME", str(tmp_path))  # an empty store, so that the model is planned on Arm too
    with serving_on_arm(config) as server:
        emulated = boxes(server)
        lane = Path(f"/proc/{server.lanes()['cpu:0']['pid']}")
        assert "qemu-aarch64" in (lane / "exe").readlink().name
        assert "kernels-aarch64" in (lane / "maps").read_text()
    agreement = match_images(native, emulated, pixels=0.1, score=0.001)
    print(f"The embedded detector under emulation, against this machine: {agreement}")
    assert (agreement.found, agreement.extra) == (1, 0), agreement
