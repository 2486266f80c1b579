"""`afield assess`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from afield.cli import flags
from afield.cli.flags import option, switch
from afield.cli.output import percent, print_json, quoted
from afield.errors import listing
from afield.views.outcomes import verdict_sentence
from afield.views.tables import printable

if TYPE_CHECKING:
    from afield.adaptation.assess import Assessment

_MOST_PATHS_REPEATED, _MOST_CLASSES_SHOWN = 3, 10


def assess(
    run: flags.RunFolder,
    images: flags.Images,
    out: Path = option("DIR", "Output folder for the report and the labelling page.", ...),
    count: int | None = option("N", "Images to draw for labelling. Default: five a class."),
    random: bool = switch("--random", "Draw uniformly at random, as calibrate and evaluate need."),
    labels: str | None = option("DATA", "Images that are labelled already, and are not drawn."),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: flags.Set = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Test whether a new site is like the training data, and draw images to label."""
    options = flags.given(locals())
    from afield.adaptation.assess import assess

    found = assess(**options)
    if json:
        print_json(found.to_json())
        return
    print_assessment(found, out)
    if found.to_label:
        print(f"Next: label {len(found.to_label)} images in {quoted(out / 'label.html')}, then")
        print(f"  {printable(found.command)}")


def print_assessment(found: "Assessment", out: Path) -> None:
    print(verdict_sentence(found.to_json()))
    if found.differences and found.verdict == "shifted":
        print(f"Compared with the training images, they are {listing(found.differences.values())}.")
    fractions = sorted(found.answers.items(), key=lambda item: -item[1])
    predicted = (f"{percent(fraction)} '{name}'" for name, fraction in fractions if fraction)
    print(printable(f"The model predicts {listing(predicted, _MOST_CLASSES_SHOWN)}."))
    print(f"Report: {printable(out / 'report.html')}")


def repeated(images: Sequence[Path]) -> str:
    """IMAGES for the next command."""
    return " ".join(map(quoted, images)) if len(images) <= _MOST_PATHS_REPEATED else "IMAGES..."
