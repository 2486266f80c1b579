"""`afield export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from afield.cli import flags
from afield.cli.output import JsonFlag, print_json, printable


def export(
    run: flags.RunFolder,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE.onnx", help="Write the whole model as ONNX.")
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
    from afield.inference.exporters.export import export

    written = export(**options)
    if json:
        print_json({each.format: asdict(each) for each in written})
    for each in () if json else written:
        print(f"Wrote {printable(each.path)}. It matches PyTorch to {each.difference:.1e}.")
