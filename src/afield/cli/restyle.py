"""`afield restyle`."""

from dataclasses import asdict
from pathlib import Path

from afield.cli import flags
from afield.cli.flags import option, switch
from afield.cli.output import print_json, print_table


def restyle(
    run: flags.RunFolder,
    images: flags.Images,
    out: flags.Pictures,
    partner: Path | None = option("FILE", "Style image. Default: the next input."),
    fit_images: int | None = option("N", "Images to fit the decoder on. Default: 200."),
    refit: bool = switch("--refit", "Fit the decoder again."),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Visualize token stylization by decoding the tokens to images.

    The first call fits a decoder, in a minute or two, and keeps it in the run's folder.
    """
    options = flags.given(locals())
    from afield.interpret.restyle import restyle

    done = restyle(**options)
    if json:
        print_json([asdict(each) for each in done])
        return
    print_table(("picture", "partner"), [(each.picture, each.partner) for each in done], left=2)
    print("A caption names the stylized blocks and their tokens. Dots mark the chosen tokens.")
