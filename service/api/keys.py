"""The optional API key."""

import base64
import hashlib
import hmac
import os
from collections.abc import Iterable
from pathlib import Path

from engines.core.errors import AbreastError
from engines.core.textfiles import read_text
from service.runtime.errors import RequestError


class ApiKey:
    """Keeps only a digest, so that the key cannot reach a log, and its length cannot be timed."""

    def __init__(self, key: str) -> None:
        self._digest = hashlib.sha256(os.fsencode(key)).digest()

    def is_same_as(self, other: "ApiKey | None") -> bool:
        return other is not None and self._digest == other._digest

    def matches(self, given: bytes) -> bool:
        return hmac.compare_digest(hashlib.sha256(given.strip()).digest(), self._digest)

    def is_in(self, headers: Iterable[tuple[bytes, bytes]]) -> bool:
        return any(self.matches(given) for name, value in headers if (given := _key_in_header(name, value)))


def _key_in_header(name: bytes, value: bytes) -> bytes | None:
    if name == b"x-api-key":
        return value
    if name != b"authorization":
        return None
    scheme, _, credentials = value.partition(b" ")
    if scheme.lower() == b"basic":  # what a browser asks its user for
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            return None
    return credentials if scheme.lower() == b"bearer" else None


def challenge(headers: Iterable[tuple[bytes, bytes]]) -> str:
    """Basic makes a browser prompt. The server's own pages ask for the key themselves, and say so."""
    is_own_page = (b"x-requested-with", b"abreast") in map(tuple, headers)
    return 'Bearer realm="Abreast"' if is_own_page else 'Basic realm="Abreast", charset="UTF-8"'


def unauthorized() -> RequestError:
    message = (
        "The API key is missing or wrong. Send `Authorization: Bearer KEY`; in a browser, give it as the password."
    )
    return RequestError("unauthorized", message)


def load_api_key(configured_file: Path | None) -> ApiKey | None:
    """The environment comes before the configuration."""
    if key := os.environ.get("ABREAST_API_KEY", "").strip():
        return ApiKey(key)
    named = os.environ.get("ABREAST_API_KEY_FILE")
    path = Path(named) if named else configured_file
    if path is None:
        return None
    key = read_text(path).strip()
    if not key or "\n" in key:
        raise AbreastError(f"{path} should hold the API key alone, on one line. Write one there, or name no key file.")
    return ApiKey(key)
