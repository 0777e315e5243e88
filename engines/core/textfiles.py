"""Users' text files, however their editor saved them."""

import codecs
from pathlib import Path

from engines.core.errors import AbreastError

# UTF-32 first: its little-endian mark begins with UTF-16's.
_ENCODINGS_BY_MARK = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """The text with no byte order mark, and every line ending as a line feed."""
    try:
        data = path.read_bytes()
    except IsADirectoryError:
        raise AbreastError(f"{path} is a folder. Give the file itself.") from None
    except OSError as error:
        raise AbreastError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    encoding = next((name for mark, name in _ENCODINGS_BY_MARK if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8-sig" and b"\0" in data:
            raise _not_text(path) from error
        # A legacy code page cannot be told from another, and a guess would garble names in silence.
        line = data.count(b"\n", 0, error.start) + 1
        raise AbreastError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise _not_text(path)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text(path: Path) -> AbreastError:
    return AbreastError(
        f"{path} is not a text file. Check that it is the file you mean; if it is UTF-16 text, save it as UTF-8."
    )
