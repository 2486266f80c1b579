"""`afield adapt`."""

from pathlib import Path
from typing import Annotated

import typer

from afield.cli import flags
from afield.cli.assess import repeated
from afield.cli.output import JsonFlag, SetOption, percent, print_json, print_table, quoted
from afield.views.outcomes import adapted_sentences

_MOST_CLASSES_SHOWN = 10


def adapt(
    run: flags.RunFolder,
    images: flags.Images,
    out: Annotated[Path, typer.Option(metavar="RUN2", help="Output folder for the adapted run.")],
    labels: Annotated[
        str | None,
        typer.Option(metavar="DATA", help="Labelled images: labels.csv, a manifest or folders."),
    ] = None,
    mix: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CLASS=SHARE", help="A class's share at the site, or 'even'. May be repeated."
        ),
    ] = None,
    tune: Annotated[
        bool | None,
        typer.Option(help="Try tuning the backbone too. Default: from 100 labels on."),
    ] = None,
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: SetOption = None,
    overwrite: flags.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Adapt a model to a new site, with a few labels or with none."""
    options = flags.given(locals())
    options["device"] = device or "auto"
    from afield.adaptation.adapt import adapt

    adapted = adapt(**options)
    if json:
        print_json(adapted.summary)
        return
    about = adapted.summary["adapted"]
    shares = sorted(about["class_mix"].items(), key=lambda item: -item[1])[:_MOST_CLASSES_SHOWN]
    if labels is None:
        header = "class", f"{about['class_mix_basis']} share"
        print_table(header, [(name, percent(share)) for name, share in shares])
    else:
        rows = [(name, about["labels"][name], percent(share)) for name, share in shares]
        print_table(("class", "labels", "share of the answers"), rows)
    print(*adapted_sentences(about), sep="\n")
    site = repeated(images)
    if labels is None:
        print(f"Next, to label a few and be sure: afield assess {quoted(run)} {site} --out DIR")
    elif about["outcome"] in ("gain", "unclear"):
        print("Next, to label other images for `afield evaluate` or `afield calibrate`:")
        print(f"  afield assess {quoted(adapted.path)} {site} --random --count 100 --out DIR")
    else:
        more = min(max(3 * sum(about["labels"].values()), 20), 1000)
        print(f"Next, to label more: afield assess {quoted(run)} {site} --count {more} --out DIR")
