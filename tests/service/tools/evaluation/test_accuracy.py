import json
from pathlib import Path

import numpy as np
import pytest

from engines.core.errors import AbreastError
from engines.core.payloads import Classes, Detections, FeatureMaps, Poses, Segments
from engines.tasks.run_lengths import encode_mask
from service.tools.evaluation.accuracy import agreement, mean_average_precision
from service.tools.evaluation.annotations import COCO_IDS, locate_images, match_categories, read_annotations
from service.tools.evaluation.class_folders import match_folders
from service.tools.evaluation.figures import agreement_figures, describe


def detections(*rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Detections(100, 100, table[:, :4], table[:, 4], table[:, 5].astype(int))


def coco(tmp_path, names, used=None, files=("a.jpg",), encoding="utf-8", **replaced):
    """One box of 10x10 at the origin of the first image, for each used category."""
    content = {
        "images": [{"id": f"image {number}", "file_name": name} for number, name in enumerate(files)],
        "categories": [{"id": number, "name": name} for number, name in names.items()],
        "annotations": [
            {"id": 0, "image_id": "image 0", "category_id": c, "bbox": [0, 0, 10, 10]} for c in used or names
        ],
    }
    (tmp_path / "coco.json").write_text(json.dumps(content | replaced, ensure_ascii=False), encoding)
    return read_annotations(tmp_path / "coco.json")


@pytest.mark.parametrize(
    ("rows", "map50", "map50_95"),
    [
        ([(0, 0, 10, 10, 0.9, 0), (0, 0, 10, 10, 0.9, 1)], 1, 1),
        ([(0, 0, 10, 10, 0.9, 0), (0, 0, 10, 10, 0.9, 2)], 0.5, 0.5),  # a class missed, and one that is not labelled
        ([(0, 0, 10, 7.2, 0.9, 0), (0, 0, 10, 7.2, 0.9, 1)], 1, 0.5),  # passes five of the ten overlaps
        ([(50, 50, 60, 60, 0.9, 0), (0, 0, 10, 10, 0.8, 0), (0, 0, 10, 10, 0.9, 1)], 0.75, 0.75),
        ([], 0, 0),
    ],
)
def test_map_of_known_cases(tmp_path, rows, map50, map50_95):
    annotations = coco(tmp_path, {3: "cat", 7: "dog", 9: "unused"}, used=(3, 7), encoding="utf-16")
    scores = mean_average_precision(annotations, {0: 3, 1: 7}, {0: detections(*rows)})
    assert (scores.map50, scores.map50_95) == pytest.approx((map50, map50_95))


def test_images_without_any_label_cannot_be_scored(tmp_path):
    with pytest.raises(AbreastError, match="no box for these images"):
        mean_average_precision(coco(tmp_path, {1: "cat"}, files=("a.jpg", "b.jpg")), {0: 1}, {1: detections()})


COCO = {number: "person" if number == 1 else f"thing {number}" for number in COCO_IDS}


@pytest.mark.parametrize(
    ("categories", "used", "labels", "count", "expected"),
    [
        ({1: "Traffic_Light", 2: "café"}, None, ("cafe\u0301", "other", "traffic light"), 3, {0: 2, 2: 1}),
        ({0: "dog", 1: "dog", 2: "cat"}, (1, 2), ("cat", "dog"), 2, {0: 2, 1: 1}),
        ({5: "b", 2: "a"}, None, None, 2, {0: 2, 1: 5}),
        ({1: "cat", 2: "tv"}, None, ("cat", "tvmonitor"), 2, {0: 1, 1: 2}),
        ({1: "cat", 2: "dog"}, None, ("dog",), 1, {0: 2}),
        (COCO, None, None, 80, dict(enumerate(COCO_IDS))),
        ({1: "person", 90: "toothbrush"}, None, None, 80, dict(enumerate(COCO_IDS))),
    ],
)
def test_classes_are_matched_with_categories(tmp_path, categories, used, labels, count, expected):
    assert match_categories(coco(tmp_path, categories, used), labels, count)[0] == expected


@pytest.mark.parametrize(("labels", "count"), [(("dog", "kitten"), 2), (("ant", "bee"), 2), (None, 3)])
def test_classes_are_not_matched_by_guessing(tmp_path, labels, count):
    with pytest.raises(AbreastError, match=r"cannot be matched.*--labels"):
        match_categories(coco(tmp_path, {1: "cat", 2: "dog"}), labels, count)


def test_listed_images_are_found_however_their_paths_were_written(tmp_path):
    files = [Path(name) for name in ("set/day/1.jpg", "set/night/1.jpg", "set/B.JPG", "set/unlisted.jpg")]
    listed = ("C:\\data\\night\\1.jpg", "absent.jpg", "images/b.jpg", "day/1.jpg")
    assert locate_images(coco(tmp_path, {1: "a"}, files=listed), files) == {0: files[1], 2: files[2], 3: files[0]}
    for listed, message in ((["1.jpg"], "Both"), (["absent.jpg"], "None of"), (["x/b.jpg", "y/b.jpg"], "two images")):
        with pytest.raises(AbreastError, match=message):
            locate_images(coco(tmp_path, {1: "a"}, files=listed), files)


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"annotations": [{"image_id": "image 0", "caption": "a cat"}]}, r"annotations\.0\.category_id"),
        ({"annotations": [{"image_id": 4, "category_id": 1, "bbox": [0, 0, 1, 1]}]}, "is not listed"),
        ({"categories": [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]}, "unique"),
        ({"images": None}, "not a COCO detection file"),
    ],
)
def test_faulty_annotations_are_refused(tmp_path, replaced, message):
    with pytest.raises(AbreastError, match=message):
        coco(tmp_path, {1: "cat"}, **replaced)


BOX = (0, 0, 10, 10)


@pytest.mark.parametrize(
    ("rows", "share"),
    [
        ([(0, 0, 10, 9, 0.8, 0)], 1),
        ([(*BOX, 0.2, 0)], 1),  # just under the threshold is no miss
        ([(*BOX, 0.9, 0), (50, 50, 60, 60, 0.2, 0)], 1),
        ([(*BOX, 0.9, 0), (0, 0, 10, 9, 0.9, 0)], 2 / 3),
        ([(*BOX, 0.9, 1)], 0),
        ([(0, 0, 10, 4, 0.9, 0)], 0),
        ([], 0),
    ],
)
def test_agreement_of_boxes(rows, share):
    assert agreement([detections((*BOX, 0.9, 0))], [detections(*rows)]).agreement == pytest.approx(share)


def test_finding_nothing_is_not_agreement():
    with pytest.raises(AbreastError, match="nothing to compare"):
        agreement([detections()], [detections()])


def test_agreement_of_classes():
    def best(class_id, score):
        return Classes(1, 1, np.array([score]), np.array([class_id]))

    result = agreement([best(1, 0.9), best(2, 0.5)], [best(1, 0.7), best(3, 0.5)])
    assert (result.agreement, result.compared, result.mean_score_difference) == pytest.approx((0.5, 2, 0.1))
    assert result.by_class == {1: (1, 1), 2: (0, 1)}


def test_each_category_has_its_own_precision(tmp_path):
    annotations = coco(tmp_path, {9: "unused", 7: "dog", 3: "cat"}, used=(3, 7))
    scores = mean_average_precision(annotations, {0: 3, 1: 7}, {0: detections((0, 0, 10, 7.2, 0.9, 1))})
    assert scores.by_category == {3: (0, 0), 7: pytest.approx((1, 0.5))}


@pytest.mark.parametrize(
    ("folders", "labels", "expected"),
    [
        (["Hot_dog", "crane", "other"], ["crane", "hot dog, frank", "crane"], {"Hot_dog": {1}, "crane": {0, 2}}),
        (["2", "0"], None, {"2": {2}, "0": {0}}),
        (["2", "0"], ["0", "2", "x"], {"2": {1}, "0": {0}}),
        (["n03", "n01", "n02"], ["a", "b", "c"], {"n01": {0}, "n02": {1}, "n03": {2}}),
        (["day", "night"], None, {}),
        (["2024", "1"], None, {}),
    ],
)
def test_folders_are_matched_with_classes(folders, labels, expected):
    assert match_folders(folders, labels, 3).classes == expected


def described(found, exact):
    figures = agreement_figures(found, exact, ["cat"])
    return " ".join(describe("m", {"device": "gpu", "precision": "int8", "images": len(found), **figures}).split())


def test_masks_and_key_points_are_held_against_those_of_fp32():
    box = vars(detections((*BOX, 0.9, 0)))
    masks = [Segments(**box, masks=[encode_mask(np.ones((10, tall), bool), 0, 0, 100, 100)]) for tall in (10, 8)]
    assert described(masks[:1], masks[1:]).endswith("Mean IoU of their masks 0.8000")
    exact = np.array([[[0, 0, 0.9], [5, 5, 0.9], [9, 9, 0.1]]])
    poses = [Poses(**box, keypoints=exact + shift) for shift in (np.array([[3, 4, 0], [0, 1, 0], [50, 0, 0]]), 0)]
    assert described(poses[:1], poses[1:]).endswith("Mean shift of key points, px 3.0000")


def test_features_agree_as_far_as_their_worst_output_points_the_same_way():
    def features(*vector):
        return FeatureMaps(1, 1, {"zeros": np.zeros(3), "vector": np.array([vector])})

    found = [features(6, 8), features(2, 0), features(np.nan, 0)]
    assert described(found[:2], [features(1, 0)] * 2).endswith("0.8000 on average, and at least 0.6000")
    assert described(found[2:], [features(1, 0)]).endswith("at least 0.0000")
