"""`afield export`."""

from dataclasses import asdict
from pathlib import Path

from afield.cli import flags
from afield.cli.flags import option, switch
from afield.cli.output import percent, print_json, quoted
from afield.views.tables import printable


def export(
    run: flags.RunFolder,
    output: Path | None = option("FILE.onnx", "Write the whole model as ONNX."),
    int8: bool = switch("--int8", "Quantize to int8, for size and CPU speed."),
    images: Path | None = option("DIR", "Images for --int8. Default: the run's own."),
    timm: Path | None = option("DIR", "Write the backbone for plain timm."),
    overwrite: flags.Overwrite = False,
    method: flags.OwnMethod = None,
    json: flags.Json = False,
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
                f"It agrees with float32 on {percent(each.same_label)} of {each.images} images, "
                f"and no probability differs by more than {each.difference:.3f}."
            )
        print(f"Wrote {printable(each.path)} (model {each.model_id}). {found}")
    if output and not json:
        print(f"Next: afield predict {quoted(output)} IMAGES..., or afield serve {quoted(output)}")
