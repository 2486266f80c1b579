"""`afield export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from afield.cli import flags
from afield.cli.output import JsonFlag, percent, print_json, printable, quoted


def export(
    run: flags.RunFolder,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE.onnx", help="Write the whole model as ONNX.")
    ] = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantize it: smaller, and faster on a CPU.")
    ] = False,
    images: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Calibrate --int8 on these, not on the run's own."),
    ] = None,
    timm: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the backbone for plain timm.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the backbone in --timm.")
    ] = False,
    method: flags.OwnMethod = None,
    json: JsonFlag = False,
) -> None:
    """Write a model for onnxruntime, or its backbone for timm."""
    options = flags.given(locals())
    from afield.exporters.export import export

    written = export(**options)
    if json:
        print_json({each.format: asdict(each) for each in written})
    for each in () if json else written:
        found = f"It matches PyTorch to {each.difference:.1e}."
        if each.precision == "int8":
            found = (
                f"On {each.images} images, {percent(each.same_label)} of its labels are PyTorch's, "
                f"and no probability differs by more than {each.difference:.3f}."
            )
        print(f"Wrote {printable(each.path)}. {found}")
    if output and not json:
        print(f"Next: afield predict {quoted(output)} IMAGES..., or afield serve {quoted(output)}")
