"""`afield download`."""

from pathlib import Path

from afield.cli import flags
from afield.cli.flags import argument, option
from afield.cli.output import print_json
from afield.views.tables import printable


def download(
    name: str = argument("NAME", "pacs, vlcs, officehome, terraincognita or domainnet."),
    folder: Path = argument("DIR", "A new or empty folder for the images."),
    archive: list[Path] | None = option("FILE", "Use this local archive. Repeatable."),
    json: flags.Json = False,
) -> None:
    """Download a benchmark, ready to train on. Run it again to resume."""
    from afield.data.benchmarks.download import download as download_benchmark

    root = download_benchmark(name, folder, archive=archive)
    if json:
        print_json({"name": name, "folder": str(root)})
    else:
        print(printable(f"{name} is in {root}. Next: afield check {name}"))
