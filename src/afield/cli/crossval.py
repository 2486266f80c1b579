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
    printable,
    quoted,
)
from afield.cli.scores import print_classes, print_robustness, print_scores, print_warnings
from afield.views.outcomes import with_interval


def crossval(
    data: flags.Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Output folder for all the runs.")],
    folds: Annotated[
        int | None,
        typer.Option(metavar="K", help="Number of folds. Default: one per domain, up to 10."),
    ] = None,
    kfold: Annotated[
        int | None,
        typer.Option(metavar="N", help="Hold out N parts by group instead. One site is enough."),
    ] = None,
    final: Annotated[bool, typer.Option(help="Also train a final model on all domains.")] = True,
    adapt: Annotated[
        bool, typer.Option("--adapt", help="Add a column: the accuracy after `afield adapt`.")
    ] = False,
    robustness: Annotated[
        bool | None,
        typer.Option(help="Score under blur, noise, colour and scale. Default: with --kfold."),
    ] = None,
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
    """Hold out each domain in turn, or parts of one, then train a final model on all.

    The same command resumes.
    """
    options = flags.given(locals())
    from afield.studies.crossval.result import ALL_FOLDS
    from afield.studies.crossval.run import crossval

    result = crossval(**options)
    if json:
        print_json(result.to_json())
        return
    adapted = {name: percent(each) for name, each in (result.adapted_accuracy or {}).items()}
    print_scores(result.scores, "held out", {"adapted": adapted} if adapted else None)
    if kfold:
        print_classes(ALL_FOLDS, result.scores["by_class"][ALL_FOLDS])
    else:
        after = f", and {percent(result.adapted_mean)} adapted" if adapted else ""
        mean = with_interval(result.mean, result.mean_interval)
        worst = f"the worst is {result.worst_domain}, with {percent(result.worst)}"
        print(printable(f"The mean accuracy is {mean}{after}; {worst}."))
        if result.mean_interval is None:
            print("These domains are too few, or score too alike, to give the mean an interval.")
    print_robustness(result.robustness)
    print_warnings(result.warnings)
    print(printable(f"Backbone {result.backbone}; pretraining: {result.pretraining}."))
    print(f"Report: {printable(out / 'report.html')}")
    if result.model:
        print(f"Next: afield assess {quoted(result.model)} NEW-IMAGES... --out DIR")
    else:
        print("Next: the same command without --no-final trains a model on all the data.")
