"""`afield crossval`."""

from pathlib import Path
from typing import Annotated

import typer

from afield.cli import flags
from afield.cli.output import (
    JsonFlag,
    SetOption,
    percent,
    print_json,
    print_table,
    printable,
    quoted,
)


def crossval(
    data: flags.Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Output folder for all the runs.")],
    folds: Annotated[
        int | None,
        typer.Option(metavar="K", help="Number of folds. Default: one per domain, up to 10."),
    ] = None,
    final: Annotated[bool, typer.Option(help="Also train a final model on all domains.")] = True,
    adapt: Annotated[
        bool, typer.Option("--adapt", help="Add a column: the accuracy after `afield adapt`.")
    ] = False,
    holdout: Annotated[
        list[str] | None,
        typer.Option(metavar="DOMAIN", help="Hold out only this domain. May be repeated."),
    ] = None,
    source: flags.Source = None,
    recipe: flags.Recipe = None,
    backbone: flags.Backbone = None,
    weights: flags.Weights = None,
    method: flags.Method = None,
    stylize: flags.Stylize = None,
    steps: flags.Steps = None,
    seed: flags.Seed = None,
    image_size: flags.ImageSize = None,
    batch_size: flags.BatchSize = None,
    eval_every: flags.EvalEvery = None,
    device: flags.Device = None,
    config: flags.Config = None,
    set: SetOption = None,
    overwrite: flags.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Leave-one-domain-out cross-validation, then a final model on all domains.

    The same command resumes.
    """
    options = flags.given(locals())
    from afield.studies.crossval.run import crossval

    result = crossval(**options)
    if json:
        print_json(result.to_json())
        return
    intervals, adapted = result.holdout_interval, result.adapted_accuracy or {}
    rows: list[tuple[str, float, tuple[float, float] | None, float | None]] = [
        (name, value, intervals[name], adapted.get(name))
        for name, value in result.holdout_accuracy.items()
    ]
    rows += [
        ("mean", result.mean, result.mean_interval, result.adapted_mean),
        (f"worst ({result.worst_domain})", result.worst, intervals[result.worst_domain], None),
    ]
    columns = 4 if adapt else 3
    print_table(
        ("held out", "accuracy", "95% interval", "adapted")[:columns],
        [
            (name, percent(value), " to ".join(map(percent, ends or ())), percent(after))[:columns]
            for name, value, ends, after in rows
        ],
    )
    print(printable(f"Backbone {result.backbone}; pretraining: {result.pretraining}."))
    print(f"Report: {printable(out / 'report.html')}")
    if result.model:
        print(f"Next: afield predict {quoted(result.model)} IMAGES... --output predictions.csv")
