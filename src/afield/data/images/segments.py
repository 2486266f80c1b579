"""Rectangles of a TIFF page, decoded from only the tiles or strips that they touch."""

import math
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np

MAX_SEGMENT_BYTES = 2**28
# A strip spans the image, so a row of tiles needs all its strips again for each tile.
_CACHE_BYTES = {"tiles": 2**26, "strips": 2**28}


class Box(NamedTuple):
    """A rectangle in an image's own pixels. `right` and `bottom` are just outside it."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top

    def fitted(self, longest: int) -> tuple[int, int]:
        """Its size, scaled so that the longer side is `longest`."""
        width, height = (max(1, round(side * longest / max(self.size))) for side in self.size)
        return width, height


def is_raw(page: Any) -> bool:
    """Whether a row can be read straight from the file, however large its strip is."""
    is_plain = page.compression == page.predictor == page.fillorder == 1
    return is_plain and not page.is_tiled and page.bitspersample == 8 * page.dtype.itemsize


def segment_bytes(page: Any) -> int:
    """The least that has to be decoded at once."""
    return (1 if is_raw(page) else math.prod(page.chunks)) * page.dtype.itemsize


class PageReader:
    """Reads a `tifffile` page. `fill` stands in for tiles that a sparse file leaves out."""

    def __init__(self, page: Any, file: BinaryIO, fill: float, share: int = 1) -> None:
        self._page, self._file, self._fill = page, file, fill
        self._format = key = page.keyframe
        self._planes, _, self.height, self.width, self._samples = key.shaped
        self._rows = key.tilelength if key.is_tiled else min(key.rowsperstrip, self.height)
        self._columns = key.tilewidth if key.is_tiled else self.width
        self._down = -(-self.height // self._rows)
        self._across = -(-self.width // self._columns)
        self._is_raw = is_raw(key)
        room = _CACHE_BYTES["tiles" if key.is_tiled else "strips"] // share
        self._segment = lru_cache(max(self._planes, room // segment_bytes(key)))(self._decode)

    def close(self) -> None:
        self._segment.cache_clear()

    def read(self, box: Box) -> np.ndarray:
        """Height × width × channels, in the file's own type."""
        shape = (*box.size[::-1], self._planes, self._samples)
        result = np.empty(shape, self._format.dtype)
        for plane in range(self._planes):
            (self._copy_rows if self._is_raw else self._copy)(box, plane, result[:, :, plane])
        return result.reshape(*shape[:2], -1)

    def _copy(self, box: Box, plane: int, result: np.ndarray) -> None:
        for row in range(box.top // self._rows, -(-box.bottom // self._rows)):
            y = row * self._rows
            top, bottom = max(box.top, y), min(box.bottom, y + self._rows)
            for column in range(box.left // self._columns, -(-box.right // self._columns)):
                x = column * self._columns
                left, right = max(box.left, x), min(box.right, x + self._columns)
                found = self._segment((plane * self._down + row) * self._across + column)
                result[top - box.top : bottom - box.top, left - box.left : right - box.left] = (
                    self._fill
                    if found is None
                    else found[top - y : bottom - y, left - x : right - x]
                )

    def _copy_rows(self, box: Box, plane: int, result: np.ndarray) -> None:
        kind = self._format.dtype.newbyteorder(self._page.parent.byteorder)
        step = self._samples * kind.itemsize
        for y, row in enumerate(result, box.top):
            strip, within = divmod(y, self._rows)
            index = plane * self._down + strip
            if not self._page.databytecounts[index]:
                row[:] = self._fill
                continue
            offset = self._page.dataoffsets[index] + (within * self.width + box.left) * step
            row[:] = np.frombuffer(self._bytes(offset, len(row) * step), kind).reshape(row.shape)

    def _decode(self, index: int) -> np.ndarray | None:
        count = self._page.databytecounts[index]
        if not count:
            return None
        if count > 2 * MAX_SEGMENT_BYTES:
            raise ValueError("it is damaged: the size of one of its tiles is impossible")
        data = self._bytes(self._page.dataoffsets[index], count)
        tables = {"jpegtables": self._page.jpegtables, "jpegheader": self._format.jpegheader}
        return self._format.decode(data, index, **tables)[0][0]

    def _bytes(self, offset: int, count: int) -> bytes:
        self._file.seek(offset)
        data = self._file.read(count)
        if len(data) < count:
            raise ValueError("the file is cut short; copy it again")
        return data
