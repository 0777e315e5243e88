"""abreast bench"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from engines.core.errors import AbreastError
from service.cli.options import JsonOption, print_json, results

if TYPE_CHECKING:
    from service.tools.bench.summary import Summary


def command(
    url: Annotated[str, typer.Option(help="The server. Its key, if it has one, is read from ABREAST_API_KEY.")],
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[,KEY=VALUE...]",
            help="A stream of requests; may be repeated. Keys: rate, arrivals, burst, deadline_ms, priority. "
            "Without it: every image model and pipeline.",
        ),
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder of images, or one. Without it: a built-in picture.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to send.")] = 10,
    rate: Annotated[float, typer.Option(help="Requests a second, for each stream.")] = 10,
    arrivals: Annotated[str, typer.Option(metavar="KIND", help="periodic, poisson or bursts.")] = "periodic",
    burst: Annotated[int, typer.Option(help="Requests in a burst.")] = 8,
    deadline_ms: Annotated[float | None, typer.Option(help="Without it: the model's own.")] = None,
    priority: Annotated[int | None, typer.Option(help="1 is highest. Without it: the model's own.")] = None,
    connections: Annotated[int, typer.Option(min=1, help="The most requests in flight.")] = 256,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a reply beyond --deadline-ms.")] = 10,
    seed: Annotated[int, typer.Option(help="For Poisson arrivals.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Send open-loop load to a server, and report goodput, latency, misses and refusals.

    Latency runs from each request's scheduled time, so a slow server cannot hide by slowing the sender. The exit
    status is 1 if a request failed in another way than by a refusal or its deadline. Ctrl-C ends the run early,
    with a report of what was sent.

    Example: abreast bench --url http://127.0.0.1:8000 --images frames/ --model yolo,rate=30,deadline_ms=50,priority=1
    --model resnet,rate=200,arrivals=poisson
    """
    from service.cli.progress import progress_bar
    from service.config.validation import suggest
    from service.models.defaults.embedded import SHAPES_PICTURE
    from service.tools.bench.load import run_load, served_models
    from service.tools.bench.streams import checked_load, parse_load, read_images
    from service.tools.bench.summary import summarise

    if not 0 < timeout <= 3600:
        raise AbreastError(f"--timeout is {timeout:g}. Give a time above 0 and up to 3600.")
    defaults = {"rate": rate, "arrivals": arrivals, "burst": burst, "deadline_ms": deadline_ms, "priority": priority}
    loads = [parse_load(flag, defaults) for flag in model or ()]
    frames = read_images(images or SHAPES_PICTURE)
    served = served_models(url, timeout)
    takes_images = [name for name, entry in served.items() if entry.get("task") != "raw"]
    loads = loads or [checked_load({**defaults, "model": name}) for name in takes_images]
    if not takes_images:
        raise AbreastError("The server has no model that takes images, and images are all that this command sends.")
    for load in loads:
        if load.model not in takes_images:
            raise AbreastError(f"The server has no image model {load.model!r}. {suggest(load.model, takes_images)}.")

    with progress_bar() as progress, _first_ctrl_c() as stop:
        run = run_load(
            url,
            loads,
            frames,
            seconds,
            connections=connections,
            timeout_s=timeout,
            seed=seed,
            progress=progress,
            stop=stop,
        )
    summary = summarise(run, served)
    if as_json:
        print_json(summary.model_dump(mode="json"))
    else:
        _print_summary(summary)
    if any(load.failed for load in summary.loads):
        raise typer.Exit(1)


@contextmanager
def _first_ctrl_c() -> Iterator[threading.Event]:
    """Sets the event. A second one interrupts as usual."""
    pressed, usual = threading.Event(), signal.getsignal(signal.SIGINT)

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        pressed.set()

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, usual)


def _print_summary(summary: "Summary") -> None:
    from rich.table import Table

    from service.tools.report.words import printable

    table = Table(box=None, pad_edge=False)
    table.add_column()
    for load in summary.loads:
        table.add_column(printable(load.model), justify="right", overflow="fold")
    table.add_row("arrivals", *(f"{load.rate:g}/s {load.arrivals}" for load in summary.loads))
    table.add_row("deadline, ms", *(f"{load.deadline_ms:g}" if load.deadline_ms else "-" for load in summary.loads))
    for count in ("offered", "on_time", "late", "dropped", "refused", "failed", "unsent"):
        table.add_row(count.replace("_", " "), *(str(getattr(load, count)) for load in summary.loads))
    table.add_row("goodput, a second", *(f"{load.goodput_per_s:.1f}" for load in summary.loads))
    for name in ("p50", "p90", "p99", "max"):
        latencies = (load.latency_ms for load in summary.loads)
        table.add_row(f"{name} latency, ms", *(f"{getattr(each, name):.1f}" if each else "-" for each in latencies))
    results.print(table)
    for load in summary.loads:
        if crops := load.crops:
            counts = f"{crops.done} crops done; {crops.left_out} left out, of {crops.partial_answers} answers"
            results.print(printable(f"{load.model}: {counts}."))
        if load.refusal_ms:
            reasons = ", ".join(f"{count} for {reason}" for reason, count in load.refusals.items())
            results.print(printable(f"{load.model}: refused {reasons}; p50 {load.refusal_ms.p50:.1f} ms."))
        for failure, times in load.failures.items():
            results.print(printable(f"{load.model}: {times} failed: {failure}"))
    for limit in summary.generator.limits:
        results.print(f"The generator was a limit: {limit}")
