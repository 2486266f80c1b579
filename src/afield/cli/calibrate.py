"""`afield calibrate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from afield.cli import flags
from afield.cli.evaluate import Domain
from afield.cli.output import (
    JsonFlag,
    SetOption,
    percent,
    print_json,
    print_table,
    printable,
    quoted,
)
from afield.views.outcomes import cost_rows, promise_sentence

# A rule that calls this much of the other classes positive, or reviews this much, saves little.
_COSTLY = 0.5


def calibrate(
    run: flags.RunFolder,
    data: flags.Data,
    out: Annotated[Path, typer.Option(metavar="RUN2", help="Output folder for the new run.")],
    recall: Annotated[
        list[str] | None,
        typer.Option(metavar="CLASS=SHARE", help="Find this share of a class. May be repeated."),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Mark images for review, so that at most this errs."),
    ] = None,
    confidence: Annotated[
        float, typer.Option(metavar="P", help="The probability that the rule keeps its promise.")
    ] = 0.95,
    domain: Domain = None,
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: SetOption = None,
    overwrite: flags.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Choose a decision rule that guarantees a recall or an error rate."""
    options = flags.given(locals())
    options["device"] = device or "auto"
    from afield.adaptation.calibrate import calibrate

    calibrated = calibrate(**options)
    if json:
        print_json(calibrated.summary)
        return
    about, model = calibrated.summary["calibrated"], quoted(calibrated.path)
    print_rule(about)
    after = about["after"]
    alarms = (1 - (after["by_class"][name]["specificity"] or 0) for name in about["recall"])
    if max([after["review"], *alarms]) > _COSTLY:
        print("That cost is high. More labels lower it, and so does `afield adapt --labels`.")
    print(f"Next: afield evaluate {model} OTHER-DATA --out DIR")
    print(f"  or afield predict {model} IMAGES... --output predictions.csv")


def print_rule(about: Mapping[str, Any]) -> None:
    print(printable(promise_sentence(about)))
    print_table(
        (f"on the {about['images']:,} labelled images", "without the rule", "with it"),
        [(title, percent(before), percent(after)) for title, before, after in cost_rows(about)],
    )
