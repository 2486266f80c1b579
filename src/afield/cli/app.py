"""The `afield` program. Commands import the library when they run, so that help is instant."""

import io
import logging
import os
import sys
from itertools import chain
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from afield.cli.adapt import adapt
from afield.cli.assess import assess
from afield.cli.cache import cache
from afield.cli.calibrate import calibrate
from afield.cli.check import check
from afield.cli.crossval import crossval
from afield.cli.demo import demo
from afield.cli.distill import distill
from afield.cli.download import download
from afield.cli.evaluate import evaluate
from afield.cli.explain import explain
from afield.cli.export import export
from afield.cli.failures import system_failures
from afield.cli.listing import list_things
from afield.cli.predict import predict
from afield.cli.pretrain import pretrain
from afield.cli.report import report
from afield.cli.restyle import restyle
from afield.cli.serve import serve
from afield.cli.site import site
from afield.cli.soup import soup
from afield.cli.sweep import status, sweep
from afield.cli.train import train
from afield.cli.zero_shot import zero_shot
from afield.errors import AfieldError
from afield.version import __version__
from afield.views.tables import printable

_SECTIONS: dict[str, list[Any]] = {
    "Train a model": [demo, check, train, zero_shot, crossval, evaluate],
    "Take it to a new site": [site, assess, adapt, calibrate],
    "Use and deploy it": [predict, distill, export, serve, explain, restyle],
    "Run a study": [download, sweep, status, report, soup, pretrain],
    "Other": [list_things, cache],
}


def _name(command: Any) -> str:
    if isinstance(command, typer.Typer):
        return str(command.info.name)
    return "list" if command is list_things else command.__name__.replace("_", "-")


class _GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            for title, commands in _SECTIONS.items():
                formatter.write(f" \n {title}:\n")
                formatter.write_dl(
                    (f"{name:10}", self.commands[name].get_short_help_str(200))
                    for name in map(_name, commands)
                )


app = typer.Typer(
    cls=_GroupedCommands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in chain(*_SECTIONS.values()):
    if isinstance(command, typer.Typer):
        app.add_typer(command, name=_name(command))
    else:
        app.command(_name(command))(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"afield {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train image classifiers that keep working on domains they never saw."""


class _Warnings(logging.Handler):
    """Looks sys.stderr up each time, because a progress bar swaps it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. Bad input ends in one message and exit status 2."""
    _prepare_streams()
    logger, handler = logging.getLogger("afield"), _Warnings()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if _is_main_process() else logging.ERROR)
    try:
        with system_failures():
            app(arguments, prog_name="afield")
    except AfieldError as error:
        print(f"Error: {printable(error)}", file=sys.stderr)
        sys.exit(2)
    finally:
        logger.removeHandler(handler)


def _is_main_process() -> bool:
    """Of the processes that torchrun starts, only the first prints."""
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"


def _prepare_streams() -> None:
    if not _is_main_process():
        sys.stdout = io.StringIO()
    elif isinstance(sys.stdout, io.TextIOWrapper):
        # A file name that is not valid text goes out as the bytes that it is.
        is_utf8 = sys.stdout.encoding.lower() == "utf-8"
        sys.stdout.reconfigure(errors="surrogateescape" if is_utf8 else "backslashreplace")
