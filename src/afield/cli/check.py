"""`afield check`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from afield.cli import flags
from afield.cli.flags import option, switch
from afield.cli.output import print_json, print_table, quoted
from afield.errors import AfieldError
from afield.views.tables import printable

if TYPE_CHECKING:
    from afield.audit.report import DataReport

_DEFAULT_PAGE = Path("afield-check.html")


def check(
    data: flags.Data,
    manifest: Path | None = option("FILE.csv", "Write the data, as read, to a manifest."),
    sheet: Path | None = option("FILE.png", "Write a contact sheet of the images."),
    deep: bool = switch("--deep", "Also find near-duplicates, wrong labels and shortcuts."),
    page: Path | None = option("FILE.html", f"Page for --deep. Default: {_DEFAULT_PAGE}."),
    backbone: flags.Backbone = None,
    image_size: flags.ImageSize = None,
    device: flags.Device = None,
    set: flags.Set = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Count the images in a data set, and report its problems."""
    page = page or (_DEFAULT_PAGE if deep else None)
    options = flags.given(locals())
    from afield.audit.check import check

    report = check(**options)
    if json:
        print_json(report.to_json())
    else:
        print(f"{printable(report.reading)}\n")
        print_table(*report.count_table())
        _print_problems(report)
    for path in filter(None, (manifest, sheet, page)):
        print(f"Wrote {quoted(path)}", file=sys.stderr)
    if report.error:
        raise AfieldError(report.error)


def _print_problems(report: "DataReport") -> None:
    from afield.data.problems import condense

    print(f"\n{report.totals}")
    kind = None
    for problem in condense(report.problems):
        if problem.kind != kind:
            kind = problem.kind
            print(f"\n{kind.replace('_', ' ').capitalize()}:")
        print(f"  {printable(problem.message)}")
