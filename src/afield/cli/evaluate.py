"""`afield evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from afield.cli import flags
from afield.cli.flags import option, switch
from afield.cli.output import percent, print_json, print_table, quoted
from afield.cli.scores import print_classes, print_robustness, print_scores, print_warnings
from afield.metrics.criteria import FAIL, TOO_FEW
from afield.views.outcomes import (
    comparison_rows,
    comparison_sentence,
    unknown_sentence,
    with_interval,
)
from afield.views.tables import printable

if TYPE_CHECKING:
    from afield.evaluation.result import Evaluation

_MOST_DOMAINS_BY_CLASS = 4
_POOR = 0.8  # A balanced accuracy below which adapting is the better advice.
_EXIT_STATUS = {FAIL: 1, TOO_FEW: 3}

Domain = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only these domains.")]
Require = Annotated[
    list[str] | None,
    typer.Option(metavar="CRITERION", help='Such as "recall:crack>=0.95". Repeatable.'),
]


def evaluate(
    run: flags.Model,
    data: flags.Data,
    more: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    domain: Domain = None,
    out: Path | None = option("DIR", "Write a report and per-image results."),
    require: Require = None,
    compare: list[str] | None = option("RUN2", "A baseline to compare with. Repeatable."),
    note: list[str] | None = option("TEXT", "A sentence for the report. Repeatable."),
    robustness: bool = switch("--robustness", "Also score under blur, noise, colour and scale."),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: flags.Set = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Test a model on labelled images, against criteria or other models.

    Baselines may also be given between RUN and DATA.

    With --require, the exit status is 0 if every criterion passes, 1 if one fails, and 3 if the
    images are too few to decide.
    """
    options = flags.given(locals())
    from afield.evaluation.evaluate import evaluate

    runs = [options.pop("run"), options.pop("data"), *options.pop("more", ())]
    data = runs.pop()
    runs += options.pop("compare", ())
    scores = evaluate(runs, data, notes=options.pop("note", None), **options)
    advice = None if require or scores.seen else _next_command(scores, quoted(run))
    finish_evaluation(scores, out, json, advice)


def finish_evaluation(
    scores: "Evaluation", out: Path | None, json: bool, next_command: str | None = None
) -> None:
    """Print the result, and exit with the status of its verdict."""
    if json:
        print_json(scores.to_json())
    else:
        _print_evaluation(scores)
        if out:
            print(f"Report: {printable(out / 'report.html')}")
        if next_command:
            print(f"Next: {next_command}")
    raise typer.Exit(_EXIT_STATUS.get(scores.verdict or "", 0))


def _print_evaluation(scores: "Evaluation") -> None:
    adapted = ", adapted to a new site" * bool(scores.adapted)
    print(f"Model {scores.model_id} ({scores.precision}{adapted}), data {scores.data_fingerprint}.")
    errors = {name: percent(each) for name, each in scores.calibration_error.items()}
    print_scores(scores.to_json(), "domain", {"calibration error": errors})
    print_review(scores)
    is_brief = len(scores.by_class) > _MOST_DOMAINS_BY_CLASS
    if is_brief:
        print("For the figures by class, use --domain, --out or --json.")
    else:
        for name, classes in scores.by_class.items():
            print_classes(name, classes)
    print_robustness(scores.robustness)
    for baseline in scores.comparison or ():
        print(f"\nCompared with {printable(baseline['name'])} ({baseline['model_id']}):")
        if not baseline["domains"]:
            print("They cannot be compared, because one of them has seen each of these images.")
        for name, found in baseline["domains"].items():
            print(printable(comparison_sentence(found, name)))
            if not is_brief:
                print_table(("", "baseline", "model", "gain", "interval"), comparison_rows(found))
    print_warnings(scores.warnings or ())
    if scores.criteria:
        rows = [
            (x["criterion"], x["domain"], x["images"], _measured(x), x["verdict"])
            for x in scores.criteria
        ]
        print()
        print_table(("criterion", "domain", "images", "measured", "result"), rows, left=2)
        print(f"Result: {scores.verdict}.")


def _measured(row: dict) -> str:
    ends = row["interval"]
    return percent(row["value"]) + (f" ({percent(ends[0])} to {percent(ends[1])})" if ends else "")


def _next_command(scores: "Evaluation", run: str) -> str:
    if scores.rows and "review" in scores.rows[0]:  # It has a decision rule.
        return f"afield predict {run} IMAGES... --output predictions.csv"
    if scores.average_precision:
        return f"afield calibrate {run} DATA --recall LABEL=0.95 --out RUN2"
    if min(scores.balanced_accuracy.values()) < _POOR:
        return f"afield adapt {run} IMAGES... --labels DATA --out RUN2"
    return f"afield calibrate {run} DATA --max-error 0.05 --out RUN2"


def print_review(scores: "Evaluation") -> None:
    for name, review in scores.review.items():
        if review:
            fraction, error = (
                with_interval(review[k], review["interval"][k]) for k in ("share", "error")
            )
            rest = "" if review["error"] is None else f", and {error} of the others are wrong"
            print(printable(f"On {name}, {fraction} are marked for review{rest}."))
    for name, marked in (scores.unknown or {}).items():
        print(printable(f"On {name}: {unknown_sentence(marked)}"))
