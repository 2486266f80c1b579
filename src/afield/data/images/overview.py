"""A slide or large raster, small enough to show, compare or classify whole."""

import hashlib
import math
import os
from contextlib import suppress
from pathlib import Path

from PIL import Image

from afield.data.images.segments import Box
from afield.data.images.slides import LARGE_PIXELS, Slide
from afield.errors import AfieldError
from afield.files import atomic_path, file_state
from afield.home import cache_folder, private_cache_folder

OVERVIEW_PIXELS = 2048**2
MAX_SCANNED_PIXELS = 4 * 10**9
_FOLDER, _CACHE_BYTES = "overviews-1", 2 * 10**9


def overviews_folder() -> Path:
    return cache_folder() / _FOLDER


def overview(slide: Slide, min_size: int) -> Image.Image:
    """With sides of at least `min_size`, as far as `OVERVIEW_PIXELS` allow.

    Without a pyramid that takes a pass over all the pixels, so the result is cached.
    """
    whole = Box(0, 0, *slide.size)
    most = min(1, math.sqrt(OVERVIEW_PIXELS / math.prod(slide.size)))

    def size_at(scale: float) -> tuple[int, int]:
        return math.ceil(slide.size[0] * scale), math.ceil(slide.size[1] * scale)

    scale = min(most, min_size / min(slide.size))
    if (scanned := slide.pixels_read(1 / scale)) <= LARGE_PIXELS:
        return slide.read(whole, size_at(scale))
    if scanned > MAX_SCANNED_PIXELS:
        raise ValueError(
            f"its {slide.size[0]} x {slide.size[1]} pixels are over the limit of "
            f"{MAX_SCANNED_PIXELS // 10**9} billion for a TIFF without a pyramid; add one, as "
            "`vips tiffsave --tile --pyramid` does"
        )
    path, image = _cache_path(slide), None
    if path:
        with suppress(OSError, SyntaxError), Image.open(path, formats=["PNG"]) as stored:
            image = stored.convert("RGB")
    if image is None:
        image = slide.read(whole, size_at(most))
        if path:
            _keep(path, image)
    return image.resize(size_at(scale), Image.Resampling.BILINEAR)


def _cache_path(slide: Slide) -> Path | None:
    with suppress(OSError):  # Bytes in memory have no file.
        about = repr((file_state(os.fstat(slide.file.fileno())), slide.reading))
        return overviews_folder() / f"{hashlib.sha256(about.encode()).hexdigest()[:32]}.png"
    return None


def _keep(path: Path, image: Image.Image) -> None:
    with suppress(OSError, AfieldError):  # Without room for it, it is made again.
        folder = private_cache_folder(_FOLDER)
        with atomic_path(path) as partial:
            image.save(partial, "PNG", compress_level=1)
        used = 0
        for each in sorted(folder.glob("*.png"), key=os.path.getmtime, reverse=True):
            if (used := used + each.stat().st_size) > _CACHE_BYTES:
                each.unlink()
