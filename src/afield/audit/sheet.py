"""A contact sheet: some images of each domain and class, as a model will see them."""

import numpy as np
from PIL import Image, ImageDraw

from afield.data.catalogue import Catalogue
from afield.data.images.preprocess import Preprocessing
from afield.data.problems import counted
from afield.interpret.overlay import caption_font, shortened
from afield.storage.outputs import OutputFile

_COLUMNS, _MOST_ROWS = 8, 60
_TILE, _GAP, _MARGIN = 112, 4, 200
_FONT_SIZE = 15


def write_sheet(output: OutputFile, catalogue: Catalogue, how: Preprocessing) -> None:
    """A PNG with a row for each class of each domain; of many, for some spread among them."""
    cells = catalogue.label_ids.astype(np.int64) * len(catalogue.domains) + catalogue.domain_ids
    every = np.unique(cells)
    shown, pitch = _spread(every, _MOST_ROWS), _TILE + _GAP
    sheet = Image.new("RGB", (_MARGIN + _COLUMNS * pitch, len(shown) * pitch + 32), "#e3e7ec")
    draw, font = ImageDraw.Draw(sheet), caption_font(_FONT_SIZE)
    for row, cell in enumerate(shown):
        members, top = np.flatnonzero(cells == cell), row * pitch + _GAP
        label = catalogue.classes[catalogue.label_ids[members[0]]]
        lines = label, catalogue.domain(members[0]), counted(len(members), "image")
        caption = "\n".join(shortened(line, font, _MARGIN - 16) for line in lines)
        draw.text((8, top + 24), caption, "black", font)
        for column, index in enumerate(_spread(members, _COLUMNS).tolist()):
            image = Image.fromarray(how(catalogue.source(index))).resize((_TILE, _TILE))
            sheet.paste(image, (_MARGIN + column * pitch, top))
    footer = f"{len(shown):,} of the {len(every):,} pairs of a class and a domain"
    draw.text((8, len(shown) * pitch + 8), footer, "#566170", font)
    with output.writing() as partial:
        sheet.save(partial, "PNG")


def _spread(values: np.ndarray, count: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)]
