"""The pages of `afield assess`: its report, and the one for labelling."""

from collections.abc import Mapping, Sequence
from typing import Any

from afield.views import labelling
from afield.views.pages import render_page
from afield.views.spreadsheet import as_csv

_MOST_CLASSES_SHOWN = 12
_UNITS = {"size": " px", "sharpness": "", "aspect ratio": ""}


def assessment_page(
    name: str,
    found: Mapping[str, Any],
    pictures: Mapping[str, Sequence[Mapping[str, str]]],
    usual: Mapping[str, float],
) -> str:
    """`pictures` has examples of the "sources" and the "site", and `usual` the sources' mix."""
    shares = sorted(found["answers"].items(), key=lambda item: -item[1])[:_MOST_CLASSES_SHOWN]
    sides = {side: each for side, each in found["appearance"].items() if each}
    return render_page(
        "assessment.html",
        name=name,
        found=found,
        pictures=pictures,
        answers=[(label, share, usual[label]) for label, share in shares],
        traits={trait: _trait(trait, sides) for trait in sides.get("site", ())},
    )


def labelling_page(paths: Sequence[str], pictures: Sequence[str], classes: Sequence[str]) -> str:
    """The page shows no answer of the model's, which would sway the labels."""
    images = [{"path": x, "picture": y} for x, y in zip(paths, pictures, strict=True)]
    return labelling.labelling_page(images, classes)


def labelling_sheet(paths: Sequence[str]) -> str:
    """The same images, to be labelled in a spreadsheet."""
    return as_csv([{"path": path, "label": ""} for path in paths]) if paths else "path,label\n"


def _trait(trait: str, sides: Mapping[str, Mapping[str, Sequence[float]]]) -> dict[str, Any]:
    """Each side's median as text, and its quantiles as places from 0 to 100 on one axis."""
    quantiles = {side: each[trait] for side, each in sides.items() if trait in each}
    low = min(each[0] for each in quantiles.values())
    span = max(each[-1] for each in quantiles.values()) - low
    digits, unit = 2 if trait == "aspect ratio" else 0, _UNITS.get(trait, "%")
    return {
        side: {
            "median": f"{each[2]:z.{digits}f}{unit}",
            "places": [round(100 * (x - low) / span, 1) if span else 50 for x in each],
        }
        for side, each in quantiles.items()
    }
