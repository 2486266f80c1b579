"""A tiled model's boxes, drawn on the image, with close-ups of what is in them."""

from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from afield.data.images.preprocess import Preprocessing
from afield.data.images.raster import Raster, open_raster
from afield.data.images.segments import Box
from afield.inference.prediction import TileBox

_COLOUR, _GAP = "#ff00c8", 4
_CLOSE_UPS = 4
_LEAST_SIDE_WITH_CAPTION = 96


def boxed_image(
    source: Any, how: Preprocessing, boxes: Sequence[TileBox], side: int
) -> Image.Image:
    """`with_boxes` on an overview of that longest side."""
    with open_raster(source, intensity=how.intensity, channels=how.channels) as raster:
        return with_boxes(raster.overview(side), raster, boxes)


def with_boxes(overview: Image.Image, raster: Raster, boxes: Sequence[TileBox]) -> Image.Image:
    """The boxes, numbered from the strongest, and the first few enlarged along the longer edge.

    What decides is often too small to see in the overview.
    """
    if not boxes:
        return overview
    (width, height), is_wide = overview.size, overview.width >= overview.height
    shown = boxes[:_CLOSE_UPS]
    cell = max(1, (max(width, height) + _GAP) // _CLOSE_UPS - _GAP)
    wide, high = close_size = Box(*boxes[0][:4]).fitted(cell)
    size = (width, height + _GAP + high) if is_wide else (width + _GAP + wide, height)
    picture = Image.new("RGB", size, "white")
    picture.paste(overview)
    draw, line = ImageDraw.Draw(picture), max(2, max(width, height) // 350)
    font: Any = ImageFont.load_default(max(10, max(width, height) // 70))
    scale = width / raster.size[0], height / raster.size[1]
    for number, box in reversed(list(enumerate(boxes, 1))):
        left, top, right, bottom = (x * s for x, s in zip(box[:4], scale * 2, strict=True))
        # A box of a slide may be less than a pixel wide here.
        spare = max(0, 3 * line - max(right - left, bottom - top) / 2)
        outline = left - spare, top - spare, right + spare, bottom + spare
        draw.rectangle(outline, outline="white", width=line + line // 2)  # For pink tissue.
        draw.rectangle(outline, outline=_COLOUR, width=line)
        if number <= len(shown) and cell >= _LEAST_SIDE_WITH_CAPTION:
            place = max(0, outline[0] - font.size), max(0, outline[1])
            _tag(draw, place, str(number), font)
    for number, box in enumerate(shown):
        close_up = raster.read(Box(*box[:4]), close_size)
        start = number * (cell + _GAP)
        corner = (start, height + _GAP) if is_wide else (width + _GAP, start)
        picture.paste(close_up, corner)
        if cell >= _LEAST_SIDE_WITH_CAPTION:
            _tag(draw, corner, f"{number + 1}: {box.confidence:.0%}", font)
    return picture


def _tag(draw: ImageDraw.ImageDraw, corner: tuple[float, float], text: str, font: Any) -> None:
    width, height = font.getlength(text) + 0.4 * font.size, 1.2 * font.size
    draw.rectangle((*corner, corner[0] + width, corner[1] + height), _COLOUR)
    draw.text((corner[0] + width / 2, corner[1] + height / 2), text, "white", font, "mm")
