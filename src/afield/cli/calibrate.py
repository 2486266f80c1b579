"""`afield calibrate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from afield.cli import flags
from afield.cli.evaluate import Domain
from afield.cli.output import percent, print_json, print_table, quoted
from afield.views.outcomes import cost_rows, guarantee_sentence, threshold_rows
from afield.views.tables import printable


def _by_class(text: str) -> Any:
    return typer.Option(metavar="CLASS=FRACTION", help=f"{text} Repeatable.")


Recall = Annotated[list[str] | None, _by_class("Minimum recall for a class.")]
FalseAlarms = Annotated[
    list[str] | None, _by_class("Max fraction of other images that are given this class.")
]
MaxError = Annotated[
    float | None,
    typer.Option(metavar="FRACTION", help="Max error rate of predictions not sent to review."),
]
Unknown = Annotated[
    float | None,
    typer.Option(metavar="FRACTION", help="Mark images of no class, and at most this of the rest."),
]
Threshold = Annotated[
    list[str] | None, _by_class("Predict a class from this probability on, with no guarantee.")
]
Confidence = Annotated[
    float, typer.Option(metavar="P", help="The probability that the guarantees hold.")
]


def calibrate(
    run: flags.RunFolder,
    data: flags.Data,
    out: Path = flags.option("RUN2", "Output folder for the new run.", ...),
    recall: Recall = None,
    false_alarms: FalseAlarms = None,
    max_error: MaxError = None,
    unknown: Unknown = None,
    threshold: Threshold = None,
    confidence: Confidence = 0.95,
    domain: Domain = None,
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: flags.Set = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Choose a decision rule that guarantees a recall or an error rate, or marks the unknown."""
    options = flags.given(locals())
    from afield.adaptation.calibrate import calibrate

    calibrated = calibrate(**options)
    if json:
        print_json(calibrated.summary)
        return
    about, model = calibrated.summary["calibrated"], quoted(calibrated.path)
    print_rule(about)
    for name, rows in about["alternatives"].items():
        print()
        print_table((f"threshold for {name}", "recall", "false alarms"), threshold_rows(rows))
    if about["recall"] or about["false_alarms"] or about["max_error"] or about["unknown"]:
        print("A guarantee leaves a margin for chance. More labels narrow it, and lower the cost.")
    print(f"Next: `afield assess {model} IMAGES --random --out to-test` draws a test set.")


def print_rule(about: Mapping[str, Any]) -> None:
    print(printable(guarantee_sentence(about)))
    print_table(
        (f"on the {about['images']:,} labelled images", "without the rule", "with it"),
        [(title, percent(before), percent(after)) for title, before, after in cost_rows(about)],
    )
