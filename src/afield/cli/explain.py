"""`afield explain`."""

import math
from dataclasses import asdict
from pathlib import Path

from afield.cli import flags
from afield.cli.flags import option
from afield.cli.output import percent, print_json, print_table
from afield.errors import AfieldError
from afield.storage.run_folder import folder_kind


def explain(
    run: flags.RunFolder,
    images: flags.Images,
    out: flags.Pictures,
    compare: Path | None = option("RUN2", "A second run, shown side by side."),
    block: int | None = option("N", "Attention block, from 1. Default: the last."),
    point: str | None = option("X,Y", "Also show what this pixel attends to."),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Draw attention maps, Grad-CAM maps or a tiled model's boxes over images.

    A second run to compare with may also be given before the images.
    """
    if compare is None and len(images) > 1 and _is_run(images[0]):
        compare, *images = images
    options = flags.given(locals())
    options["point"] = None if point is None else _parse_point(point)
    from afield.interpret.explain import explain

    found = explain(**options)
    if json:
        boxes = (each.boxes and [box._asdict() for box in each.boxes] for each in found)
        print_json([asdict(each) | {"boxes": x} for each, x in zip(found, boxes, strict=True)])
        return
    rows = [(e.run, e.path, e.picture, e.label, percent(e.confidence)) for e in found]
    first = 0 if compare else 1
    header = ("run", "image", "picture", "label", "confidence")
    print_table(header[first:], [row[first:] for row in rows], left=4 - first)


def _is_run(path: Path) -> bool:
    has_model = path.suffix == ".safetensors" or (path / "model.safetensors").is_file()
    return has_model or folder_kind(path) in ("cross-validation", "site")


def _parse_point(text: str) -> tuple[float, float]:
    try:
        x, y = map(float, text.strip("()[] ").split(","))
        if math.isfinite(x + y):
            return x, y
    except ValueError:
        pass
    raise AfieldError(f"--point must be X,Y in pixels, such as 120,80, not '{text}'.")
