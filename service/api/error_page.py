"""An error as a page, for a person who opened an address in a browser."""

from html import escape
from http import HTTPStatus

from starlette.responses import HTMLResponse
from starlette.types import Scope

# It stands alone, since whoever has no key gets no style sheet either.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>{title} - Abreast</title>
<body style="max-width: 36em; margin: 4em auto; padding: 0 1em; font: 16px/1.5 system-ui, sans-serif">
<h1>{title}</h1>
<p style="overflow-wrap: anywhere">{message}</p>
<p><a href="">Try again</a></p>
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_KEY_REFUSED = "The key was refused", "Give the server's API key as the password. The user name can be anything."


def wants_page(scope: Scope) -> bool:
    """Only a browser's navigation asks for both. Java's HTTP client also asks for HTML first."""
    accept = dict(scope["headers"]).get(b"accept", b"")
    return bool(scope["method"] == "GET" and accept.startswith(b"text/html") and b"application/xhtml+xml" in accept)


def error_page(message: str, status: int, headers: dict[str, str]) -> HTMLResponse:
    title, message = _KEY_REFUSED if status == 401 else (HTTPStatus(status).phrase, message)
    page = _PAGE.format(title=title, message=escape(message))
    return HTMLResponse(page, status, headers | {"content-security-policy": _POLICY})
