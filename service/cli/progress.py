"""A progress bar on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from service.cli.options import notes
from service.common.progress import ShareProgress


@contextmanager
def progress_bar() -> Iterator[ShareProgress]:
    """Into a log it writes a line for each fifth.

    It draws only when called, so that no thread of its own disturbs a measurement.
    """
    columns = (BarColumn(20), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=notes, auto_refresh=False, transient=True, disable=not notes.is_terminal) as bar:
        task = bar.add_task("", total=1.0)
        logged = 0

        def show(done: float, text: str) -> None:
            nonlocal logged
            if notes.is_terminal:
                bar.update(task, completed=done, description=text, refresh=True)
            elif int(5 * done) > logged:
                logged = int(5 * done)
                notes.print(f"{done:4.0%} {text}", soft_wrap=True)

        yield show
