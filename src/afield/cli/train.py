"""`afield train`."""

from pathlib import Path
from typing import TYPE_CHECKING

from afield.cli import flags
from afield.cli.flags import option
from afield.cli.output import percent, print_json, print_table, quoted
from afield.cli.scores import print_scores, print_warnings
from afield.storage.run_folder import RunFolder
from afield.views.tables import printable
from afield.views.warnings import chance_warnings, holdout_scores, holdout_warnings, verdict

if TYPE_CHECKING:
    from afield.runs.result import Run

_MOST_SOURCES_SHOWN = 8


def train(
    data: flags.Data,
    holdout: list[str] | None = option("DOMAIN", "Held-out test domain. Repeatable."),
    out: Path | None = option("RUN", "The run's folder. Default: runs/HOLDOUT."),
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
    """Train on some domains and test on another.

    The same command resumes an interrupted run, and prints the summary of a finished one.
    """
    options = flags.given(locals())
    from afield.runs.train import train

    run = train(**options)
    print_run(run, json, f"afield site init {quoted(run.path)} NEW-IMAGES... --out SITE")


def print_run(run: "Run", as_json: bool, next_command: str) -> None:
    summary = run.summary
    if as_json:
        print_json(summary)
        return
    sizes = RunFolder(run.path).read_config()["data"]["images"]["validation"]
    sources = summary["source_accuracy"] if len(run.sources) <= _MOST_SOURCES_SHOWN else {}
    rows = [(name, f"{sizes[name]:,}", percent(value)) for name, value in sources.items()]
    if len(sources) != 1:
        rows.append(("mean", f"{sum(sizes.values()):,}", percent(run.validation_accuracy)))
    title = "all labels right" if "thresholds" in summary else "accuracy"
    if summary.get("anomaly_detector"):
        print(printable(f"An anomaly detector: it tells '{run.classes[0]}' from anything else."))
        if not run.holdout_accuracy:
            print("No defect was held out, so how many it finds is not known.")
        next_command = f"afield predict {quoted(run.path)} IMAGES... --output predictions.csv"
    else:
        print_table(("source validation", "images", title), rows)
    if run.holdout_accuracy:
        print()
        print_scores(holdout_scores(summary), "held out")
    guessing = chance_warnings(summary)  # `train` has logged these.
    print_warnings(each for each in holdout_warnings(summary) if each not in guessing.values())
    print(printable(f"Backbone {summary['backbone']}; pretraining: {summary['pretraining']}."))
    if summary["unreadable"]:
        print(f"{len(summary['unreadable']):,} unreadable file(s) skipped: see summary.json.")
    if summary["steps"]:
        print(f"Kept the weights from step {summary['selected_step']} of {summary['steps']}.")
    print(f"Finished in {run.seconds:,.0f} s. Report: {printable(run.path / 'report.html')}")
    print(printable(verdict(guessing)) if guessing else f"Next: {next_command}")
