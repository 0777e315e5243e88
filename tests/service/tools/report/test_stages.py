"""Batches, segments and pipelines. In the example each p99 is 1.025 times its mean."""

import pytest

from service.config.toml_files import tomllib
from service.tools.report.capacity import _Search
from service.tools.report.figures import work_out
from service.tools.report.findings import profile_findings, profile_headline
from service.tools.report.profile_advice import profile_advice
from tests.service.tools.report.examples import staged

YOLO_ALONE_MS = 2 + 0.1 + 0.2 + 0.5 + 1.025 * (4 + 0.8 + 3.2)


def test_a_request_counts_all_its_segments_and_waits_for_a_whole_batch():
    figures = work_out(staged())
    yolo, _ = figures.requests
    assert yolo.alone_latency_ms == pytest.approx(YOLO_ALONE_MS)
    assert yolo.together_latency_ms == pytest.approx(YOLO_ALONE_MS + 1.025 * 1.6)
    assert figures.busy_latency_ms(yolo) == pytest.approx(yolo.together_latency_ms + 1.025 * 3.2)
    assert [entry.name for entry in figures.replicas][:2] == ["yolo (segment 1)", "yolo (segment 2)"]
    assert profile_headline(figures) == "yolo (segment 3) takes 50% longer beside resnet"
    text = " ".join(each.text for each in profile_findings(figures, None))
    assert "The slowdown costs yolo its deadline of 12 ms: a whole request takes 11.0 ms alone and 12.6 ms" in text
    assert "A batch of 4 takes resnet a mean of 3.20 ms, which gives 2.50 times the inputs a second" in text


def test_a_pipelines_crops_run_in_full_batches_and_a_padded_one():
    (pipeline,) = work_out(staged()).pipelines
    detector, crops = pipeline.stages
    assert (detector.runs, detector.total_ms) == (3, pytest.approx(YOLO_ALONE_MS))
    assert (crops.inputs, crops.runs, crops.prepare_ms, crops.run_ms, crops.finish_ms) == (7, 2, 2.1, 6.56, 0.7)
    assert pipeline.least_ms == pytest.approx(YOLO_ALONE_MS + 9.36)
    assert pipeline.least_with_one_crop_ms == pytest.approx(YOLO_ALONE_MS + 0.4 + 2.05)


@pytest.mark.parametrize(("pipeline_ms", "words"), [(15, "Crops will be left out."), (13, "too short even for one.")])
def test_advice_names_only_tables_that_a_configuration_has(pipeline_ms, words):
    advice = list(profile_advice(work_out(staged(pipeline_ms=pipeline_ms))))
    tables = [tomllib.loads(each.toml) for each in advice if each.toml]
    assert {name for each in tables for name in each.get("models", ())} == {"yolo", "resnet"}
    assert {"pipelines": {"my cars": {"deadline_ms": 24}}} in tables
    assert any(each.text.endswith(words) for each in advice)
    assert not any("other DLA core" in each.title for each in advice), "its segments are not two models"


def test_a_model_in_segments_is_as_fast_as_its_busiest_device():
    assert _Search(work_out(staged())).alone == pytest.approx({"yolo": 1000 / 7.2, "resnet": 500})
