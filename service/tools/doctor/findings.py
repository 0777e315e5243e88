"""What the doctor says, as plain data."""

import re
from dataclasses import dataclass
from typing import Literal

from engines.dla.remedies import DOCTOR

Level = Literal["ok", "note", "warning", "failure"]


@dataclass(frozen=True)
class Finding:
    """A failure stops a Jetson from using its DLA or GPU, or any machine from serving. A warning does not."""

    topic: str
    level: Level
    text: str
    remedy: str | None = None


def from_message(topic: str, level: Level, message: str) -> Finding:
    """Our errors give the cause in their first sentence and the remedy in the rest."""
    message = message.replace(DOCTOR, "").strip()
    for stop in re.finditer(r"\. ", message):
        cause = message[: stop.start() + 1]
        if cause.count("(") <= cause.count(")"):  # a library's own words, in brackets, may be several sentences
            return Finding(topic, level, cause, message[stop.end() :])
    return Finding(topic, level, message, "See docs/troubleshooting.md.")
