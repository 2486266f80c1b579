"""`afield demo`."""

from pathlib import Path
from typing import Annotated

import typer

from afield.cli import flags
from afield.cli.assess import print_assessment
from afield.cli.calibrate import print_rule
from afield.cli.evaluate import print_review
from afield.cli.output import JsonFlag, percent, print_json, print_table, printable, quoted
from afield.cli.scores import print_scores
from afield.views.outcomes import adapted_sentences

_STEPS = 500


def demo(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Output folder for the images, runs and pages.")
    ] = Path("afield-demo"),
    steps: flags.Steps = None,
    seed: flags.Seed = None,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Train on built-in data and take the model to a new site, with no download."""
    from afield.studies.demo import HELD_OUT_STYLE, MAX_ERROR, tour

    steps = _STEPS if steps is None else steps
    done = tour(out, steps=steps, seed=seed or 0, device=device, overwrite=overwrite)
    if json:
        print_json({name: run.summary for name, run in done.runs.items()})
        return
    print("1. afield train: handwritten digits in three styles, with a fourth held out.")
    print_table(
        ("stylization", "source validation", f"held out ({HELD_OUT_STYLE})"),
        [
            (name, percent(run.validation_accuracy), percent(run.holdout_accuracy[HELD_OUT_STYLE]))
            for name, run in done.runs.items()
        ],
    )
    print("\n2. afield assess: the first model meets unlabelled images from a dim new site.")
    print_assessment(done.assessment, out / "assessment")
    print("\n3. afield adapt --labels: the images that it picked get their labels.")
    print(*adapted_sentences(done.adapted.summary["adapted"]), sep="\n")
    print(f"\n4. afield calibrate --max-error {MAX_ERROR}: on a random draw of other images.")
    if isinstance(done.calibrated, str):
        print(printable(done.calibrated))
    else:
        print_rule(done.calibrated.summary["calibrated"])
    print("\n5. afield evaluate: on images of the site that no step has seen.")
    before, after = done.before.to_json(), done.after.to_json()
    both = {
        key: {"as trained": before[key]["test"], "adapted": after[key]["test"]}
        for key in before
        if isinstance(before[key], dict)
    }
    print_scores(both, "model")
    print_review(done.after)
    print(f"Report: {printable(out / 'test' / 'report.html')}")
    print(
        "\nA tiny ViT, not pretrained, and one seed: this shows the mechanics and is no evidence."
    )
    print(
        f"Next: try labelling in {quoted(out / 'assessment' / 'label.html')}. Then, on your data:"
    )
    print("  afield crossval DATA --kfold 5 --out RUN")
