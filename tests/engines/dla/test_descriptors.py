from dataclasses import replace

import pytest

from engines.core.plan import TensorSpec
from engines.dla.descriptors import Descriptor, Mismatch, match
from tests.engines.dla.loadables import spec

# From a real board: https://github.com/NVIDIA/cuda-samples/issues/192
IMAGE = Descriptor("input'", 1966080, (1, 4, 512, 960), 2, 4, 0, 12, 0, (1, 3840, 0, 0))
PLANAR = Descriptor("M0_519'", 131072, (1, 64, 32, 60), 1, 4, 3, 0, 0, (1, 64, 2048, 2048))
IMAGE_SPEC = spec("input", (1, 3, 512, 960), "int8", "dla_hwc4")
PLANAR_SPEC = spec("M0_519", (1, 64, 32, 60), "int8", "dla_linear")


def test_real_descriptors_match_in_any_order():
    assert match([PLANAR, IMAGE], [IMAGE_SPEC, PLANAR_SPEC]) == [PLANAR_SPEC, IMAGE_SPEC]


@pytest.mark.parametrize(
    "change",
    [
        {"name": "M0_519"},
        {"name": "renamed by the compiler"},
        {"strides": (0, 0, 0, 0)},
        {"strides": (1, 128, 4096, 4096), "size": 262144},
        {"data_format": 0},
    ],
)
def test_what_another_driver_might_report_still_matches(change):
    assert match([replace(PLANAR, **change), IMAGE], [IMAGE_SPEC, PLANAR_SPEC]) == [PLANAR_SPEC, IMAGE_SPEC]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 122880}, "122880 bytes, not the 131072"),
        ({"data_type": 2}, "data type 2, which is not int8"),
        ({"shape": (1, 63, 32, 60)}, "the shape"),
        ({"shape": (1, 65, 32, 60)}, "the shape"),
        ({"shape": (1, 64, 60, 32)}, "the shape"),
        ({"strides": (1, 32, 1024, 1024), "size": 65536}, "too short"),
        ({"strides": (1, 64, 4096, 4096)}, "planes of 4096 bytes"),
        ({"data_format": 3, "strides": (1, 1920, 61440, 61440), "size": 122880}, "not dla_linear"),
    ],
)
def test_a_disagreement_is_refused(change, message):
    with pytest.raises(Mismatch, match=message):
        match([replace(PLANAR, **change)], [PLANAR_SPEC])


def test_position_never_decides():
    twins = [PLANAR_SPEC, PLANAR_SPEC.model_copy(update={"name": "twin"})]
    with pytest.raises(Mismatch, match="neither name nor shape"):
        match([replace(PLANAR, name="0"), replace(PLANAR, name="1")], twins)
    with pytest.raises(Mismatch, match="cannot be paired"):
        match([PLANAR, PLANAR], twins)
    with pytest.raises(Mismatch, match="where the plan has"):
        match([PLANAR], twins)


def test_a_plan_that_cannot_describe_a_loadable_is_refused():
    with pytest.raises(Mismatch, match="no scale"):
        match([PLANAR], [PLANAR_SPEC.model_copy(update={"scale": None})])
    with pytest.raises(Mismatch, match="no DLA has"):
        match([PLANAR], [TensorSpec(name="M0_519", shape=(1, 64, 32, 60), dtype="float32")])
