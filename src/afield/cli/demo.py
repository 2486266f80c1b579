"""`afield demo`."""

from contextlib import suppress
from pathlib import Path

import typer

from afield.cli import flags
from afield.cli.evaluate import finish_evaluation
from afield.cli.output import percent, print_json, print_table, quoted
from afield.cli.site import comparison_sentences, print_update
from afield.views.outcomes import guarantee_sentence
from afield.views.tables import printable

_STEPS = 500


def demo(
    out: Path = flags.option("DIR", "Output folder for the images, runs and pages.", "afield-demo"),
    steps: flags.Steps = None,
    seed: flags.Seed = None,
    device: flags.Device = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Train on built-in data and take the model to a new site, with no download."""
    from afield.studies.demo import CRITERION, HELD_OUT_STYLE, MAX_ERROR, tour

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
    status = done.site.status()
    print(f"\n2. afield site init: the first model meets {status['images']} images of a dim site.")
    print(*comparison_sentences(status["comparison"]), sep="\n")
    print("\n3. afield site update, twice: the digits' own labels stand in for a person's.")
    for found in done.updates:
        print_update(found)
    print(f"\n4. afield site calibrate --max-error {MAX_ERROR}: on other images.")
    if isinstance(done.calibrated, str):
        print(printable(done.calibrated))
    else:
        print(guarantee_sentence(done.calibrated.details["rule"]["about"]))
    print(f'\n5. afield site test --require "{CRITERION}": on images that no step has seen.')
    with suppress(typer.Exit):  # The demo has worked, whatever the verdict.
        finish_evaluation(done.test, done.report.parent, json=False)
    print(
        "\nA tiny ViT, not pretrained, and one seed: this shows the mechanics and is no evidence."
    )
    print(f"Next, label in a browser: afield site open {quoted(out / done.site.path.name)}")
    print("Then, on your own data: afield train DATA --out RUN")
