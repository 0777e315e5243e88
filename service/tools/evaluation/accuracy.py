"""Scores a model's results against labels, or against its own results in FP32."""

import contextlib
import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from engines.builds.loading import open_engine, open_parts
from engines.core.devices import Device
from engines.core.errors import AbreastError, InputError
from engines.core.payloads import Classes, Detections, EncodedImage, FeatureMaps, Options, Poses, Result, Segments
from engines.core.plan import Artifact
from engines.tasks.processor import Processor
from engines.tasks.run_lengths import decode_mask
from service.common.boxes import iou
from service.tools.evaluation.annotations import Annotations

# As YOLOv5's val.py scores, so that the figures compare with published ones.
MAP_OPTIONS = Options(conf=0.001, iou=0.6, max_det=300, multi_label=True)
# Boxes count from the serving default. Their partners may score less, so that a box at the threshold is no miss.
CONFIDENT = Options().conf
AGREEMENT_OPTIONS = Options(conf=0.1)
SAME_BOX_IOU = 0.5
SEEN_KEYPOINT = 0.5
PATIENCE_S = 60.0


@dataclass(frozen=True)
class MeanAveragePrecision:
    map50: float
    map50_95: float
    by_category: dict[int, tuple[float, float]]  # the same two, for each category that has a box


@dataclass(frozen=True)
class Agreement:
    agreement: float  # the share of `compared` on which both sides agree
    compared: int  # confident boxes of both sides, or images
    mean_score_difference: float
    by_class: dict[int, tuple[int, int]]  # agreed and compared; an image counts for its class in FP32
    mean_iou: float | None = None
    mean_mask_iou: float | None = None
    mean_keypoint_distance: float | None = None  # in pixels, of those that FP32 sees


def run_images(
    artifact: Artifact, device: Device, files: Sequence[Path], options: Options, threads: int = 1
) -> Iterator[Result]:
    processor = Processor(artifact)
    with (
        open_engine(artifact, device, timeout_s=PATIENCE_S, cpu_threads=threads) as engine,
        open_parts(artifact) as parts,
    ):
        for path in files:
            try:
                yield processor.run(engine, EncodedImage(path.read_bytes()), options, parts)
            except InputError as error:
                raise AbreastError(f"{path} cannot be scored; replace or remove it. {error}") from error


def require_pycocotools() -> None:
    try:
        import pycocotools.cocoeval  # noqa: F401
    except ImportError as error:
        raise AbreastError("mAP needs pycocotools. Install it with: pip install 'abreast[eval]'") from error


def mean_average_precision(
    annotations: Annotations, categories: Mapping[int, int], results: Mapping[int, Result]
) -> MeanAveragePrecision:
    """`categories` gives the category of each class number, and `results` are by image id."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def indexed(rows: list[dict[str, object]]) -> COCO:
        coco = COCO()
        # Ids count from 1, since pycocotools takes a match with id 0 for no match.
        coco.dataset = {
            "images": [{"id": image} for image in results],
            "categories": [{"id": category.id} for category in annotations.categories],
            "annotations": [{"id": number, **row} for number, row in enumerate(rows, 1)],
        }
        coco.createIndex()
        return coco

    labelled: list[dict[str, object]] = [
        {**box.model_dump(), "bbox": list(box.bbox), "area": box.bbox[2] * box.bbox[3]}
        for box in annotations.annotations
        if box.image_id in results
    ]
    found: list[dict[str, object]] = []
    for image, result in results.items():
        assert isinstance(result, Detections)
        for (x1, y1, x2, y2), score, class_id in zip(
            result.boxes.tolist(), result.scores.tolist(), result.class_ids.tolist(), strict=True
        ):
            if class_id in categories:
                box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "score": score}
                found.append({"image_id": image, "category_id": categories[class_id], **box})
    with contextlib.redirect_stdout(io.StringIO()):
        scoring = COCOeval(indexed(labelled), indexed(found), "bbox")
        scoring.params.areaRng, scoring.params.areaRngLbl = scoring.params.areaRng[:1], ["all"]
        scoring.params.maxDets = scoring.params.maxDets[-1:]
        scoring.evaluate()
        scoring.accumulate()
    precision = scoring.eval["precision"]  # by IoU threshold first; -1 for a category with no label
    if not (precision >= 0).any():
        raise AbreastError("The annotations hold no box for these images. Check that the two belong together.")
    by_category = {
        int(category): (float(precision[0, :, index].mean()), float(precision[:, :, index].mean()))
        for index, category in enumerate(scoring.params.catIds)
        if precision[:, :, index].min() >= 0
    }
    map50, map50_95 = np.mean(list(by_category.values()), axis=0).tolist()
    return MeanAveragePrecision(map50, map50_95, by_category)


def agreement(references: Sequence[Result], results: Sequence[Result]) -> Agreement:
    pairs = list(zip(references, results, strict=True))
    compared: Counter[int] = Counter()
    agreed: Counter[int] = Counter()
    overlaps, differences, mask_overlaps, distances = [], [], [], []
    for reference, result in pairs:
        if isinstance(reference, Classes) and isinstance(result, Classes):
            best = reference.class_ids[:1].tolist()
            compared.update(best)
            agreed.update(best if best == result.class_ids[:1].tolist() else [])
            differences.append(abs(reference.scores[:1].sum() - result.scores[:1].sum()))
            continue
        assert isinstance(reference, Detections) and isinstance(result, Detections)
        for side in (reference, result):
            compared.update(side.class_ids[side.scores >= CONFIDENT].tolist())
        for ours, theirs, overlap in _matches(reference, result):
            scores = reference.scores[ours], result.scores[theirs]
            if confident := sum(int(score >= CONFIDENT) for score in scores):
                agreed[int(reference.class_ids[ours])] += confident
                overlaps.append(overlap)
                differences.append(abs(scores[0] - scores[1]))
                if isinstance(reference, Segments) and isinstance(result, Segments):
                    mask_overlaps.append(_mask_iou(reference.masks[ours], result.masks[theirs], result))
                if isinstance(reference, Poses) and isinstance(result, Poses):
                    exact, found = reference.keypoints[ours], result.keypoints[theirs]
                    distances += np.hypot(*(exact - found)[exact[:, 2] >= SEEN_KEYPOINT, :2].T).tolist()
    if not compared:
        raise AbreastError(
            "The model finds nothing in these images, so there is nothing to compare. Give images of what it detects."
        )
    return Agreement(
        agreed.total() / compared.total(),
        compared.total(),
        float(np.mean(differences or 0)),
        {class_id: (agreed[class_id], count) for class_id, count in compared.items()},
        None if isinstance(references[0], Classes) else float(np.mean(overlaps or 0)),
        *(float(np.mean(values)) if values else None for values in (mask_overlaps, distances)),
    )


def _mask_iou(first: str, second: str, image: Detections) -> float:
    ours, theirs = (decode_mask(counts, image.width, image.height) for counts in (first, second))
    union = np.count_nonzero(ours | theirs)
    return np.count_nonzero(ours & theirs) / union if union else 1.0


def cosine_similarity(reference: Result, result: Result) -> float:
    """Of the output that differs most. One that is not finite scores 0."""
    assert isinstance(reference, FeatureMaps) and isinstance(result, FeatureMaps)
    similarities = []
    for name, values in reference.arrays.items():
        exact, found = (np.ravel(array).astype(np.float64) for array in (values, result.arrays[name]))
        with np.errstate(all="ignore"):
            cosine = exact @ found / (np.linalg.norm(exact) * np.linalg.norm(found))
        similarities.append(1.0 if np.array_equal(exact, found) else float(np.nan_to_num(cosine)))
    return min(similarities)


def _matches(reference: Detections, result: Detections) -> Iterator[tuple[int, int, float]]:
    """One to one and within a class, the most overlapping first."""
    overlaps = iou(reference.boxes, result.boxes) * (reference.class_ids[:, None] == result.class_ids)
    while overlaps.max(initial=0) >= SAME_BOX_IOU:
        ours, theirs = divmod(int(overlaps.argmax()), overlaps.shape[1])
        yield ours, theirs, float(overlaps[ours, theirs])
        overlaps[ours] = overlaps[:, theirs] = 0
