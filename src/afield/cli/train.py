"""`afield train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
from afield.views.warnings import holdout_warnings

if TYPE_CHECKING:
    from afield.runs.result import Run

_MOST_SOURCES_SHOWN = 8


def train(
    data: flags.Data,
    holdout: Annotated[
        list[str] | None,
        typer.Option(metavar="DOMAIN", help="A domain that is only scored. May be repeated."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run's folder. Default: runs/HOLDOUT.")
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
    """Train on some domains and test on another.

    The same command resumes an interrupted run, and prints the summary of a finished one.
    """
    options = flags.given(locals())
    from afield.runs.train import train

    run = train(**options)
    print_run(run, json, f"afield predict {quoted(run.path)} IMAGES... --output predictions.csv")


def print_run(run: "Run", as_json: bool, next_command: str) -> None:
    summary = run.summary
    if as_json:
        print_json(summary)
        return
    sources = summary["source_accuracy"] if len(run.sources) <= _MOST_SOURCES_SHOWN else {}
    rows = [(name, "source validation", percent(value)) for name, value in sources.items()]
    if len(sources) != 1:
        rows.append(("mean", "source validation", percent(run.validation_accuracy)))
    rows += [(name, "held out", percent(value)) for name, value in run.holdout_accuracy.items()]
    print_table(("domain", "images", "accuracy"), rows, left=2)
    for warning in holdout_warnings(summary)[:_MOST_SOURCES_SHOWN]:
        print(printable(warning))
    print(printable(f"Backbone {summary['backbone']}; pretraining: {summary['pretraining']}."))
    if summary["unreadable"]:
        print(f"{len(summary['unreadable']):,} unreadable file(s) skipped: see summary.json.")
    print(
        f"Chose step {summary['selected_step']} of {summary['steps']}, in {run.seconds:,.0f} s. "
        f"Report: {printable(run.path / 'report.html')}"
    )
    print(f"Next: {next_command}")
