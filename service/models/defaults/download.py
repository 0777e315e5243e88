"""Downloads that are checked against a pinned hash, and that fail within seconds whatever the network does."""

import hashlib
import http.client
import logging
import math
import os
import re
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from engines.core.errors import AbreastError
from service.models.defaults.sources import Source

log = logging.getLogger("abreast")

_CHUNK_BYTES = 1 << 18
_PROGRESS_BYTES = 8192  # less than this in a whole timeout is a stall, or a trickle that would take hours


def download_all(sources: Sequence[Source], folder: Path) -> dict[Source, str]:
    """Fetches the files side by side into a scratch folder. Returns why, for each that must not be used."""
    if os.environ.get("ABREAST_OFFLINE", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return dict.fromkeys(sources, "ABREAST_OFFLINE is set")
    if not sources:
        return {}
    timeout_s = _timeout_s()
    log.info("Downloading the default models' files: %s.", ", ".join(source.name for source in sources))
    transfers = [_Transfer(source, folder / source.name, timeout_s) for source in sources]
    failures = {}
    columns = (TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TransferSpeedColumn())
    try:
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
            running = {each: bars.add_task(each.source.name, total=each.source.size) for each in transfers}
            while running:
                next(iter(running)).ended.wait(0.05)
                for transfer, bar in list(running.items()):
                    ended = transfer.ended.is_set()
                    bars.update(bar, completed=transfer.received)
                    if ended or time.monotonic() - transfer.progressed_at > timeout_s:
                        del running[transfer]
                        transfer.abandoned = True
                        if failure := transfer.failure if ended else transfer.silence():
                            failures[transfer.source] = failure
                            bars.remove_task(bar)
    finally:
        for transfer in transfers:
            transfer.abandoned = True
    return failures


def without_credentials(text: str) -> str:
    """A mirror's or a proxy's URL may hold a password, which must stay out of the log."""
    return re.sub(r"//[^/\s]*@", "//", text)


def _timeout_s() -> float:
    text = os.environ.get("ABREAST_DOWNLOAD_TIMEOUT", "").strip() or "8"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise AbreastError(f"ABREAST_DOWNLOAD_TIMEOUT is {text!r}. Set it to a number of seconds, such as 30.")
    return seconds


class _Transfer:
    """Runs on a daemon thread, since a name look-up has no timeout and cannot be interrupted."""

    def __init__(self, source: Source, target: Path, timeout_s: float) -> None:
        self.source = source
        self.received = 0
        self.progressed_at = time.monotonic()
        self.failure: str | None = "the download broke off"
        self.abandoned = False
        self.ended = threading.Event()
        self._target = target
        self._timeout_s = timeout_s
        threading.Thread(target=self._run, name="download", daemon=True).start()

    def silence(self) -> str:
        what = "the download stalled" if self.received else "there was no answer"
        return f"{what} for {self._timeout_s:g} s; ABREAST_DOWNLOAD_TIMEOUT sets how long to wait"

    def _run(self) -> None:
        try:
            self.failure = self._copy()
        except urllib.error.HTTPError as error:
            self.failure = f"the server answered {error.code} {error.reason}"
            error.close()
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            self.failure = self.silence() if isinstance(cause, TimeoutError) else _describe(cause)
        finally:
            self.ended.set()

    def _copy(self) -> str | None:
        digest = hashlib.sha256()
        opener = urllib.request.build_opener()  # reads the proxy variables
        opener.addheaders = [("User-Agent", "abreast")]
        with opener.open(self.source.url, timeout=self._timeout_s) as reply, self._target.open("wb") as file:
            self.progressed_at = time.monotonic()
            while not self.abandoned and self.received <= self.source.size and (chunk := reply.read1(_CHUNK_BYTES)):
                file.write(chunk)
                digest.update(chunk)
                if (self.received + len(chunk)) // _PROGRESS_BYTES > self.received // _PROGRESS_BYTES:
                    self.progressed_at = time.monotonic()
                self.received += len(chunk)
        if self.received < self.source.size:
            return f"only {self.received} of {self.source.size} bytes came"
        if digest.hexdigest() != self.source.sha256:
            return "what came does not have the pinned sha256"
        return None


def _describe(cause: BaseException | str) -> str:
    return without_credentials(getattr(cause, "strerror", None) or str(cause) or type(cause).__name__)
