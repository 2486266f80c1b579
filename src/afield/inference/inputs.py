"""What `predict` takes as images: files, folders, tables and pixels in memory."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from PIL import Image

from afield.data.readers.walk import find_images
from afield.errors import AfieldError


class Listed(NamedTuple):
    """An image, and its row if a table listed it. A file comes as a path."""

    image: Any
    columns: Mapping[str, Any] | None = None


def expand_images(images: Any) -> Iterator[Any]:
    """Each image of what `predict` takes. Files come as paths."""
    return (each.image for each in list_images(images))


def list_images(images: Any) -> Iterator[Listed]:
    """`expand_images`, with the rows of tables."""
    if _is_one(images):
        images = [images]
    if not isinstance(images, Iterable):
        raise AfieldError(f"Expected images or their paths, not {type(images).__name__}.")
    return chain.from_iterable(map(_listed_by, images))


def _is_one(images: Any) -> bool:
    if isinstance(images, str | bytes | os.PathLike | Image.Image):
        return True
    # An array of one dimension is a column of paths or images.
    return getattr(images, "ndim", 4) in (0, 2, 3) or hasattr(images, "read")


def _listed_by(item: Any) -> Iterable[Listed]:
    if not isinstance(item, str | os.PathLike):
        return [Listed(item)]
    return map(Listed, find_images([item]))
