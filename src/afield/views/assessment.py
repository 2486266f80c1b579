"""The report and the spreadsheet that `afield assess` writes."""

from collections.abc import Mapping, Sequence
from typing import Any

from afield.views.pages import render_page
from afield.views.spreadsheet import as_csv

_MOST_CLASSES_SHOWN = 12
_UNITS = {"size": " px", "sharpness": "", "aspect ratio": ""}


def assessment_page(
    name: str,
    found: Mapping[str, Any],
    examples: Sequence[tuple[str, str]],
    class_prior: Sequence[float],
) -> str:
    """`examples` are pictures of the site with their predictions. No training image is shown."""
    rows = [
        (*item, usual) for item, usual in zip(found["answers"].items(), class_prior, strict=True)
    ]
    sides = {side: each for side, each in found["appearance"].items() if each}
    return render_page(
        "assessment.html",
        name=name,
        found=found,
        examples=examples,
        predictions=sorted(rows, key=lambda row: -row[1])[:_MOST_CLASSES_SHOWN],
        traits={trait: _trait(trait, sides) for trait in sides.get("site", ())},
    )


def labelling_sheet(images: Sequence[Mapping[str, Any]]) -> str:
    """The images of the labelling page, to be labelled in a spreadsheet."""
    rows = [{"path": each["path"], "label": "", **each["columns"]} for each in images]
    return as_csv(rows) if rows else "path,label\n"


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
