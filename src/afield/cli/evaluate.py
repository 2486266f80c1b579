"""`afield evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from afield.cli import flags
from afield.cli.flags import option, switch
from afield.cli.output import JsonFlag, SetOption, percent, print_json, printable, quoted
from afield.cli.scores import print_classes, print_robustness, print_scores, print_warnings
from afield.errors import listing
from afield.views.outcomes import with_interval

if TYPE_CHECKING:
    from afield.evaluation.result import Evaluation

_MOST_DOMAINS_BY_CLASS = 4
_POOR = 0.8  # A balanced accuracy below which adapting is the better advice.

Domain = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only these domains.")]


def evaluate(
    run: flags.RunFolder,
    data: flags.Data,
    domain: Domain = None,
    out: Path | None = option("DIR", "Write a report and per-image results."),
    robustness: bool = switch("--robustness", "Also score under blur, noise, colour and scale."),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: SetOption = None,
    json: JsonFlag = False,
) -> None:
    """Test a model on labelled images, by domain and class, with intervals."""
    from afield.evaluation.evaluate import evaluate
    from afield.inference.open import load

    model = load(run, device=device or "auto", method=method)
    scores = evaluate(model, data, domain=domain, out=out, robustness=robustness, set=set)
    if json:
        print_json(scores.to_json() | {"adapted": model.adapted})
        return
    errors = {name: percent(each) for name, each in scores.calibration_error.items()}
    print_scores(scores.to_json(), "domain", {"calibration error": errors})
    if trained := [name for name in scores.accuracy if name in model.sources]:
        print(printable(f"The model was trained on {listing(trained)}."))
    if model.adapted:
        print("These figures are of an adapted model, which has seen images of a new domain.")
    print_review(scores)
    if len(scores.by_class) > _MOST_DOMAINS_BY_CLASS:
        print("For the figures by class, use --domain, --out or --json.")
    else:
        for name, classes in scores.by_class.items():
            print_classes(name, classes)
    print_robustness(scores.robustness)
    print_warnings(scores.warnings or ())
    if out:
        print(f"Report: {printable(out / 'report.html')}")
    if model.rule:
        print(f"Next: afield predict {quoted(run)} IMAGES... --output predictions.csv")
    elif min(scores.balanced_accuracy.values()) < _POOR:
        print(f"Next: afield adapt {quoted(run)} IMAGES... --labels DATA --out RUN2")
    else:
        print(f"Next: afield calibrate {quoted(run)} DATA --max-error 0.05 --out RUN2")


def print_review(scores: "Evaluation") -> None:
    for name, review in scores.review.items():
        if review:
            share, error = (
                with_interval(review[k], review["interval"][k]) for k in ("share", "error")
            )
            rest = "" if review["error"] is None else f", and {error} of the others are wrong"
            print(printable(f"On {name}, {share} are marked for review{rest}."))
