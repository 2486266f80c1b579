"""`afield export`."""

from dataclasses import asdict, astuple
from pathlib import Path
from typing import TYPE_CHECKING

from afield.cli import flags
from afield.cli.flags import option, switch
from afield.cli.output import percent, print_json, print_table, quoted
from afield.views.tables import printable

if TYPE_CHECKING:
    from afield.exporters.export import Export

_MOST_ROWS = 20


def export(
    run: flags.Model,
    output: Path | None = option("FILE.onnx", "Write the whole model as ONNX."),
    int8: bool = switch("--int8", "Quantize to int8, for size and CPU speed."),
    images: Path | None = option("DIR", "Images to check --int8 on. Default: the run's site's."),
    force: bool = switch("--force", "Write an int8 file that is no faster, or changes labels."),
    fixed_size: bool = switch("--fixed-size", "For OpenCV 4: one image, already resized."),
    timm: Path | None = option("DIR", "Write the backbone for plain timm."),
    overwrite: flags.Overwrite = False,
    method: flags.OwnMethod = None,
    json: flags.Json = False,
) -> None:
    """Write a model for ONNX Runtime or OpenCV, or its backbone for timm."""
    options = flags.given(locals())
    from afield.exporters.export import export

    written = export(**options)
    if json:
        print_json({each.format: asdict(each) for each in written})
    for each in () if json else written:
        _print(each, fixed_size)
    if output and not json:
        print(f"Next: afield predict {quoted(output)} IMAGES..., or afield serve {quoted(output)}")


def _print(written: "Export", fixed_size: bool) -> None:
    files = " and ".join(printable(each) for each in (written.path, written.description) if each)
    found = f"It matches the model to {written.difference:.1e}."
    if written.by_class:
        found = (
            f"It is {written.speedup:.1f} times as fast as float32 on this CPU, and has the same "
            f"label for {percent(written.same_label)} of {written.images} images."
        )
    elif written.opencv:
        found += f" So does OpenCV {written.opencv}."
    elif fixed_size and written.description:
        found += " OpenCV is not installed here, so try the JSON file's self_test in your client."
    print(f"Wrote {files} (model {written.model_id}). {found}")
    if rows := written.by_class:
        if len(rows) > _MOST_ROWS:
            rows = sorted(rows, key=lambda x: -x.lost / max(x.images, 1))[:_MOST_ROWS]
            print(f"The {_MOST_ROWS} classes that lose most (--json has all):")
        header = ("checked on", "label", "in float32", "lost in int8", "gained")
        print_table(header, map(astuple, rows), left=2)
