"""label.html: a page for labelling that is one file, and can be mailed."""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from afield.views.pages import image_url, render_page
from afield.views.spreadsheet import path_cell, text_cell

_LARGEST_SIDE = 2048
# JPEG's blocks would show when an image this small is enlarged.
_LOSSLESS_SIDE = 256
_COLUMNS = ("path", "label", "status")


def labelling_page(
    images: Sequence[Mapping[str, Any]],
    classes: Sequence[str],
    *,
    title: str = "",
    command: str = "",
    multi_label: bool = False,
) -> str:
    """The page shows no prediction and no file name, which would sway the labels.

    It saves a CSV of path, label and status. The status is "labelled", "new class",
    "none of these" or "skipped", and the last two have no label.

    Args:
        images: For each, its "path", its "picture" as a URL, and "columns" to copy into the CSV.
        title: Names the model and the images.
        command: What to run with the saved file.
        multi_label: An image gets any number of the classes, joined by `|`, or `(none)`.
    """
    carried = [each.get("columns") or {} for each in images]
    names = [
        name for name in dict.fromkeys(x for row in carried for x in row) if name not in _COLUMNS
    ]
    task = {
        "classes": list(classes),
        **({"multi_label": True} if multi_label else {}),
        "cells": [text_cell(name) for name in classes],
        "header": [*_COLUMNS, *map(text_cell, names)],
        "images": [
            {
                "path": path_cell(str(each["path"])),
                "picture": each["picture"],
                "cells": [text_cell(str(row.get(name, ""))) for name in names],
            }
            for each, row in zip(images, carried, strict=True)
        ],
    }
    identity = hashlib.sha256(json.dumps(task).encode()).hexdigest()[:16]
    return render_page("label.html", task=task | {"id": identity}, title=title, command=command)


def picture_url(image: Image.Image, side: int = _LARGEST_SIDE) -> str:
    """An image for `labelling_page`, reduced to fit a square of this side."""
    return image_url(*_reduced(image, side))


def picture_file(image: Image.Image, side: int | None) -> tuple[bytes, str]:
    """The bytes and media type of an image as any browser shows it. None keeps its size."""
    picture, format = _reduced(image, side or max(image.size))
    encoded = io.BytesIO()
    picture.save(encoded, format, quality=90 if side else 95)
    return encoded.getvalue(), f"image/{format}"


def _reduced(image: Image.Image, side: int) -> tuple[Image.Image, str]:
    picture = image.copy()
    picture.thumbnail((side, side))
    picture.info.clear()  # A file's comments and its place on the map are not to be sent on.
    is_jpeg = _LOSSLESS_SIDE < max(picture.size) <= 65_500 or max(image.size) > side
    return picture, "jpeg" if is_jpeg else "png"
