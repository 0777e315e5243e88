import codecs

import pytest

from engines.core.devices import Device
from engines.core.errors import AbreastError
from service.config.labels import read_labels
from service.models.selection import load_config

CLEAN = """\
[server]
port = 8123

[admission]
policy = "turns"

[models.yolo]
path = "yolo.onnx"
devices = ["dla:1", "gpu"]
fallback = "cpu"
precision = "int8"
deadline_ms = 50
anchors = [[10, 13, 16, 30], [30, 61, 62, 45]]
preprocess = { resize = 235, crop = 224 }
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "yolo.onnx").touch()

    def load(content, flags=None):
        (tmp_path / "abreast.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "abreast.toml", flags)

    return load


def test_a_file_is_read_with_paths_relative_to_it(load, tmp_path):
    config = load(CLEAN)
    yolo = config.models["yolo"]
    assert (config.version, config.server.host, config.server.port) == (1, "127.0.0.1", 8123)
    assert (yolo.path, yolo.priority) == (tmp_path / "yolo.onnx", 2)
    assert (yolo.devices, yolo.fallback) == ((Device("dla", 1), Device("gpu")), Device("cpu"))
    assert yolo.build_config().anchors == ((10, 13, 16, 30), (30, 61, 62, 45))


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("dla:1", "DLA:1").replace("gpu", "Gpu").replace("int8", "INT8").replace("turns", "Turns"),
        CLEAN.replace("[[10, 13, 16, 30], [30, 61, 62, 45]]", "[[[10, 13], [16, 30]], [[30, 61], [62, 45]]]"),
        "version = 1\n" + CLEAN,
    ],
)
def test_a_file_as_people_save_it_gives_the_same(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("deadline_ms", "deadline", ["models.yolo.deadline", "Did you mean deadline_ms?"]),
        ("resize", "resise", ["models.yolo.preprocess.resise", "Did you mean resize?"]),
        ("[server]", "[sever]", ["Did you mean server?"]),
        ("dla:1", "npu", ["models.yolo.devices[0]", "'npu' is not a device"]),
        ('["dla:1", "gpu"]', "[]", ["models.yolo.devices", "empty"]),
        ("= 50", "= -1", ["models.yolo.deadline_ms is -1", "greater than 0"]),
        ("= 50", "= nan", ["models.yolo.deadline_ms"]),
        ("8123", "99999", ["server.port"]),
        ("turns", "best", ["admission.policy", "'contention'"]),
        ("yolo.onnx", "gone.onnx", ["models.yolo.path", "does not exist"]),
        ('path = "yolo.onnx"', "", ["models.yolo.path is missing"]),
        ('"turns"', "turns", ["not valid TOML", "line 5"]),
        ('"yolo.onnx"', '"C:\\models\\yolo.onnx"', ["line 8", "'single' quotes"]),
        ("port = ", "port =\xa0", ["line 2", "no-break space"]),
        ("[admission]", "[server]", ["line 4", "each table and key once"]),
        ("[server]", "version = 2\n[server]", ["Upgrade"]),
        ("[server]", '[deepstack]\nmodel = "yollo"\n[server]', ["deepstack.model", "Did you mean yolo?"]),
        ("models.yolo", 'models."a\\nb"', ["cannot stand in a URL"]),
        ("models.yolo", 'models."a/ready"', ["cannot stand in a URL"]),
        ("models.yolo", 'models."a/versions/2"', ["cannot stand in a URL"]),
    ],
)
def test_a_mistake_names_its_file_and_key(load, old, new, words):
    with pytest.raises(AbreastError) as caught:
        load(CLEAN.replace(old, new))
    for word in ["abreast.toml", *words]:
        assert word in str(caught.value)


def test_a_legacy_encoding_is_not_guessed(load):
    with pytest.raises(AbreastError, match=r"line 2.*Save the file as UTF-8"):
        load(("\n# caméra\n" + CLEAN).encode("cp1252"))


def test_a_file_of_another_kind_is_called_so(load, tmp_path):
    with pytest.raises(AbreastError, match="is not a text file"):
        load(b"\xff\xd8\xff\xe0\0\x10JFIF")
    with pytest.raises(AbreastError, match="is a folder"):
        load_config(tmp_path)
    (tmp_path / "a.yml").write_text("models:\n  yolo: {}")
    with pytest.raises(AbreastError, match="not YML"):
        load_config(tmp_path / "a.yml")


def test_a_tables_keys_are_listed_once(load):
    with pytest.raises(AbreastError, match="Did you mean priority") as caught:
        load(CLEAN + "deadline = 1\nprio = 1")
    assert str(caught.value).count("Known:") == 1


def test_model_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.onnx", "me@home.onnx"):
        (tmp_path / name).touch()
    models = load_config(None, ["a=a.onnx@DLA:0,gpu", "b=me@home.onnx", "c=me@home.onnx@cpu"]).models
    assert models["a"].devices == (Device("dla", 0), Device("gpu"))
    assert (models["b"].path, models["b"].devices) == (tmp_path / "me@home.onnx", None)
    assert (models["c"].path.name, models["c"].devices) == ("me@home.onnx", (Device("cpu"),))
    for flags, words in [(["a.onnx"], "NAME=PATH"), (["a=a.onnx@tpu"], "not a device"), (["a=a.onnx"] * 2, "Two")]:
        with pytest.raises(AbreastError, match=words):
            load_config(None, flags)


def test_a_file_with_no_models_serves_the_defaults_with_its_own_settings(load, caplog):
    caplog.set_level("INFO", "abreast")
    config = load("[server]\nport = 9")
    assert (config.server.port, list(config.models)) == (9, ["shapes-dla", "shapes-gpu"])
    assert "the default models are used" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "chat\nvélo, rouge\n人\n".encode()),
        ("labels.txt", "\ufeffchat \r\nvélo, rouge\r\n人\r\n\r\n".encode()),
        ("labels.txt", "chat\r\nvélo, rouge\r\n人".encode("utf-16")),
        ("labels.JSON", '["chat", "vélo, rouge", "人"]'.encode("utf-8-sig")),
        ("labels.json", '{"2": "人", "0": "chat", "1": "vélo, rouge"}'.encode()),
    ],
)
def test_labels_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_labels(tmp_path / name) == ("chat", "vélo, rouge", "人")
