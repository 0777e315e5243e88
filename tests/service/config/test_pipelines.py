from types import SimpleNamespace

import pytest

from engines.core.errors import AbreastError
from service.models.selection import load_config
from service.models.served import check_fit
from tests.scenes import shapes_table

PLANS = {
    "finder": SimpleNamespace(task="detect", image=True, question=None),
    "kinds": SimpleNamespace(task="classify", image=True, question=None),
    "raw": SimpleNamespace(task="raw", image=None, question=None),
}


def load(folder, keys, name="cars"):
    models = "".join(shapes_table(model, "cpu") for model in PLANS)
    (folder / "abreast.toml").write_text(f"{models}[pipelines.{name}]\n{keys}")
    config = load_config(folder / "abreast.toml")
    check_fit(config, PLANS, {"finder": ("car", "truck")})
    return config.pipelines[name]


def test_one_entry_or_class_needs_no_list(tmp_path):
    listed = load(tmp_path, 'detector = "finder"\ncrops = [{ model = "kinds", classes = ["car"] }]')
    assert load(tmp_path, 'detector = "finder"\ncrops = { model = "kinds", classes = "car" }') == listed
    assert load(tmp_path, 'detector = "finder"\n[[pipelines.cars.crops]]\nmodel = "kinds"\nclasses = "car"') == listed


@pytest.mark.parametrize(
    ("detector", "crops", "words"),
    [
        ("findr", '{ model = "kinds" }', ["pipelines.cars", "findr", "finder"]),
        ("finder", '{ model = "kind" }', ["pipelines.cars", "kinds"]),
        ("finder", '{ model = "cars" }', ["no model is named 'cars'"]),
        ("finder", "", ["crops", "empty"]),
        ("finder", '{ model = "kinds" }, { model = "kinds" }', ["twice"]),
        ("finder", '{ model = "kinds", max_cuont = 1 }', ["max_cuont", "max_count"]),
        ("finder", '{ model = "kinds", max_count = 0 }', ["max_count"]),
        ("finder", '{ model = "kinds", classes = [] }', ["classes", "empty"]),
        ("finder", '{ model = "kinds", classes = ["trcuk"] }', ["finder has no class 'trcuk'", "truck"]),
        ("finder", '{ model = "kinds", classes = [2] }', ["no class 2", "under 2"]),
        ("finder", '{ model = "raw" }', ["raw takes tensors"]),
        ("kinds", '{ model = "kinds" }', ["kinds is no detector"]),
    ],
)
def test_a_mistake_is_named_with_its_remedy(tmp_path, detector, crops, words):
    with pytest.raises(AbreastError) as raised:
        load(tmp_path, f'detector = "{detector}"\ncrops = [{crops}]')
    assert [word for word in words if word not in str(raised.value)] == []


def test_a_pipeline_cannot_have_a_models_name(tmp_path):
    with pytest.raises(AbreastError, match="Rename"):
        load(tmp_path, 'detector = "finder"\ncrops = [{ model = "kinds" }]', name="kinds")
