import json

import pytest

from engines.builds.building import build_artifact, toolchain
from engines.builds.store import Store
from engines.core.errors import DeviceUnavailable
from engines.core.plan import BuildConfig
from tests import graphs
from tests.engines.gpu.standins import standins_fixture  # noqa: F401
from tests.segmented import segmented_classifier
from tests.servers import run_abreast


def test_without_a_gpu_the_error_names_the_segment_and_the_setting(standins, tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_NO_GPU", "1")
    standins()
    toolchain.cache_clear()
    settings = BuildConfig(path=segmented_classifier(tmp_path / "m.onnx"), unsupported_on="gpu")
    with pytest.raises(DeviceUnavailable, match=r'segment 2 needs the GPU\. .+ Remove unsupported_on = "gpu"'):
        build_artifact(settings, "dla", Store(tmp_path / "store"), lambda text: None)
    toolchain.cache_clear()


def test_pruning_keeps_a_models_part_and_eval_runs_it(tmp_path):
    def abreast(*arguments):
        run = run_abreast(*arguments, "--json", jetson=True, cwd=tmp_path, env={"ABREAST_HOME": tmp_path})
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout)

    segmented_classifier(tmp_path / "m.onnx")
    graphs.pictures(tmp_path / "images", 3)
    (tmp_path / "a.toml").write_text('[models.m]\npath = "m.onnx"\ndevices = ["dla:0"]\nunsupported_on = "gpu"')
    figures = abreast("eval", "m.onnx", "--images", "images", "--unsupported-on", "gpu")
    assert (figures["device"], figures["agreement"]) == ("dla:0", 1) and figures["mean_score_difference"] < 0.01
    (part,) = tmp_path.glob("store/gpu/*/plan.json")
    (build,) = abreast("build", "a.toml", "--prune")["builds"]
    assert (build["segments"], build["parts"]) == (["dla", "gpu", "dla"], [str(part.parent)])
    kept = sorted(path.parts[-3] for path in tmp_path.glob("store/*/*/plan.json"))
    assert kept == ["dla", "gpu", "plans", "plans"]
