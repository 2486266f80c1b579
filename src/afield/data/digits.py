"""The demo's data: the handwritten digits that scikit-learn ships, rendered in five styles.

The digits are the test part of UCI's "Optical Recognition of Handwritten Digits" (Alpaydin and
Kaynak, 1998; CC BY 4.0). The held-out style has digits of its own, and the new site has the same.
"""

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
    from sklearn.datasets import load_digits

    digits = load_digits()
    styles = stream("digit styles").permutation(len(digits.images)) % len(_STYLES)
    for number, (strokes, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        style = list(_STYLES)[styles[number]]
        path = folder / style / str(digit) / f"{number:04d}.png"
        if not path.exists():
            with atomic_path(path) as partial:
                _render(strokes, _STYLES[style], stream("digit", number)).save(partial, "PNG")
    return folder


def write_new_site(folder: Path) -> dict[Path, str]:
    """Write a dim site's images, with no label in their paths, and return the digit of each."""
    from sklearn.datasets import load_digits

    digits, truth = load_digits(), {}
    styles = stream("digit styles").permutation(len(digits.images)) % len(_STYLES)
    for number in np.flatnonzero(styles == list(_STYLES).index(HELD_OUT_STYLE)).tolist():
        path = folder / f"{number:04d}.png"
        truth[path] = str(digits.target[number])
        if not path.exists():
            with atomic_path(path) as partial:
                _render(digits.images[number], _NEW_SITE, stream("site", number)).save(
                    partial, "PNG"
                )
    return truth


def _render(strokes: np.ndarray, style: tuple, rng: np.random.Generator) -> Image.Image:
    paper, ink, grain = style
    small = Image.fromarray((strokes / 16).astype(np.float32))
    cover = np.asarray(small.resize((_SIZE, _SIZE), Image.Resampling.BICUBIC)).clip(0, 1)[..., None]
    pixels = (1 - cover) * paper + cover * ink + rng.normal(0, grain, (_SIZE, _SIZE, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
