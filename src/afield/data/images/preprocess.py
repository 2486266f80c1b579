"""From an image to the pixels that a model takes outside training."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from afield.config.sizes import ImageSize, width_height
from afield.data.images.channels import Channels
from afield.data.images.intensity import DEFAULT_INTENSITY
from afield.data.images.read import read_image

_LARGE_FRAME = 800 * 600
_STRIP = 8  # Rows of the result whose inputs stay in the cache together.
_MOST_SHRINK = 32  # Beyond this, weights out of 256 are too coarse.


@dataclass(frozen=True)
class Preprocessing:
    """From anything that `read_image` takes to height × width × 3 bytes."""

    size: ImageSize
    intensity: str = DEFAULT_INTENSITY
    channels: Channels = ()

    def __call__(self, source: Any, name: str | None = None) -> np.ndarray:
        return np.asarray(resize(self.read(self._shrunk(source), name), self.size))

    def resized(self, image: Image.Image, source: Any) -> np.ndarray:
        """The same as a call with `source`, for a caller that has `read` it as `image`."""
        if (smaller := self._shrunk(source)) is not source:
            image = self.read(smaller)
        return np.asarray(resize(image, self.size))

    def _shrunk(self, source: Any) -> Any:
        """A camera's frame is made smaller at once, since reading would copy it."""
        _, height = width_height(self.size)
        if self.channels:
            return source
        if _is_large_array(source) and len(source) <= _MOST_SHRINK * height:
            return _with_height(np.atleast_3d(source), height)
        if _is_large_picture(source):
            # By the factor at which it would be decoded if it were a JPEG file.
            for factor in (8, 4, 2):
                if min(source.size) >= factor * self.decode_size:
                    return source.reduce(factor)
        return source

    def read(self, source: Any, name: str | None = None) -> Image.Image:
        """The decoded image, before it is resized."""
        return read_image(
            source,
            intensity=self.intensity,
            min_size=self.decode_size,
            name=name,
            channels=self.channels,
        )

    @property
    def decode_size(self) -> int:
        """Large photos may be decoded this small, which leaves room for a crop."""
        return 2 * max(width_height(self.size))


def _is_large_array(source: Any) -> bool:
    """Whether it is a large array of grey or RGB bytes, which needs no decoding."""
    if type(source) is not np.ndarray or source.dtype != np.uint8 or source.ndim < 2:
        return False
    height, width, *channels = source.shape
    return channels in ([], [1], [3]) and height * width > _LARGE_FRAME


def _is_large_picture(source: Any) -> bool:
    """Whether it is a large PIL image that was made in memory, and that reading would not change.

    One that was opened from a file gives that file's pixels.
    """
    return (
        type(source) is Image.Image
        and source.mode in ("RGB", "L")
        and source.width * source.height > _LARGE_FRAME
        and not source.has_transparency_data
        and source.getexif().get(ExifTags.Base.Orientation, 1) == 1
    )


def _with_height(frame: np.ndarray, height: int) -> Image.Image:
    """The vertical half of `resize`, to rounding. Pillow would copy the frame twice first."""
    if is_reversed := frame.strides[2] < 0:  # A view of OpenCV's BGR, which is slow to read.
        frame = frame[..., ::-1]
    rows = frame.reshape(len(frame), -1)
    result, taps = np.empty((height, rows.shape[1]), np.uint8), _triangle_filter(len(rows), height)
    strips = [taps[top : top + _STRIP] for top in range(0, height, _STRIP)]
    # Made once, since fresh memory for each strip can take longer than the sums.
    wide = np.empty((max(each[-1][1] - each[0][0] for each in strips), rows.shape[1]), np.uint16)
    totals = np.empty((_STRIP, rows.shape[1]), np.uint16)
    for top, strip in zip(range(0, height, _STRIP), strips, strict=True):
        first, last, sums = strip[0][0], strip[-1][1], totals[: len(strip)]
        wide[: last - first] = rows[first:last]
        for row, (start, stop, weights) in zip(sums, strip, strict=True):
            # A matrix product would start threads that compete with the model's.
            np.einsum("k,kx->x", weights, wide[start - first : stop - first], out=row)
        sums += 128
        np.right_shift(sums, 8, out=result[top : top + _STRIP], casting="unsafe")
    result = result.reshape(height, *frame.shape[1:])
    image = Image.fromarray(result if frame.shape[2] == 3 else result[..., 0])
    return Image.merge(image.mode, image.split()[::-1]) if is_reversed else image


@lru_cache(maxsize=16)
def _triangle_filter(before: int, after: int) -> list[tuple[int, int, np.ndarray]]:
    """For each row of the result, the rows that it averages and their weights out of 256."""
    scale, taps = before / after, []
    reach = max(scale, 1)
    for centre in (np.arange(after) + 0.5) * scale:
        start, stop = max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), before)
        weights = (1 - np.abs(np.arange(start, stop) + 0.5 - centre) / reach).clip(0)
        # Rounding the running sum keeps the errors from adding up.
        running = np.rint(256 * weights.cumsum() / weights.sum())
        taps.append((start, stop, np.diff(running, prepend=0).astype(np.uint16)))
    return taps


def resize(image: Image.Image, size: ImageSize) -> Image.Image:
    """The whole image, squeezed to `size`. Everything but training sees images this way."""
    return image.resize(width_height(size), Image.Resampling.BILINEAR)
