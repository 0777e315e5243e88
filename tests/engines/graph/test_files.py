import subprocess
import sys

import onnx
import pytest

from engines.core.errors import ModelError
from engines.graph.files import source_files
from tests import graphs
from tests.engines.graph.plans import plan_for

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 7\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("best.pt", b"PK\x03\x04", "export.py --weights best.pt --include onnx"),
        ("BEST.PT", None, "PyTorch file"),
        ("best.engine", b"ftrt", "built engine.*best.pt"),
        ("renamed.onnx", b"PK\x03\x04archive", "PyTorch file or an archive"),
        ("renamed.onnx", b"ptrt\0\0", "TensorRT engine"),
        ("missing.onnx", None, "does not exist"),
        ("empty.onnx", b"", "is empty"),
        ("pointer.onnx", LFS_POINTER, "git lfs pull"),
        ("page.onnx", b"\n\n<!DOCTYPE html><html>", "web page"),
        ("photo.onnx", b"\xff\xd8\xff\xe0JFIF", "not an ONNX model"),
    ],
)
def test_other_files_get_their_remedy(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        source_files(tmp_path / name)


def test_a_folder_is_no_model(tmp_path):
    with pytest.raises(ModelError, match="is a folder"):
        source_files(tmp_path)


def test_a_model_cut_short_is_refused(tmp_path):
    path = graphs.classifier(tmp_path / "model.onnx")
    whole = path.read_bytes()
    for length in (2, len(whole) // 2, len(whole) - 3):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelError, match="cut short"):
            plan_for(path)


def test_a_self_contained_model_is_listed_without_importing_onnx(tmp_path):
    path = graphs.classifier(tmp_path / "my modèle.onnx")
    script = (
        "import sys, pathlib; from engines.graph.files import source_files; path = pathlib.Path(sys.argv[1]); "
        "assert source_files(path) == [path]; assert 'onnx' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_external_weights_are_listed_and_checked(tmp_path):
    path = graphs.detector(tmp_path / "model.onnx", external=True)
    weights = tmp_path / "model.onnx.data"
    assert source_files(path) == [path, weights]

    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"model\.onnx\.data is cut short"):
        plan_for(path)
    weights.write_bytes(LFS_POINTER)
    with pytest.raises(ModelError, match="git lfs pull"):
        plan_for(path)
    weights.unlink()
    with pytest.raises(ModelError, match=r"model\.onnx\.data, which is missing"):
        source_files(path)


def test_external_weights_are_found_through_a_link(tmp_path):
    (tmp_path / "release").mkdir()
    link = tmp_path / "current.onnx"
    link.symlink_to(graphs.detector(tmp_path / "release" / "model.onnx", external=True))
    assert plan_for(link)[0].decoding == "yolo_head"


def test_weights_outside_the_models_folder_are_not_read(tmp_path):
    path = graphs.detector(tmp_path / "model.onnx", external=True)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../model.onnx.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside its own folder"):
        source_files(tmp_path / "inner" / "model.onnx")
