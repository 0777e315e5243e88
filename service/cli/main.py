"""The command `abreast`."""

import importlib
import inspect
import io
import os
import pkgutil
import sys

import typer

from engines.core.errors import AbreastError
from service.cli import commands
from service.common.logs import configure_logging

app = typer.Typer(
    help="Serve vision models abreast on a Jetson's DLA and GPU, within the DRAM bandwidth that they share.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _with_whole_examples(text: str) -> str:
    """Keeps each example on one line, so that it can be copied. Click does not wrap what follows a backspace."""
    return "\n\n".join(
        "\b\n" + " ".join(paragraph.split()) if paragraph.startswith("Example") else paragraph
        for paragraph in text.split("\n\n")
    )


for module in pkgutil.iter_modules(commands.__path__):
    command = importlib.import_module(f"{commands.__name__}.{module.name}").command
    text = inspect.getdoc(command) or ""
    app.command(module.name, help=_with_whole_examples(text), short_help=text.partition("\n")[0])(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"abreast {version('abreast')}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version and exit."),
) -> None:
    pass


def main() -> None:
    # ONNX Runtime's wheels report to Microsoft unless this is set before they load. Our children inherit it.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot spell must not cost the result
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except AbreastError as error:
        sys.exit(f"abreast: {error}")
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        sys.exit(f"abreast: {subject}{error.strerror or error}. Check the path, its permissions and the free space.")
