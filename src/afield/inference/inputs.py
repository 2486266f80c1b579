"""What `predict` takes as images, as a stream."""

from collections.abc import Iterable, Iterator
from typing import Any

from afield.data.images.video import FRAME_COLUMNS, is_video
from afield.data.readers.listing import Listing
from afield.data.readers.unlabelled import list_images
from afield.data.readers.unlabelled import read_tables as read_manifests

__all__ = ["carried_columns", "expand_images", "list_images", "read_manifests"]


def expand_images(images: Any) -> Iterator[Any]:
    """Each image of what `predict` takes. Files come as paths."""
    return (each.image for each in list_images(images))


def carried_columns(images: Iterable[Any]) -> list[str]:
    """The columns of the videos, and of all the manifests that `read_manifests` has read."""
    rows = [each.entries[0].row or () for each in images if isinstance(each, Listing)]
    rows += [FRAME_COLUMNS for each in images if is_video(each)]
    return list(dict.fromkeys(name for row in rows for name in row))
