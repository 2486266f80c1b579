"""`afield zero-shot`."""

from pathlib import Path

from afield.cli import flags
from afield.cli.flags import argument, option
from afield.cli.output import print_json, print_table, quoted
from afield.views.tables import printable


def zero_shot(
    classes: list[str] = argument("CLASS...", "Names, or CLASS=DESCRIPTION, in English."),
    out: Path = option("RUN", "The run's folder.", ...),
    prompt: str | None = option("TEXT", "The text for a class. Default: 'a photo of {}'."),
    backbone: str | None = option("NAME", "Another SigLIP model, on the Hub or in a folder."),
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Make a model from the classes' names alone, with no images."""
    options = flags.given(locals())
    from afield.runs.zero_shot import zero_shot

    run = zero_shot(**options)
    if json:
        print_json(run.summary)
        return
    print_table(("class", "text"), run.summary["zero_shot"].items(), left=2)
    print(printable(f"Backbone {run.summary['backbone']}, at {run.summary['image_size']} pixels."))
    print(
        "Its accuracy is unknown until images are labelled. On specialist images, such as medical "
        "ones, it is often no better than chance."
    )
    print(f"Next: afield site init {quoted(run.path)} IMAGES... --out SITE")
