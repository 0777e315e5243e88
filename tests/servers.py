"""Real servers on loopback, for tests and benchmarks."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[1]
AS_JETSON = ROOT / "tests" / "drivers" / "as-jetson"


def abreast(*arguments, jetson=False):
    return [*([str(AS_JETSON)] if jetson else []), sys.executable, "-m", "service", *map(str, arguments)]


def environment(extra=None):
    extra = {name: str(value) for name, value in (extra or {}).items()}
    paths = os.pathsep.join(filter(None, [str(ROOT), extra.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]))
    return {"ABREAST_OFFLINE": "1", **os.environ, **extra, "PYTHONPATH": paths}


def run_abreast(*arguments, jetson=False, env=None, **options):
    command = abreast(*arguments, jetson=jetson)
    return subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=150, **options)


def eventually(condition, seconds=60, what="the condition"):
    """Returns the first true value. The limit only ends a test that has already failed."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"{what} did not come true in {seconds} s"
        time.sleep(0.02)
    return value


async def until(condition):
    """`eventually`, for a test whose own event loop must go on."""
    for _ in range(2000):
        if condition():
            return
        await asyncio.sleep(0.005)
    raise AssertionError("the condition did not come true")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def descendants(pid):
    try:
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return []
    children = [int(child) for text in lists for child in text.split()]
    return children + [further for child in children for further in descendants(child)]


class Server:
    def __init__(self, process, log_path, headers):
        self.process = process
        self._log_path = log_path
        self.url = eventually(lambda: self._in_log(r"Listening on (http://\S+);"), what="listening")[1]
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=90, trust_env=False, limits=httpx.Limits(max_connections=300)
        )

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def address(self):
        return self.http.base_url.host, self.http.base_url.port

    def _in_log(self, pattern):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        return re.search(pattern, self.log)

    def wait_until_ready(self, seconds=120):
        eventually(lambda: self._in_log("Ready on"), seconds, "readiness")

    def infer(self, model, image, **query):
        return self.http.post(f"/v1/models/{model}/infer", content=image, params=query)

    def lanes(self):
        return {lane["device"]: lane for lane in self.http.get("/v1/lanes").json()["lanes"]}

    def counts(self, model):
        return next(each for each in self.http.get("/v1/contention").json()["models"] if each["name"] == model)

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(90)


@contextmanager
def serving(*arguments, config=None, jetson=False, env=None, headers=None, ready_within=120, prefix=()):
    """`config` is TOML text. With `ready_within=None` it yields as soon as the port is open."""
    with tempfile.TemporaryDirectory() as folder:
        if config is not None:
            arguments = (Path(folder) / "abreast.toml", *arguments)
            arguments[0].write_text(config, encoding="utf-8")
        log_path = Path(folder) / "log"
        with log_path.open("w") as log:
            command = [*prefix, *abreast("serve", *arguments, "--port", "0", jetson=jetson)]
            process = subprocess.Popen(command, env=environment(env), stdout=log, stderr=log, cwd=folder)
        try:
            server = Server(process, log_path, headers)
            with server.http:
                if ready_within is not None:
                    server.wait_until_ready(ready_within)
                yield server
        except BaseException:
            print(log_path.read_text()[-6000:], file=sys.stderr)
            raise
        finally:
            process.kill()
            process.wait()
