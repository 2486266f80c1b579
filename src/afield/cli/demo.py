"""`afield demo`."""

from pathlib import Path
from typing import Annotated

import typer

from afield.cli import flags
from afield.cli.output import JsonFlag, percent, print_json, print_table, quoted


def demo(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Output folder for the images and both runs.")
    ] = Path("afield-demo"),
    steps: flags.Steps = None,
    seed: flags.Seed = None,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Train and evaluate on built-in data, with no download."""
    options = {name: value for name, value in flags.given(locals()).items() if value is not None}
    from afield.runs.demo import HELD_OUT_STYLE, demo

    runs = demo(**options)
    if json:
        print_json({name: run.summary for name, run in runs.items()})
        return
    print_table(
        ("stylization", "source validation", f"held out ({HELD_OUT_STYLE})"),
        [
            (name, percent(run.validation_accuracy), percent(run.holdout_accuracy[HELD_OUT_STYLE]))
            for name, run in runs.items()
        ],
    )
    print("A tiny ViT, not pretrained, and one seed: this shows the mechanics and is no evidence.")
    images = out / "data" / HELD_OUT_STYLE / "7"
    print(f"Next: afield predict {quoted(runs['atfs'].path)} {quoted(images)}")
