"""A classifier's labelled images, in a folder for each class, and its top-1 and top-5 accuracy on them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from engines.core.payloads import Classes, Result
from service.tools.evaluation.annotations import plain_name


@dataclass(frozen=True)
class ClassFolders:
    classes: dict[str, set[int]]  # by folder; several where the model has one name twice
    how: str
    unmatched: list[str]


def folder_of(root: Path, file: Path) -> str | None:
    first, *rest = file.relative_to(root).parts
    return first if rest else None


def match_folders(folders: Collection[str], labels: Sequence[str] | None, class_count: int) -> ClassFolders:
    """By name, else by number, else in the order of their names, which is how training sets number them."""
    whole, synonyms = defaultdict(set), defaultdict(set)
    for number, label in enumerate(labels or ()):
        whole[plain_name(label)].add(number)
        for synonym in label.split(","):  # as in ImageNet's "tench, Tinca tinca"
            synonyms[plain_name(synonym)].add(number)
    classes = {name: found for name in folders if (found := whole[plain_name(name)] or synonyms[plain_name(name)])}
    how = "by name"
    if not classes and all(name.isdecimal() and int(name) < class_count for name in folders):
        classes, how = {name: {int(name)} for name in folders}, "by number"
    elif not classes and len(folders) == class_count:
        classes, how = {name: {number} for number, name in enumerate(sorted(folders))}, "in the order of their names"
    return ClassFolders(classes, how, sorted(set(folders) - set(classes)))


def top_accuracy(rows: Sequence[tuple[str, Result]], classes: Mapping[str, set[int]]) -> dict[str, float]:
    """Each row has an image's folder and its result."""

    def is_among(folder: str, result: Result, count: int) -> bool:
        assert isinstance(result, Classes)
        return not classes[folder].isdisjoint(result.class_ids[:count].tolist())

    return {f"top{count}": sum(is_among(*row, count) for row in rows) / len(rows) for count in (1, 5)}
