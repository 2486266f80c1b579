"""`afield report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from afield.cli import flags
from afield.cli.output import JsonFlag, printable
from afield.errors import AfieldError, listing

_FORMAT_OF_SUFFIX = {
    ".md": "markdown",
    ".tex": "latex",
    ".csv": "csv",
    ".html": "html",
    ".json": "json",
    ".txt": "terminal",
}


def report(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A sweep, a folder of runs, or DomainBed's output."),
    ],
    format: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="terminal, markdown, latex, csv, html or json."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write here; the extension gives the format."),
    ] = None,
    selection: Annotated[
        str | None, typer.Option(metavar="RULE", help="validation, leave-one-out or oracle.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="ROW", help="The row that the others are compared with.")
    ] = None,
    published: Annotated[
        bool, typer.Option("--published", help="Show the papers' figures beside the measured ones.")
    ] = False,
    plots: Annotated[Path | None, typer.Option(metavar="DIR", help="Draw plots here.")] = None,
    overwrite: flags.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Tabulate a study's results: mean ± standard error over seeds."""
    from afield.storage.outputs import OutputFile
    from afield.studies.report.report import report

    format = format or _FORMAT_OF_SUFFIX.get((output and output.suffix.lower()) or ".txt")
    if format is None:
        raise AfieldError(
            f"The format of {output} is not known. End its name in one of "
            f"{listing(_FORMAT_OF_SUFFIX)}, or pass --format."
        )
    target = output and OutputFile(output, "a report", inputs=[folder], overwrite=overwrite)
    result = report(folder, selection=selection, baseline=baseline, published=published)
    text = result.render(format.lower())
    drawn = result.save_plots(plots, overwrite=overwrite) if plots else ()
    if target is not None:
        target.write(text)
    if json or output is None:
        sys.stdout.write(result.render("json") if json else text)
    for path in drawn:
        print(f"Drew {printable(path)}", file=sys.stderr)
