"""`afield adapt`."""

from pathlib import Path
from typing import Annotated

import typer

from afield.cli import flags
from afield.cli.output import JsonFlag, percent, print_json, print_table, quoted

_MOST_CLASSES_SHOWN = 10


def adapt(
    run: flags.RunFolder,
    images: flags.Images,
    out: Annotated[Path, typer.Option(metavar="RUN2", help="Output folder for the adapted run.")],
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    overwrite: flags.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Adapt a model to a new domain with unlabelled images."""
    options = flags.given(locals())
    options["device"] = device or "auto"
    from afield.runs.adapt import adapt

    adapted = adapt(**options)
    if json:
        print_json(adapted.summary)
        return
    about = adapted.summary["adapted"]
    mix = sorted(about["class_mix"].items(), key=lambda item: -item[1])[:_MOST_CLASSES_SHOWN]
    print_table(("class", "estimated share"), [(name, percent(share)) for name, share in mix])
    print(f"Adapted to {about['images']:,} images. {percent(about['changed'])} got a new label.")
    print(f"Next: afield predict {quoted(adapted.path)} IMAGES... --output predictions.csv")
