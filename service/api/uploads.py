"""The image in a request's body. The content decides the form, since clients often send a wrong content type."""

import asyncio
import codecs
import re
from contextlib import suppress
from dataclasses import dataclass, field

import orjson
import pybase64
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from engines.core.payloads import Bytes
from service.api.aside import MOST_INLINE_BYTES, aside_if
from service.runtime.errors import RequestError

# Lines of text may come before the first boundary.
_FORM_START = re.compile(rb"(?:[\t -~]{0,200}\r?\n){0,16}?(--([ -~]{1,200}?)[ \t]*(\r?\n))(?=[\w-]{1,40}:|\r\n|\Z)")
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s{0,200}(?=\{)")
_DATA_URL = re.compile(r"\s{0,20}data:[^,]{0,200},")
_URL = re.compile(r"[A-Za-z]{2,10}://")
_MOST_FIELDS = 32
_SCANNED_AT_ONCE = 256 << 10  # with other requests served in between
MOST_JSON_VALUES = 4096  # parsed JSON can be many times the size of its text


@dataclass
class Upload:
    image: Bytes | None
    fields: dict[str, object] = field(default_factory=dict)  # the others of a form or a JSON object

    def require_image(self) -> Bytes:
        if self.image is None:
            given = ", ".join(repr(name[:40]) for name in list(self.fields)[:8]) or "nothing"
            raise RequestError(
                "no_image",
                f"The body has {given}, and no `image`. Send the file as the body itself, as the form file `image` "
                '(curl -F image=@photo.jpg), or as JSON {"image": "<base64>"}.',
            )
        return self.image


def may_be_wrapped(body: Bytes) -> bool:
    """A form and JSON begin with text or a byte order mark. A JPEG and a PNG do not."""
    return not body or body[0] < 0x80 or body[0] == codecs.BOM_UTF8[0]


async def unwrap(body: Bytes) -> Upload:
    if form := _FORM_START.match(body):
        parts, boundary = body[form.start(1) :], bytes(form[2])
        if form[3] == b"\n":
            parts = _with_carriage_returns(bytes(parts), boundary)
        return await _read_form(memoryview(parts), boundary)
    if _JSON_START.match(body):
        if await count_json_values(body) > MOST_JSON_VALUES:
            raise RequestError("bad_request", 'The JSON has too many values. Send {"image": "<base64>"}.')
        return await aside_if(len(body) > MOST_INLINE_BYTES, _read_json, bytes(body))
    return Upload(body)


def _read_json(text: bytes) -> Upload:
    fields = parse_json_object(text)
    image = fields.pop("image", None)
    # No field has parts, and deep nesting would overflow the stack of whatever looks at it.
    flat = {name: "..." if isinstance(value, list | dict) else value for name, value in fields.items()}
    return Upload(None if image is None else decode_base64(image), flat)


async def count_json_values(text: Bytes) -> int:
    """About as many as parsing would make, or more."""
    count = 0
    for start in range(0, len(text), _SCANNED_AT_ONCE):
        if start:
            await asyncio.sleep(0)
        piece = bytes(text[start : start + _SCANNED_AT_ONCE])
        for mark in (b",", b"[", b"{"):
            # Searching is ten times as fast as counting, and base64 has no mark to stop it.
            if (first := piece.find(mark)) >= 0:
                count += piece.count(mark, first, piece.rfind(mark) + 1)
    return count


def parse_json_object(text: bytes) -> dict[str, object]:
    try:
        value = orjson.loads(text.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise RequestError("bad_json", f"The body is not valid JSON: {error}. Check its quotes and length.") from None
    if not isinstance(value, dict):
        raise RequestError("bad_json", "The body is JSON, but no object. Send {...}.")
    return value


def decode_base64(text: object) -> bytes:
    """Takes a data URL, either alphabet, line breaks, and missing padding."""
    if not isinstance(text, str):
        raise RequestError("bad_base64", "The image is not a string. Send the file's bytes in base64.")
    if _URL.match(text):
        raise RequestError(
            "bad_base64", "The image is a URL, which the server never fetches. Send its bytes in base64."
        )
    if prefix := _DATA_URL.match(text):
        text = text[prefix.end() :]
    with suppress(ValueError):  # the usual form needs no tidying, for which other requests would wait
        return pybase64.b64decode(text, validate=True)
    try:
        digits = text.encode("ascii").translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise RequestError("bad_base64", "The image is not valid base64. Encode the whole file's bytes.") from None


def _with_carriage_returns(form: bytes, boundary: bytes) -> bytes:
    """For a form that was put together with bare line feeds. The parts' contents stay as they are."""
    parts = []
    for part in form.split(b"\n--" + boundary, _MOST_FIELDS + 1):
        headers, gap, content = part.partition(b"\n\n")
        parts.append((headers + gap).replace(b"\n", b"\r\n") + content)
    return (b"\r\n--" + boundary).join(parts)


async def _read_form(body: memoryview, boundary: bytes) -> Upload:
    fields: dict[str, bytes] = {}
    header_name, header_value, content = bytearray(), bytearray(), bytearray()
    name, parts, ended = "", 0, False

    def end_header() -> None:
        nonlocal name
        if header_name.lower() == b"content-disposition":
            name = parse_options_header(bytes(header_value))[1].get(b"name", b"").decode(errors="replace")
        header_name.clear()
        header_value.clear()

    def end_part() -> None:
        nonlocal name, parts
        parts += 1
        if parts > _MOST_FIELDS:
            raise RequestError("bad_form", f"The form has more than {_MOST_FIELDS} fields. Send only the file `image`.")
        if name == "image" and name in fields:
            raise RequestError("bad_form", "The form has several files named `image`. Send one a request.")
        fields[name], name = bytes(content), ""
        content.clear()

    def end_form() -> None:
        nonlocal ended
        ended = True

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: header_value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_part_data": lambda data, start, end: content.extend(memoryview(data)[start:end]),
                "on_part_end": end_part,
                "on_end": end_form,
            },
        )
        for start in range(0, len(body), _SCANNED_AT_ONCE):
            if start:
                await asyncio.sleep(0)
            parser.write(bytes(body[start : start + _SCANNED_AT_ONCE]))
    except (FormParserError, ValueError) as error:
        raise RequestError("bad_form", f"The multipart form is malformed ({error}). Send it again.") from None
    if not ended:
        raise RequestError("bad_form", "The multipart form is truncated. Send the whole of it.")
    return Upload(fields.pop("image", None), {**fields})
