"""`afield report`."""

import sys
from pathlib import Path

from afield.cli import flags
from afield.cli.flags import argument, option, switch
from afield.errors import AfieldError, listing
from afield.views.tables import printable

_FORMAT_OF_SUFFIX = {".md": "markdown", ".tex": "latex", ".txt": "terminal"}
_FORMAT_OF_SUFFIX |= {".csv": "csv", ".html": "html", ".json": "json"}


def report(
    folder: Path = argument("DIR", "A sweep, a folder of runs, or DomainBed's output."),
    format: str | None = option("NAME", "terminal, markdown, latex, csv, html or json."),
    output: Path | None = option("FILE", "Output file. Its extension sets the format."),
    selection: str | None = option("RULE", "validation, leave-one-out or oracle."),
    baseline: str | None = option("ROW", "Compare the other rows with this one."),
    published: bool = switch("--published", "Also show the papers' figures."),
    plots: Path | None = option("DIR", "Draw plots here."),
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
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
    target = (
        OutputFile(output, "a report", inputs=[folder], overwrite=overwrite) if output else None
    )
    result = report(folder, selection=selection, baseline=baseline, published=published)
    text = result.render(format.lower())
    drawn = result.save_plots(plots, overwrite=overwrite) if plots else ()
    if target is not None:
        target.write(text)
    if json or output is None:
        sys.stdout.write(result.render("json") if json else text)
    for path in drawn:
        print(f"Drew {printable(path)}", file=sys.stderr)
