"""One image, decoded from tokens that were stylized in many ways, as in TFS-ViT's supplement."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from afield.interpret.decoder import PICTURE_SIDE, Decoder
from afield.interpret.overlay import sheet
from afield.interpret.tokens import TokenReader, Variant
from afield.seeds import stream

_CELL = PICTURE_SIDE
_MOST_RANDOM_BLOCKS = 4
_NAMES = {"all": "all", "random": "random half", "high": "top half"}


def style_sheet(
    reader: TokenReader,
    decode: Decoder,
    image: tuple[Image.Image, Tensor],
    partner: tuple[Image.Image, Tensor],
) -> Image.Image:
    """Draw the sheet. `image` and `partner` are each a picture and its model input."""
    rng = stream("restyle")
    counts = range(1, min(reader.depth, _MOST_RANDOM_BLOCKS) + 1) if reader.depth > 1 else ()
    drawn = [tuple(sorted(rng.permutation(reader.depth)[:count].tolist())) for count in counts]
    single = [(block,) for block in range(reader.depth)]

    def decoded(tokens: Tensor, block: int) -> Image.Image:
        return _picture(decode(tokens[None], block)[0])

    def row(block_sets: Sequence[tuple[int, ...]], select: str) -> list[tuple[str, Image.Image]]:
        variants = [Variant(blocks, select) for blocks in block_sets]
        tokens, marks = reader.stylized(image[1], partner[1], variants, rng)
        return [
            (
                f"{'+'.join(str(block + 1) for block in variant.blocks)}: {_NAMES[select]}",
                _marked(decoded(own, variant.blocks[-1]), [] if select == "all" else grids),
            )
            for variant, own, grids in zip(variants, tokens, marks, strict=True)
        ]

    size = _CELL, _CELL
    head = [("image", image[0].resize(size)), ("partner", partner[0].resize(size))]
    plain = [
        (f"{block + 1}: plain", decoded(tokens[0], block))
        for block, tokens in enumerate(reader.plain(image[1]))
    ]
    rows = [row(sets, select) for sets in (single, drawn) if sets for select in reader.selections]
    return sheet([head, plain, *rows])


def _picture(pixels: Tensor) -> Image.Image:
    array = (255 * pixels.clamp(0, 1)).round().byte().permute(1, 2, 0).cpu().numpy()
    return Image.fromarray(array).resize((_CELL, _CELL), Image.Resampling.BICUBIC)


def _marked(picture: Image.Image, grids: Sequence[np.ndarray]) -> Image.Image:
    """A dot on each token that was stylized, the stronger the more blocks chose it."""
    draw = ImageDraw.Draw(picture, "RGBA")
    for grid in grids:
        step = _CELL / len(grid)
        for row, column in np.argwhere(grid):
            centre = (column + 0.5) * step, (row + 0.5) * step
            draw.circle(centre, min(1.2, step / 9), fill=(255, 0, 200, 90 + 140 // len(grids)))
    return picture
