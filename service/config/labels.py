"""Class names."""

import ast
import json
import re
from collections.abc import Sequence
from pathlib import Path

from engines.core.errors import AbreastError
from engines.core.plan import Plan
from engines.core.textfiles import read_text

_NUMBERED = re.compile(r"""["']?([0-9]{1,9})(?:\.0+)?["']?(?:\s*[:,;=]|\s+-\s|[.)]\s|\s)\s*(\S.*)""")
_QUOTED = re.compile(r"""(["'])((?:(?!\1).|\1\1)*)\1""")
_ITEM = re.compile(r"""\s*("[^"]*"|'(?:[^']|'')*'|[^,;\t\n]+)""")
_YAML_NAMES = re.compile(r"^names *:(.*(?:\n(?:[ \t\]}#-].*)?$)*)", re.MULTILINE)
_YAML_COMMENT = re.compile(r"""(?<!\w)("[^"\n]*"|'[^'\n]*')|(?:^|[ \t])#.*""", re.MULTILINE)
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
    """The forms that YOLO's tools write. Any other is refused, since this is no whole YAML reader."""
    found = _YAML_NAMES.search(text)
    block = _YAML_COMMENT.sub(lambda match: match[1] or "", found[1]).strip() if found else ""
    lines = [line.strip() for line in block.split("\n") if line.strip()]
    if re.fullmatch(r"\[[^][{}]*\]", block):
        return _items(" ".join(lines)[1:-1])
    if lines and all(re.match(r"- +[^\s[{]", line) for line in lines):
        return tuple(_unquoted(line[1:].strip()) for line in lines)
    if lines and all(re.match(r"[0-9]+ *: +[^\s[{]", line) for line in lines):
        return _from_lines(path, lines)
    raise AbreastError(f"{path} holds no list of names, such as names: [cat, dog]. Add one, or give one name a line.")


def _items(line: str) -> tuple[str, ...]:
    return tuple(_unquoted(item.strip()) for item in _ITEM.findall(line) if item.strip())


def _unquoted(name: str) -> str:
    match = _QUOTED.fullmatch(name)
    return match[2].replace(match[1] * 2, match[1]) if match else name
