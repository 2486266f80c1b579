"""`afield crossval`."""

from pathlib import Path
from typing import Annotated

import typer

from afield.cli import flags
from afield.cli.flags import option, switch
from afield.cli.output import percent, print_json, quoted
from afield.cli.scores import print_classes, print_robustness, print_scores, print_warnings
from afield.views.outcomes import with_interval
from afield.views.tables import printable
from afield.views.warnings import verdict


def crossval(
    data: flags.Data,
    out: Path = option("DIR", "Output folder for all the runs.", ...),
    folds: int | None = option("K", "Folds of domains. Default: one each, up to 10."),
    kfold: int | None = option("N", "Use N folds of images or groups, not domains."),
    final: bool = typer.Option(True, help="Also train a final model on all domains."),
    adapt: bool = switch("--adapt", "Add a column: the accuracy after `afield adapt`."),
    robustness: Annotated[
        bool | None,
        typer.Option(help="Score under blur, noise, colour and scale. Default: with --kfold."),
    ] = None,
    holdout: list[str] | None = option("DOMAIN", "Hold out only this domain. Repeatable."),
    source: flags.Source = None,
    recipe: flags.Recipe = None,
    backbone: flags.Backbone = None,
    weights: flags.Weights = None,
    method: flags.Method = None,
    stylize: flags.Stylize = None,
    steps: flags.Steps = None,
    seed: flags.Seed = None,
    image_size: flags.ImageSize = None,
    tile: flags.Tile = None,
    batch_size: flags.BatchSize = None,
    eval_every: flags.EvalEvery = None,
    device: flags.Device = None,
    config: flags.Config = None,
    set: flags.Set = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Cross-validate by domain or in k folds, then train on all data.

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
            print("The mean has no interval: that needs 3 or more domains.")
    print_robustness(result.robustness)
    print_warnings(result.warnings)
    print(printable(f"Backbone {result.backbone}; pretraining: {result.pretraining}."))
    print(f"Report: {printable(out / 'report.html')}")
    if result.at_chance:
        print(printable(verdict(result.at_chance)))
    elif result.model:
        print(f"Next: afield site init {quoted(result.model)} NEW-IMAGES... --out SITE")
    else:
        print("Next: the same command without --no-final trains a model on all the data.")
