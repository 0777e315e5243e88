"""Class names."""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml

from engines.core.errors import AbreastError
from engines.core.plan import Plan
from engines.core.textfiles import read_text
from service.config.validation import suggest

_NUMBERED = re.compile(r"""["']?([0-9]{1,9})(?:\.0+)?["']?(?:\s*[:,;=]|\s+-\s|[.)]\s|\s)\s*(\S.*)""")
_QUOTED = re.compile(r"""(["'])((?:(?!\1).|\1\1)*)\1""")
_ITEM = re.compile(r"""\s*("[^"]*"|'(?:[^']|'')*'|[^,;\t\n]+)""")
_YAML_NAMES = re.compile(r"^names *:(.*(?:\n(?:[ \t\]}#-].*)?$)*)", re.MULTILINE)
_NAME_ON_A_LINE = re.compile(
    r"""^[ \t]*(?:(-|[0-9]+ *:) +(".*?"[,;]? *|'.*?'[,;]? *|[^\s\[{#].*?))?(?:(?:^|[ \t])#.*)?$""", re.MULTILINE
)
_NAME_IN_BRACKETS = re.compile(
    r"""(?<!\S)#.*|[,;\t]|("[^"]*"|'(?:[^']|'')*'|[^][{}\s,;](?:[^][{}\s,;]|[ \n]+(?=[^][{}\s,;#]))*)"""
)
_AS_JSON = 'write a JSON list, such as ["cat", "dog"]'


def labels_for(model: str, plan: Plan, path: Path | None) -> tuple[str, ...]:
    """From the user's file, else the model's metadata, else the class numbers."""
    if path is None:
        return plan.labels or tuple(str(number) for number in range(plan.class_count))
    labels = read_labels(path)
    if len(labels) == 1 and plan.class_count > 1:  # only the count tells a list on one line from a name with commas
        labels = _items(labels[0])
    if len(labels) != plan.class_count:
        raise AbreastError(
            f"{path} (models.{model}.labels) has {len(labels)} name{'s' * (len(labels) != 1)}, and the model has "
            f"{plan.class_count} classes. Give one name a line, in the order of the classes, with no heading."
        )
    return labels


def count_labels(path: Path) -> int | None:
    """None for a single line that could be one name or a list."""
    labels = read_labels(path)
    return None if len(labels) == 1 and len(_items(labels[0])) > 1 else len(labels)


def read_labels(path: Path) -> tuple[str, ...]:
    """One name a line, numbered or not; a list or an object by class number; or the names of a YOLO data.yaml."""
    text, suffix = read_text(path).replace("\N{NO-BREAK SPACE}", " ").strip(), path.suffix.lower()
    if suffix in (".yaml", ".yml") or _YAML_NAMES.search(text):
        return _from_yaml(path, text)
    if suffix == ".json" or text[:1] + text[-1:] in ("[]", "{}"):
        return _from_literal(path, text)
    return _from_lines(path, text.split("\n"))


def _from_lines(path: Path, lines: Sequence[str]) -> tuple[str, ...]:
    lines = [text for line in lines if (text := line.strip())]
    for mark in ",;":  # after every name but perhaps the last, it is a separator and no part of them
        if len(lines) > 1 and all(line.endswith(mark) for line in lines[:-1]):
            lines = [text for line in lines if (text := line.rstrip(mark).rstrip())]
    numbered = [(int(match[1]), match[2]) for line in lines if (match := _NUMBERED.fullmatch(line))]
    # Numbers from 2 up belong to the names, as in "30 km/h", and so do those of a few lines among many.
    if 2 * len(numbered) <= len(lines) or min(numbered)[0] > 1:
        return tuple(map(_unquoted, lines))
    names = dict(numbered)
    if bare := next((line for line in lines if not _NUMBERED.fullmatch(line)), None):
        fault = f"{bare[:60]!r} is not a number and a name"
    elif (gap := next((number for number in range(len(lines)) if number not in names), None)) is not None:
        fault = f"none has the number {gap}"
    else:
        return tuple(_unquoted(names[number]) for number in range(len(lines)))
    raise AbreastError(
        f"{path}: the lines are numbered, but {fault}. Number the classes from 0 with no gap, or leave the numbers "
        f"out. If they are part of the names, {_AS_JSON}."
    )


def _from_literal(path: Path, text: str) -> tuple[str, ...]:
    """JSON, or what Python prints for a list or a dictionary."""
    for parse in (json.loads, ast.literal_eval):
        try:
            names = parse(text)
            if isinstance(names, dict):
                by_number = {str(number): name for number, name in names.items()}
                names = [by_number[str(number)] for number in range(len(names))]
        except (ValueError, KeyError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return tuple(names)
    raise AbreastError(f'{path} holds no class names. Write it as ["cat", "dog"] or {{"0": "cat", "1": "dog"}}.')


def _from_yaml(path: Path, text: str) -> tuple[str, ...]:
    """Only the entry `names`, since the rest often is no valid YAML, as with a Windows path in double quotes."""
    found = _YAML_NAMES.search(text)
    entry = "\n" * text.count("\n", 0, found.start()) + _with_names_quoted(found[1]) if found else ""
    try:
        # Nodes, not values: nothing is converted, no alias is expanded, and a number that is given twice shows.
        names = yaml.compose(entry, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        fault = "they are nested too deeply" if isinstance(error, RecursionError) else " ".join(str(error).split())
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            fault = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise AbreastError(
            f"{path}: the names are not valid YAML ({fault}). Write them as names: [cat, dog]."
        ) from None
    if isinstance(names, yaml.SequenceNode) and all(map(_is_text, names.value)):
        return tuple(_unquoted(name.value.strip()) for name in names.value)
    if isinstance(names, yaml.MappingNode) and all(
        _is_text(number) and number.value.isdecimal() and _is_text(name) for number, name in names.value
    ):
        return _from_lines(path, [f"{number.value}: {name.value}" for number, name in names.value])
    raise AbreastError(f"{path} holds no list of names, such as names: [cat, dog]. Add one, or give one name a line.")


def _with_names_quoted(entry: str) -> str:
    """People type names such as ?, *, !x and a: b bare, and indent with tabs. YAML would take those for its syntax."""

    def quoted(name: str) -> str:
        return "'" + name.replace("'", "''") + "'"

    opening = re.sub(r"#.*", "", entry).lstrip()[:1]
    if opening == "[":
        return _NAME_IN_BRACKETS.sub(lambda match: f"{quoted(match[1])}," if match[1] else "", entry)
    if opening == "{":
        return entry
    return _NAME_ON_A_LINE.sub(lambda match: f"{match[1]} {quoted(match[2])}" if match[1] else "", entry)


def _is_text(node: object) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.value != ""


def _items(line: str) -> tuple[str, ...]:
    return tuple(_unquoted(item.strip()) for item in _ITEM.findall(line) if item.strip())


def _unquoted(name: str) -> str:
    match = _QUOTED.fullmatch(name)
    return match[2].replace(match[1] * 2, match[1]) if match else name


def class_ids(wanted: Iterable[int | str], labels: Sequence[str], where: str) -> frozenset[int]:
    """For a table's labels and class numbers. `where` names the key and the model, for the error."""
    ids: set[int] = set()
    for each in wanted:
        if not (found := {number for number, label in enumerate(labels) if each in (number, label)}):
            remedy = suggest(each, labels) if isinstance(each, str) else f"Give a number under {len(labels)}"
            raise AbreastError(f"{where} has no class {each!r}. {remedy}.")
        ids |= found
    return frozenset(ids)
