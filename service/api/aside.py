"""Long parsing in a child process. A thread would not do: parsers keep the GIL, and every request would wait."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from engines.core.errors import InputError
from service.processes.calls import Child
from service.runtime.errors import RequestError

MOST_INLINE_BYTES = 1 << 20  # of JSON with base64 in it: about two milliseconds

Given = TypeVar("Given")
Returned = TypeVar("Returned")

# Both start on their first use.
_child = Child(capture_output=False)
_caller = ThreadPoolExecutor(1)


async def aside_if(is_long: bool, function: Callable[[Given], Returned], argument: Given) -> Returned:
    if not is_long:
        return function(argument)
    loop = asyncio.get_running_loop()
    outcome: Returned | Exception = await loop.run_in_executor(_caller, _child.call, _attempt, function, argument)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _attempt(function: Callable[[Given], Returned], argument: Given) -> Returned | Exception:
    try:
        return function(argument)
    except (RequestError, InputError, MemoryError) as error:
        return error
