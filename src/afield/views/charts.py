"""What the templates need to draw a confusion matrix, a reliability diagram and a scatter plot."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from afield.metrics.calibration import Bin, binned_error
from afield.views.pages import image_url

_MOST_CLASSES_AS_TABLE = 16
_CONFUSIONS_LISTED = 12
_GREY = "#c4c9d0"
PALETTE = ["#d62728", "#1f77b4", "#2ca02c", "#ff7f0e", "#9467bd", "#17becf", "#8c564b", "#e377c2"]
PALETTE += ["#bcbd22", "#1c2430"]


def confusion_chart(counts: Iterable[Sequence[Any]]) -> dict[str, Any] | None:
    """A table for few classes. For many, a picture and the commonest confusions."""
    cells: Counter[tuple[str, str]] = Counter()
    for truth, predicted, count in counts:
        cells[truth, predicted] += count
    if not cells:
        return None
    classes = sorted({name for pair in cells for name in pair})
    place, totals = {name: i for i, name in enumerate(classes)}, Counter[str]()
    for (truth, _), count in cells.items():
        totals[truth] += count
    if len(classes) <= _MOST_CLASSES_AS_TABLE:
        rows = {
            truth: [(cells[truth, each], cells[truth, each] / totals[truth]) for each in classes]
            for truth in sorted(totals)
        }
        return {"classes": classes, "rows": rows}

    side = min(len(classes), 1000)  # Beyond that, neighbours share a pixel.
    fractions = np.zeros((side, side))
    for (truth, predicted), count in cells.items():
        spot = place[truth] * side // len(classes), place[predicted] * side // len(classes)
        fractions[spot] = max(fractions[spot], count / totals[truth])
    shades = Image.fromarray((255 * np.sqrt(fractions)).astype(np.uint8))
    picture = ImageOps.colorize(shades, "#f7fbff", "#08306b", mid="#6baed6")
    wrong = [(*pair, n, n / totals[pair[0]]) for pair, n in cells.most_common() if len({*pair}) > 1]
    return {
        "classes": classes,
        "picture": image_url(picture.quantize(32), "png"),
        "commonest": wrong[:_CONFUSIONS_LISTED],
    }


def reliability_chart(parts: Sequence[Sequence[Bin]]) -> dict[str, Any]:
    """The bins of several runs, pooled: each one's mean confidence, accuracy and size."""
    bins = [(int(n), float(total), int(hits)) for n, total, hits in np.sum(parts, axis=0)]
    images = sum(count for count, _, _ in bins)
    return {
        "error": binned_error(bins),
        "points": [(total / n, hits / n, n, n / images) for n, total, hits in bins if n],
    }


def scatter_chart(
    points: Sequence[Sequence[Any]], column: int, first: Sequence[str] = ()
) -> dict[str, Any]:
    """Points coloured by a column. Ten names get a colour, `first` before the commonest."""
    counts = Counter(point[column] for point in points)
    ranked = dict.fromkeys([*(n for n in first if n in counts), *dict(counts.most_common())])
    colours = dict(zip(ranked, PALETTE, strict=False))
    dots = [(x, y, colours.get(names[column - 2], _GREY)) for x, y, *names in points]
    legend = sorted(colours.items())
    if len(counts) > len(colours):
        legend.append((f"{len(counts) - len(colours)} others", _GREY))
    return {"dots": sorted(dots, key=lambda dot: dot[2] != _GREY), "legend": legend}
