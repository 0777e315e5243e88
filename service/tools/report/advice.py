"""A piece of advice, and the pieces that both a profile and a server can call for."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

from service.admission.interface import Policy
from service.models.origin import Origin
from service.models.profiles import Part
from service.telemetry.board import Board
from service.tools.report.words import listed


class Advice(Part):
    title: str
    text: str
    toml: str | None = None  # keys to set in the configuration's tables of the same names
    command: str | None = None


def model_tables(tables: Mapping[str, Mapping[str, object]], section: str = "models") -> str:
    blocks = []
    for name, keys in tables.items():
        quoted = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)
        blocks.append("\n".join([f"[{section}.{quoted}]", *(f"{key} = {_toml(value)}" for key, value in keys.items())]))
    return "\n\n".join(blocks)


def _toml(value: object) -> str:
    """JSON's strings, numbers and lists are also TOML's, for the printable names that a configuration allows."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def profile_again(title: str, text: str, origin: Origin | None, *options: str) -> Advice:
    """Where it is not known how the models were named, no command is made up."""
    if origin is not None:
        return Advice(title=title, text=text, command=shlex.join(["abreast", "profile", *origin.arguments, *options]))
    how = f"Run {' '.join(['abreast profile', *options])} with the server's configuration file or --model options."
    return Advice(title=title, text=f"{text} {how}")


def write_configuration(origin: Origin | None) -> Iterator[Advice]:
    """For models that have no table to set keys in."""
    if origin is not None and origin.tables:
        file = origin.config or "abreast.toml"
        start = shlex.join(["abreast", "serve", file])
        yield Advice(
            title="Put the models into a configuration file",
            text=f"The keys above need one. {'Add this to' if origin.config else 'Save this as'} {file}, set them "
            f"there, and start the server with {start} and no --model.",
            toml=model_tables(origin.tables),
        )


def cool_the_board(evidence: str) -> Advice:
    return Advice(
        title="Cool the board, or give it a lower power mode",
        text=f"{evidence} No admission policy wins that time back. Check the fan, the heat sink and the power supply.",
    )


def use_policy(policy: Policy, evidence: str) -> Advice:
    return Advice(title=f"Use the {policy} policy", text=evidence, toml=f'[admission]\npolicy = "{policy}"')


def lengthen_deadline(model: str, evidence: str, deadline_ms: float | None = None) -> Advice:
    toml = None if deadline_ms is None else model_tables({model: {"deadline_ms": deadline_ms}})
    return Advice(title=f"Give {model} a deadline that can be met", text=evidence, toml=toml)


def free_core(board: Board, used: Iterable[str]) -> str | None:
    return min({f"dla:{index}" for index in range(board.dla_cores or 0)} - set(used), default=None)


def add_core(model: str, devices: list[str], core: str, evidence: str) -> Advice:
    return Advice(
        title=f"Run {model} on a second DLA core",
        text=f"{evidence} {core} is idle. A second core draws as much bandwidth again, so profile anew afterwards.",
        toml=model_tables({model: {"devices": [*devices, core]}}),
    )


def lock_clocks(board: Board, evidence: str = "") -> Iterator[Advice]:
    clocks = (("memory", board.emc), ("GPU", board.gpu), ("DLA", board.dla))
    if governed := [name for name, clock in clocks if clock.locked is False]:
        follow = "clock follows" if len(governed) == 1 else "clocks follow"
        yield Advice(
            title="Lock the clocks",
            text=f"The {listed(governed)} {follow} the load, so a run's time depends on what ran before. {evidence}"
            "Locked clocks cost power. Profile anew afterwards.",
            command="sudo jetson_clocks",
        )
