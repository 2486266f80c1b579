"""`afield check`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from afield.cli import flags
from afield.cli.output import JsonFlag, SetOption, print_json, print_table, printable, quoted
from afield.errors import AfieldError

if TYPE_CHECKING:
    from afield.audit.report import DataReport

_DEFAULT_PAGE = Path("afield-check.html")


def check(
    data: flags.Data,
    manifest: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write the data as read, as a manifest.")
    ] = None,
    sheet: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Write what a model will see.")
    ] = None,
    deep: Annotated[
        bool, typer.Option("--deep", help="Also find near-duplicates, wrong labels and shortcuts.")
    ] = False,
    page: Annotated[
        Path | None,
        typer.Option(metavar="FILE.html", help=f"The pictures of --deep; else {_DEFAULT_PAGE}."),
    ] = None,
    backbone: flags.Backbone = None,
    image_size: flags.ImageSize = None,
    device: flags.Device = None,
    assignments: SetOption = None,
    overwrite: flags.Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Say how the data is read, count its images, and report problems in it."""
    from afield.audit.check import check as check_data

    page = page or (_DEFAULT_PAGE if deep else None)
    report = check_data(
        data,
        set=assignments,
        manifest=manifest,
        sheet=sheet,
        deep=deep,
        page=page,
        backbone=backbone,
        image_size=image_size,
        device=device,
        overwrite=overwrite,
    )
    if as_json:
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
