"""`afield assess`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from afield.cli import flags
from afield.cli.output import JsonFlag, SetOption, percent, print_json, printable, quoted
from afield.errors import listing
from afield.views.outcomes import verdict_sentence

if TYPE_CHECKING:
    from afield.adaptation.assess import Assessment

_MOST_PATHS_REPEATED, _MOST_CLASSES_SHOWN = 3, 10


def assess(
    run: flags.RunFolder,
    images: flags.Images,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Output folder for the two pages.")],
    count: Annotated[
        int | None,
        typer.Option(metavar="N", help="Images to pick for labelling. Default: five a class."),
    ] = None,
    random: Annotated[
        bool, typer.Option("--random", help="Pick them at random, for calibrate and evaluate.")
    ] = False,
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: SetOption = None,
    json: JsonFlag = False,
) -> None:
    """Test whether a new site is like the training data, and pick images to label."""
    options = flags.given(locals())
    options["device"] = device or "auto"
    from afield.adaptation.assess import assess

    found = assess(**options)
    if json:
        print_json(found.to_json())
        return
    print_assessment(found, out)
    label = f"label {len(found.to_label)} images in {quoted(out / 'label.html')}, then"
    if random:
        print(f"Next: {label}\n  afield evaluate {quoted(run)} labels.csv")
        print(f"  or afield calibrate {quoted(run)} labels.csv --max-error 0.05 --out RUN2")
    elif found.to_label and (found.verdict == "shifted" or found.collapsed is not None):
        print(f"Next: {label}")
        print(f"  afield adapt {quoted(run)} {repeated(images)} --labels labels.csv --out RUN2")
    else:
        print(f"Next: afield predict {quoted(run)} {repeated(images)} --output predictions.csv")


def print_assessment(found: "Assessment", out: Path) -> None:
    print(verdict_sentence(found.to_json()))
    if found.differences:
        print(f"Beside the training images, they are {listing(found.differences.values())}.")
    shares = sorted(found.answers.items(), key=lambda item: -item[1])
    answers = (f"{percent(share)} '{name}'" for name, share in shares if share)
    print(printable(f"The model's answers: {listing(answers, _MOST_CLASSES_SHOWN)}."))
    print(f"Report: {printable(out / 'report.html')}")


def repeated(images: Sequence[Path]) -> str:
    """IMAGES for the next command."""
    return " ".join(map(quoted, images)) if len(images) <= _MOST_PATHS_REPEATED else "IMAGES..."
