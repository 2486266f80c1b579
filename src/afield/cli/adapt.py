"""`afield adapt`."""

from pathlib import Path

import typer

from afield.cli import flags
from afield.cli.assess import repeated
from afield.cli.flags import option
from afield.cli.output import percent, print_json, print_table, quoted
from afield.views.outcomes import adapted_sentences

_MOST_CLASSES_SHOWN = 10


def adapt(
    run: flags.RunFolder,
    images: flags.Images,
    out: Path = option("RUN2", "Output folder for the adapted run.", ...),
    labels: str | None = option("DATA", "Labelled images: labels.csv, a manifest or folders."),
    add_class: list[str] | None = option("NAME", "A new class among the labels. Repeatable."),
    mix: list[str] | None = option("CLASS=FRACTION", "The class prior, or 'even'. Repeatable."),
    tune: bool | None = typer.Option(None, help="Try fine-tuning too. Default: with many labels."),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: flags.Set = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Adapt a model to a new site, with a few labels or with none."""
    options = flags.given(locals())
    from afield.adaptation.adapt import adapt

    adapted = adapt(**options)
    if json:
        print_json(adapted.summary)
        return
    about = adapted.summary["adapted"]
    fractions = sorted(about["class_mix"].items(), key=lambda x: -x[1])[:_MOST_CLASSES_SHOWN]
    counts, stated = about.get("labels", {}), about["class_mix_basis"] == "stated"
    print_table(
        ("class", "labels", "stated fraction" if stated else "of the predictions"),
        [(name, counts.get(name, 0), percent(fraction)) for name, fraction in fractions],
    )
    print(*adapted_sentences(about), sep="\n")
    site, new = repeated(images), quoted(adapted.path)
    if labels is None:
        print(f"Next, to label a few: afield assess {quoted(run)} {site} --out to-label")
    elif about["advice"] == "label more":
        rest = f"--labels {quoted(labels)} --out more"
        print(f"Next: afield assess {new if add_class else quoted(run)} {site} {rest}")
    else:
        print("Next, to label other images for `afield evaluate` or `afield calibrate`:")
        best = new if about["advice"] == "use" else quoted(run)
        print(f"  afield assess {best} {site} --random --count 100 --out to-test")
