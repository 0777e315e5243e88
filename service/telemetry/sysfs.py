"""Kernel files that may be absent, closed to this user or empty. All of these read as None."""

from pathlib import Path


def read_value(root: Path, *patterns: str) -> str | None:
    """The text of the first readable file. Patterns are globs below `root`."""
    for pattern in patterns:
        for path in find(root, pattern):
            try:
                # A sensor that is powered off answers EAGAIN, for which Python gives None.
                text = (path.read_bytes() or b"").decode(errors="replace").replace("\0", "\n").strip()
            except OSError:
                continue
            if text:
                return text
    return None


def read_number(root: Path, *patterns: str, signed: bool = False) -> int | None:
    text = read_value(root, *patterns)
    return int(text) if text and (text.removeprefix("-") if signed else text).isdecimal() else None


def find(root: Path, pattern: str) -> list[Path]:
    if "*" not in pattern:
        return [root / pattern]
    try:
        return sorted(root.glob(pattern))
    except OSError:
        return []
