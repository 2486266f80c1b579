"""Drawing on users' images: a map over an image, and sheets of captioned pictures."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_GAP = 6
_Limits = tuple[float, float] | None


def spread(grid: np.ndarray, size: tuple[int, int], limits: _Limits = None) -> np.ndarray:
    """Scale a map to 0..1 and resize it to the whole image, which models see uncropped."""
    grid = np.nan_to_num(grid).astype(np.float32)
    low, high = limits or (grid.min(), grid.max())
    scaled = (grid - low) / (high - low or 1)
    return np.asarray(Image.fromarray(scaled).resize(size, Image.Resampling.BILINEAR)).clip(0, 1)


def overlay(image: Image.Image, grid: np.ndarray, limits: _Limits = None) -> Image.Image:
    """Draw a heat map over an image: blue where it is lowest, red where it is highest."""
    from matplotlib import colormaps

    heat = spread(grid, image.size, limits)
    colours = Image.fromarray(colormaps["turbo"](0.1 + 0.8 * heat, bytes=True)[..., :3])
    opacity = Image.fromarray((255 * (0.25 + 0.4 * heat)).astype(np.uint8))
    return Image.composite(colours, image, opacity)


def mark_point(picture: Image.Image, point: tuple[float, float]) -> Image.Image:
    """A ring around a point that is given in fractions of the width and the height."""
    centre = point[0] * picture.width, point[1] * picture.height
    radius, draw = max(3, max(picture.size) // 40), ImageDraw.Draw(picture)
    draw.circle(centre, radius + 1, outline="black", width=radius // 3 + 3)
    draw.circle(centre, radius, outline="white", width=radius // 3 + 1)
    return picture


def sheet(rows: Sequence[Sequence[tuple[str, Image.Image]]]) -> Image.Image:
    """Rows of pictures, each under its caption."""
    width, height = np.max([picture.size for row in rows for _, picture in row], axis=0).tolist()
    font = caption_font(max(11, min(width // 13, 40)))
    caption = round(1.5 * font.size)
    across, down = width + _GAP, height + caption + _GAP
    page = Image.new("RGB", (max(map(len, rows)) * across - _GAP, len(rows) * down - _GAP), "white")
    draw = ImageDraw.Draw(page)
    for row, cells in enumerate(rows):
        for column, (text, picture) in enumerate(cells):
            left, top = column * across, row * down
            text = shortened(text, font, width)
            draw.text((left + 1, top + caption // 2), text, "black", font, "lm")
            page.paste(picture, (left, top + caption))
    return page


def shortened(text: str, font: ImageFont.FreeTypeFont, width: int) -> str:
    text = "".join(c if c.isprintable() else "?" for c in text[:200])
    while len(text) > 1 and font.getlength(text) > width:
        text = f"{text[:-2]}…"
    return text


@cache
def caption_font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's own font, which has more alphabets than Pillow's."""
    from matplotlib import get_data_path

    return ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
