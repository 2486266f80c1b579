"""`afield pretrain`."""

from pathlib import Path

from afield.cli import flags
from afield.cli.flags import argument, option
from afield.cli.output import quoted
from afield.cli.train import print_run


def pretrain(
    data: str = argument("DATA", "A folder with train/class/image and val/."),
    out: Path = option("RUN", "The run's folder.", ...),
    recipe: flags.Recipe = None,
    backbone: flags.Backbone = None,
    weights: flags.Weights = None,
    stylize: flags.Stylize = None,
    steps: flags.Steps = None,
    seed: flags.Seed = None,
    image_size: flags.ImageSize = None,
    batch_size: flags.BatchSize = None,
    eval_every: flags.EvalEvery = None,
    device: flags.Device = None,
    config: flags.Config = None,
    set: flags.Set = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Pretrain a backbone from scratch, to pass as --weights.

    To start ConvTran from a trunk, give the trunk's file as --weights, or take its published
    weights with --set model.pretrained=true.
    """
    options = flags.given(locals())
    from afield.runs.train import pretrain

    run = pretrain(**options)
    start = f"--backbone {quoted(run.summary['backbone'])} --weights {quoted(run.path)}"
    print_run(run, json, f"afield train DATA --holdout DOMAIN {start}")
