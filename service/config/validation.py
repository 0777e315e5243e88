"""Validation errors in words that name the key and the remedy."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from pydantic import BaseModel, ValidationError

_MOST_SHOWN = 5
_TABLES_WITH_PASSWORDS = ("cameras", "mqtt")


def suggest(given: str, known: Iterable[str]) -> str:
    names = list(known)
    return f"{_guess(given, names)}Known: {', '.join(names)}"


def _guess(given: str, names: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(given[:100].lower(), names, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}? " if nearest else ""


def describe_validation_error(error: ValidationError, model: type[BaseModel]) -> str:
    sentences = []
    listed = set()  # the tables whose keys have been listed
    for fault in error.errors(include_url=False)[:_MOST_SHOWN]:
        place = fault["loc"]
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in place).lstrip(".")
        if fault["type"] == "extra_forbidden":
            keys = tuple(_keys_at(model, place[:-1]))
            hint = _guess(str(place[-1]), keys) if keys in listed else f"{suggest(str(place[-1]), keys)}."
            listed.add(keys)
            sentences.append(f"{key} is not a known key. {hint}".rstrip())
        elif fault["type"] == "missing":
            sentences.append(f"{key} is missing. Add it.")
        elif fault["type"] == "value_error":
            reason = fault["msg"].removeprefix("Value error, ").rstrip(".")
            sentences.append(f"{key}: {reason}." if key else f"{reason}.")
        else:
            sentences.append(f"{key or 'The whole'} is {_shown(key, fault['input'])}. {fault['msg']}.")
    return " ".join(sentences)


def _shown(key: str, value: object) -> str:
    """In a table that has passwords, one may have been written in the wrong place."""
    is_plain = isinstance(value, int | float) or (isinstance(value, str) and value.isalnum())
    if key.startswith(_TABLES_WITH_PASSWORDS) and ("password" in key or not is_plain):
        return "of the wrong kind"
    return reprlib.repr(value)


def _keys_at(model: type[BaseModel], place: Sequence[str | int]) -> list[str]:
    free_name_follows = False
    for part in place:
        if free_name_follows or part not in model.model_fields:
            free_name_follows = False
            continue
        annotation = model.model_fields[str(part)].annotation
        free_name_follows = getattr(annotation, "__origin__", None) is dict
        model = next(_models_in(annotation), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    arguments = get_args(annotation)
    if not arguments and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in arguments:
        yield from _models_in(argument)
