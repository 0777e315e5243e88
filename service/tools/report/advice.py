"""A piece of advice, and the pieces that both a profile and a server can call for."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping

from service.admission.interface import Policy
from service.models.profiles import Part
from service.telemetry.board import Board
from service.tools.report.words import listed

PROFILE_COMMAND = "abreast profile abreast.toml"


class Advice(Part):
    title: str
    text: str
    toml: str | None = None  # keys to set in the configuration's tables of the same names
    command: str | None = None


def model_tables(tables: Mapping[str, Mapping[str, object]]) -> str:
    """JSON's strings, numbers and lists are also TOML's, for the printable names that a configuration allows."""
    blocks = []
    for name, keys in tables.items():
        quoted = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
        lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
        blocks.append("\n".join([f"[models.{quoted}]", *lines]))
    return "\n\n".join(blocks)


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
