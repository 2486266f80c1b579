"""The demo's data: the handwritten digits that scikit-learn ships, rendered in four styles.

The digits are the test part of UCI's "Optical Recognition of Handwritten Digits" (Alpaydin and
Kaynak, 1998; CC BY 4.0). Each is used in one style only, so the held-out style has new digits too.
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
                _render(strokes, style, stream("digit", number)).save(partial, "PNG")
    return folder


def _render(strokes: np.ndarray, style: str, rng: np.random.Generator) -> Image.Image:
    paper, ink, grain = _STYLES[style]
    small = Image.fromarray((strokes / 16).astype(np.float32))
    cover = np.asarray(small.resize((_SIZE, _SIZE), Image.Resampling.BICUBIC)).clip(0, 1)[..., None]
    pixels = (1 - cover) * paper + cover * ink + rng.normal(0, grain, (_SIZE, _SIZE, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
