"""Passwords: where users write them, and how they are kept out of whatever is shown."""

import base64
import re
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

from engines.core.errors import AbreastError
from engines.core.textfiles import read_text

MASK = "***"

_USER_INFO = re.compile(r"(?s)(?P<scheme>[^/]*://)(?P<user_info>.*)@(?P<rest>[^@]*)")
# Some cameras take a login in the query or the path, as ?user=admin&password=x or /user=admin_password=x_channel=1.
_SECRET_PARAMETER = re.compile(r"(?i)(?:pass\w*|loginpas|pwd|token|secret|key|auth)=([^&]+?)(?=&|_[a-z]+=|$)")


def split_credentials(url: str) -> tuple[str, str | None, str | None]:
    """The URL without its user and password, and those two, decoded. Raises ValueError, which quotes none of them."""
    if (parts := _USER_INFO.fullmatch(url)) is None:
        return url, None, None
    if re.search("[/?]", parts["user_info"]):
        raise ValueError(
            "it is unclear whether its @ ends a password. Give the password by its own key, "
            "and write an @ in a path as %40"
        )
    user, colon, password = parts["user_info"].partition(":")
    return parts["scheme"] + parts["rest"], unquote(user), unquote(password) if colon else None


def read_password(path: Path) -> str:
    """Raises ValueError."""
    try:
        password = read_text(path).strip("\n")
    except AbreastError as error:
        raise ValueError(str(error)) from None
    if not password or "\n" in password:
        raise ValueError(f"{path} must hold the password alone, on one line")
    return password


def masked(url: str) -> str:
    """With each character of a password replaced, so that the length stays."""
    if parts := _USER_INFO.fullmatch(url):
        user, colon, password = parts["user_info"].partition(":")
        url = f"{parts['scheme']}{user}{colon}{'*' * len(password.encode(errors='replace'))}@{parts['rest']}"
    return _SECRET_PARAMETER.sub(
        lambda found: found[0].removesuffix(found[1]) + "*" * len(found[1].encode(errors="replace")), url
    )


def shown(bare_url: str) -> str:
    return _SECRET_PARAMETER.sub(lambda found: found[0].removesuffix(found[1]) + MASK, bare_url)


def strike(text: str, bare_url: str, user: str | None, password: str | None) -> str:
    """A library's words without the passwords of this URL, in any spelling that a URL or a header has for them."""
    secrets = {*_SECRET_PARAMETER.findall(bare_url), *filter(None, [password])}
    spellings = {spell(each) for each in secrets for spell in (str, unquote, quote, quote_plus, _quote_all)}
    if password:
        spellings.add(base64.b64encode(f"{user or ''}:{password}".encode()).decode().rstrip("="))
    text = re.sub(r"://[^/\s]*@", f"://{MASK}@", shown(text))  # also where the library has cut one short
    for spelling in sorted(spellings, key=len, reverse=True):
        text = re.sub(re.escape(spelling), MASK, text, flags=re.IGNORECASE)
    return text


def _quote_all(text: str) -> str:
    return quote(text, safe="")
