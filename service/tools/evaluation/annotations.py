"""Labelled boxes in COCO's format, and how they line up with a folder of images and a model's classes."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from pydantic import BaseModel, FiniteFloat, ValidationError

from engines.core.errors import AbreastError
from engines.core.textfiles import read_text

# COCO numbers its 80 classes from 1 to 90 with gaps, and YOLO from 0 to 79.
COCO_IDS = tuple(number for number in range(1, 91) if number not in {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


class Image(BaseModel):
    id: int | str
    file_name: str


class Category(BaseModel):
    id: int
    name: str


class Box(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: int = 0


class Annotations(BaseModel):
    images: list[Image]
    categories: list[Category]
    annotations: list[Box]


def read_annotations(path: Path) -> Annotations:
    """Images get their position as their id, whatever kind of id the file has."""
    try:
        read = Annotations.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise AbreastError(
            f"{path} is not a COCO detection file ({place + ': ' if place else ''}{first['msg']}). "
            "It needs images, categories, and annotations with a bbox each."
        ) from error
    positions = {str(image.id): position for position, image in enumerate(read.images)}
    categories = {category.id for category in read.categories}
    if len(positions) != len(read.images) or len(categories) != len(read.categories):
        raise AbreastError(f"{path} gives one id to two images or to two categories. Make the ids unique.")
    for number, box in enumerate(read.annotations):
        if str(box.image_id) not in positions or box.category_id not in categories:
            raise AbreastError(
                f"{path}: annotations.{number} is of image {box.image_id} and category {box.category_id}, and one of "
                "the two is not listed. List it, or remove the annotation."
            )
        box.image_id = positions[str(box.image_id)]
    for position, image in enumerate(read.images):
        image.id = position
    return read


def locate_images(annotations: Annotations, files: Sequence[Path]) -> dict[int, Path]:
    """The file of each listed image that is there, by id: the one whose path ends most like the listed one."""

    def backwards(path: str) -> list[str]:
        return normalize("NFC", path).strip().replace("\\", "/").split("/")[::-1]

    def likeness(listed: list[str], file: Path) -> list[tuple[bool, bool]]:
        parts = zip(listed, backwards(str(file)), strict=False)
        return [(ours.casefold() == theirs.casefold(), ours == theirs) for ours, theirs in parts]

    by_name = defaultdict(list)
    for file in files:
        by_name[backwards(file.name)[0].casefold()].append(file)
    found: dict[int, Path] = {}
    for position, image in enumerate(annotations.images):
        listed = backwards(image.file_name)
        if candidates := by_name[listed[0].casefold()]:
            best, *others = sorted(candidates, key=lambda file: likeness(listed, file), reverse=True)
            if others and likeness(listed, best) == likeness(listed, others[0]):
                raise AbreastError(f"Both {best} and {others[0]} could be {image.file_name}. Give only its folder.")
            found[position] = best
    if not found:
        raise AbreastError("None of the images that the annotations list is in the folder. Check both paths.")
    if len(set(found.values())) != len(found):
        raise AbreastError("The annotations list one file as two images. Give the folder that holds them all.")
    return found


def plain_name(name: str) -> str:
    return " ".join(normalize("NFC", name).casefold().replace("_", " ").split())


def match_categories(
    annotations: Annotations, labels: Sequence[str] | None, class_count: int
) -> tuple[dict[int, int], str]:
    """The category of each class number, and in words how they were matched."""
    used = {box.category_id for box in annotations.annotations}
    # Where two categories have one name, as with the unused parent that some tools add, the labelled one wins.
    ids = {
        plain_name(category.name): category.id
        for category in sorted(annotations.categories, key=lambda c: c.id in used)
    }
    by_name = {number: ids[plain_name(label)] for number, label in enumerate(labels or ()) if plain_name(label) in ids}
    if by_name and used <= set(by_name.values()):
        return by_name, "by name"
    listed = sorted(category.id for category in annotations.categories)
    if class_count == len(COCO_IDS) and (listed == list(COCO_IDS) or (ids.get("person") == 1 and max(listed) > 80)):
        numbered, how = dict(enumerate(COCO_IDS)), "as COCO's 80 classes"
    else:
        numbered, how = dict(enumerate(listed)) if len(listed) == class_count else {}, "in the order of their ids"
    # Names that are spelt otherwise ("tvmonitor") do no harm as long as those that do match bear the numbering out.
    if numbered and (by_name or not labels) and all(numbered[number] == by_name[number] for number in by_name):
        return numbered, how
    if len(by_name) == class_count:
        return by_name, "by name; labelled categories that the model lacks score zero"
    unknown = [c.name for c in annotations.categories if c.id in used and c.id not in by_name.values()]
    raise AbreastError(
        f"The model's {class_count} classes cannot be matched with the {len(listed)} categories"
        + (f": it has no class {', '.join(map(repr, unknown[:5]))}. " if labels else ", since it has no names. ")
        + "Give --labels with the categories' names in the model's order, one a line."
    )
