"""`afield evaluate`."""

from typing import Annotated

import typer

from afield.cli import flags
from afield.cli.output import JsonFlag, SetOption, percent, print_json, print_table

_MOST_DOMAINS_SIDE_BY_SIDE = 8


def evaluate(
    run: flags.RunFolder,
    data: flags.Data,
    domain: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this domain. May be repeated.")
    ] = None,
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: SetOption = None,
    json: JsonFlag = False,
) -> None:
    """Report accuracy on labelled images, by domain and class."""
    from afield.inference.classifier import load
    from afield.inference.evaluation import evaluate

    model = load(run, device=device or "auto", method=method)
    scores = evaluate(model, data, domain=domain, set=set)
    if json:
        print_json(scores.to_json() | {"adapted": model.adapted})
        return
    print_table(
        ("domain", "trained on", "images", "accuracy", "balanced", "calibration error"),
        [
            (
                name,
                "yes" if name in model.sources else "no",
                f"{scores.images[name]:,}",
                percent(accuracy),
                percent(scores.balanced_accuracy[name]),
                percent(scores.calibration_error[name]),
            )
            for name, accuracy in scores.accuracy.items()
        ],
        left=2,
    )
    if model.adapted:
        print("These figures are of an adapted model, which has seen images of a new domain.")
    print()
    by_class = scores.class_accuracy
    if len(by_class) > _MOST_DOMAINS_SIDE_BY_SIDE:
        print("For accuracy by class, use --domain or --json.")
        return
    classes = sorted({name for accuracies in by_class.values() for name in accuracies})
    rows = [(name, *(percent(each.get(name)) for each in by_class.values())) for name in classes]
    print_table(("class", *by_class), rows)
