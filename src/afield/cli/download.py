"""`afield download`."""

from pathlib import Path
from typing import Annotated

import typer

from afield.cli.output import JsonFlag, print_json, printable


def download(
    name: Annotated[
        str, typer.Argument(help="pacs, vlcs, officehome, terraincognita or domainnet.")
    ],
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new or empty folder for the images.")
    ],
    archive: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Use this file in place of a download. May be repeated."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Download a benchmark, ready to train on. Run it again to resume."""
    from afield.data.benchmarks.download import download as download_benchmark

    root = download_benchmark(name, folder, archive=archive)
    if as_json:
        print_json({"name": name, "folder": str(root)})
    else:
        print(printable(f"{name} is in {root}. Next: afield check {name}"))
