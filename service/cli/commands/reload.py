"""abreast reload"""

import json
from typing import Annotated

import typer

from engines.core.errors import AbreastError
from service.cli.options import JsonOption, notes, print_json, results


def command(
    url: Annotated[
        str, typer.Option(help="The server. Its key is read from ABREAST_API_KEY.")
    ] = "http://127.0.0.1:8000",
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait. A build takes minutes.")] = 3600,
    as_json: JsonOption = False,
) -> None:
    """Have a running server read its configuration and models again.

    No request is interrupted. If anything is wrong, the server goes on as before and the exit status is 1.

    Example: abreast reload --url http://127.0.0.1:8000
    """
    from service.runtime.reloading import Reloaded
    from service.tools.bench.connection import NO_REPLY, Target
    from service.tools.bench.load import fetch

    if not 0 < timeout <= 86_400:
        raise AbreastError(f"--timeout is {timeout:g}. Give a time above 0 and up to 86400.")
    target = Target(url)
    status, body = fetch(target, "/v1/reload", timeout, "POST")
    if status == NO_REPLY:
        raise AbreastError(
            f"{target.url} gave no answer ({body.decode(errors='replace')}). "
            "A reload that has begun goes on, and the server's log says how it ends."
        )
    try:
        if status in (409, 429, 503):
            raise AbreastError(_as_text(json.loads(body)["error"]))
        reloaded = Reloaded.model_validate_json(body)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise AbreastError(
            f"{target.url}/v1/reload answers with status {status}, and not as Abreast does. "
            "Give --url the root of a server that is newer than release 0.1.0."
        ) from None
    if as_json:
        print_json(reloaded.model_dump())
        return
    results.print(_as_text(reloaded.summary()), soft_wrap=True)
    for note in filter(None, [*reloaded.notes, reloaded.restart_notice()]):
        notes.print(_as_text(note), soft_wrap=True)


def _as_text(words: str) -> str:
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in str(words))
