"""The `afield` program. Commands import the library when they run, so that help is instant."""

import sys

import typer

from afield.errors import AfieldError

app = typer.Typer(
    help="Train image classifiers that keep working on domains they never saw.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    """Run the command line. Bad input ends in one message and exit status 2."""
    try:
        app(prog_name="afield")
    except AfieldError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
