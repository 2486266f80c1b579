"""The demo's data: the handwritten digits that scikit-learn ships, rendered in five styles.

The digits are the test part of UCI's "Optical Recognition of Handwritten Digits" (Alpaydin and
Kaynak, 1998; CC BY 4.0). The held-out style has digits of its own, and the new site has the same.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from afield.files import atomic_path
from afield.seeds import stream

HELD_OUT_STYLE = "pencil"
_SIZE = 32
# The colours of paper and ink, and the paper's grain.
_STYLES = {
    "ink": ((250, 250, 245), (20, 20, 60), 3),
    "marker": ((250, 225, 120), (170, 20, 30), 6),
    "blueprint": ((170, 205, 240), (10, 50, 130), 10),
    HELD_OUT_STYLE: ((190, 180, 165), (80, 80, 85), 14),
}
_NEW_SITE = (70, 105, 80), (10, 20, 15), 4


def write_digit_styles(folder: Path) -> Path:
    """Write the images that `folder` lacks, as style/digit/number.png."""
    for number, strokes, digit, style in _digits():
        path = folder / style / str(digit) / f"{number:04d}.png"
        _write(path, strokes, _STYLES[style], stream("digit", number))
    return folder


def write_new_site(folder: Path) -> dict[Path, str]:
    """Write a dim site's images, with no label in their paths, and return the digit of each."""
    truth = {}
    for number, strokes, digit, style in _digits():
        if style == HELD_OUT_STYLE:
            truth[path := folder / f"{number:04d}.png"] = str(digit)
            _write(path, strokes, _NEW_SITE, stream("site", number))
    return truth


def _digits() -> Iterator[tuple[int, np.ndarray, int, str]]:
    """Each image's number, strokes, digit and style."""
    from sklearn.datasets import load_digits

    digits, names = load_digits(), list(_STYLES)
    for number, place in enumerate(stream("digit styles").permutation(len(digits.images))):
        yield number, digits.images[number], digits.target[number], names[place % len(names)]


def _write(path: Path, strokes: np.ndarray, style: tuple, rng: np.random.Generator) -> None:
    if path.exists():
        return
    paper, ink, grain = style
    small = Image.fromarray((strokes / 16).astype(np.float32))
    cover = np.asarray(small.resize((_SIZE, _SIZE), Image.Resampling.BICUBIC)).clip(0, 1)[..., None]
    pixels = (1 - cover) * paper + cover * ink + rng.normal(0, grain, (_SIZE, _SIZE, 1))
    with atomic_path(path) as partial:
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(partial, "PNG")
