"""The figures of `abreast eval`: for the whole and for each class, with FP32's beside them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from engines.core.payloads import FeatureMaps, Result
from service.tools.evaluation.accuracy import agreement, cosine_similarity, mean_average_precision
from service.tools.evaluation.annotations import Annotations
from service.tools.evaluation.class_folders import ClassFolders, top_accuracy

Figures = dict[str, Any]

_HEADINGS = {"map50": "mAP50", "map50_95": "mAP50-95", "top1": "Top-1", "top5": "Top-5"}
_DIFFERENCES = {
    "mean_score_difference": "Mean difference in score",
    "mean_iou": "Mean IoU of matched boxes",
    "mean_mask_iou": "Mean IoU of their masks",
    "mean_keypoint_distance": "Mean shift of key points, px",
}


def detector_figures(
    annotations: Annotations, categories: Mapping[int, int], found: Mapping[int, Result], exact: Mapping[int, Result]
) -> Figures:
    ours = mean_average_precision(annotations, categories, found)
    fp32 = ours if exact is found else mean_average_precision(annotations, categories, exact)
    counts = Counter(box.category_id for box in annotations.annotations if box.image_id in found and not box.iscrowd)
    keys = ("map50", "map50_95")
    rows = [
        {
            "label": category.name,
            "count": counts[category.id],
            **dict(zip(keys, ours.by_category[category.id], strict=True)),
            "fp32": dict(zip(keys, fp32.by_category[category.id], strict=True)),
        }
        for category in annotations.categories
        if category.id in ours.by_category
    ]
    whole, reference = ({key: getattr(scores, key) for key in keys} for scores in (ours, fp32))
    return {**whole, "fp32": reference, "per_class": rows}


def classifier_figures(
    matched: ClassFolders, folders: Sequence[str | None], found: Sequence[Result], exact: Sequence[Result]
) -> Figures:
    """`folders` has each image's."""

    def scores(wanted: Callable[[str], bool]) -> Figures:
        places = [(at, name) for at, name in enumerate(folders) if name in matched.classes and wanted(name)]
        ours, fp32 = (
            top_accuracy([(name, side[at]) for at, name in places], matched.classes) for side in (found, exact)
        )
        return {"count": len(places), **ours, "fp32": fp32}

    rows = [{"label": name, **scores(name.__eq__)} for name in sorted(matched.classes)]
    whole = scores(lambda _: True)
    return {"classes": matched.how, "labelled": whole.pop("count"), **whole, "per_class": rows}


def agreement_figures(found: Sequence[Result], exact: Sequence[Result], labels: Sequence[str]) -> Figures:
    if isinstance(found[0], FeatureMaps):
        each = [cosine_similarity(*pair) for pair in zip(exact, found, strict=True)]
        return {"agreement": sum(each) / len(each), "compared": len(each), "least_similarity": min(each)}
    figures = asdict(agreement(exact, found))
    rows = [
        {"label": labels[class_id], "count": compared, "agreement": agreed / compared}
        for class_id, (agreed, compared) in sorted(figures.pop("by_class").items())
    ]
    return {**figures, "per_class": rows}


def describe(title: str, figures: Figures) -> str:
    precision = figures["precision"].upper()
    lines = [f"{title} on {figures['device']} in {precision}, {figures['images']} images"]
    if "least_similarity" in figures:
        mean, least = figures["agreement"], figures["least_similarity"]
        return f"{lines[0]}\nCosine similarity with FP32 on the CPU  {mean:.4f} on average, and at least {least:.4f}"
    keys = [key for key in _HEADINGS if key in figures]
    beside = not figures["device"].startswith("cpu")  # which is the reference itself
    if keys:
        rows = [[_HEADINGS[key], *_cells(figures, key, beside)] for key in keys]
        lines += _columns([["", precision, "FP32 on the CPU", "Change"]] * beside + rows)
        lines.append(f"Classes were matched {figures['classes']}.")
    if "agreement" in figures:
        what = "best classes" if figures["mean_iou"] is None else "boxes"
        lines.append(f"Agreement with FP32 on the CPU  {figures['agreement']:.4f} of {figures['compared']} {what}")
        lines += [f"{words:32}{figures[key]:.4f}" for key, words in _DIFFERENCES.items() if figures[key] is not None]
    return "\n".join([*_class_table(figures, keys, beside), "", *lines])


def _class_table(figures: Figures, keys: Sequence[str], beside: bool) -> list[str]:
    counted = "Boxes" if "map50" in figures or figures["mean_iou"] is not None else "Images"
    headings = [cell for key in keys for cell in (_HEADINGS[key], *("FP32", "Change") * beside)] or ["Agreement"]
    rows = [
        [row["label"], str(row["count"])]
        + ([cell for key in keys for cell in _cells(row, key, beside)] or [f"{row['agreement']:.4f}"])
        for row in figures["per_class"]
    ]
    return _columns([["Class", counted, *headings], *rows])


def _cells(row: Figures, key: str, beside: bool) -> list[str]:
    ours, fp32 = round(row[key], 4), round(row["fp32"][key], 4)
    return [f"{ours:.4f}", *(f"{fp32:.4f}", f"{ours - fp32:+.4f}") * beside]


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
