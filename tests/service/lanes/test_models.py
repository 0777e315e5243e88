import gc
import weakref

import pytest

from engines.core.devices import Device
from engines.core.payloads import Options
from engines.core.plan import Artifact
from engines.tasks.warm_up import sample_payload
from service.lanes.messages import LaneModel, LaneSpec
from service.lanes.models import LoadedModels
from tests import graphs
from tests.engines.graph.plans import plan_for
from tests.heads import Detector, Form

MODELS = {
    "anchors": lambda path: Detector(Form("yolov5"), path).path,
    "masks": lambda path: Detector(Form("distributions", extras="masks", strides=(4, 8)), path).path,
    "key points": lambda path: Detector(Form("distributions", extras="keypoints"), path).path,
    "classes": graphs.classifier,
    "features": graphs.backbone,
}


@pytest.fixture
def no_collection():
    """A lane freezes what it loads at its start, so no collection would ever free a cycle in that."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("kind", MODELS)
def test_an_unloaded_model_is_freed_at_once(tmp_path, no_collection, kind):
    plan, folder = plan_for(MODELS[kind](tmp_path / "model.onnx"), "cpu")
    models = LoadedModels(LaneSpec(Device("cpu", 0), (), 1, 1, None, "text", -1, -1))
    model = models.load(LaneModel("a", Artifact(plan=plan, folder=folder), tuple("abcdefghij")))
    model.measure(most_runs=1)
    model.reply(model.processor.prepare(sample_payload(plan)), model.engine.slots[0], Options())
    parts = [weakref.ref(each) for each in (model, model.processor, model.engine, model.engine.slots[0])]
    del model
    models.unload("a")
    assert [each() for each in parts] == [None] * 4
