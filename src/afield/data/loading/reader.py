"""Reading the pixels of catalogued images."""

import logging

import numpy as np
from PIL import Image

from afield.data.catalogue import Catalogue
from afield.data.images.cache import DecodedImages
from afield.data.images.preprocess import Preprocessing, resize
from afield.data.images.read import UnreadableImageError
from afield.data.stores import FileStore
from afield.errors import AfieldError

log = logging.getLogger(__name__)


class CatalogueReader:
    """Pixels of catalogued images. It keeps count of those that prove unreadable only now."""

    def __init__(
        self,
        catalogue: Catalogue,
        preprocessing: Preprocessing,
        max_unreadable: float,
        cache_gb: float = 0,
    ) -> None:
        self.catalogue, self.preprocessing = catalogue, preprocessing
        self.max_unreadable = max_unreadable
        self.unreadable: set[str] = set()
        # A user's data set may give another image each time.
        self._decoded = DecodedImages(int(cache_gb * 1e9) if self.thread_safe else 0)

    @property
    def thread_safe(self) -> bool:
        """Nothing is known of a user's data set, so it is read from one thread."""
        return isinstance(self.catalogue.store, FileStore)

    def plain(self, index: int) -> np.ndarray:
        return np.asarray(resize(self._read(index), self.preprocessing.size))

    def square(self, index: int, side: int) -> tuple[np.ndarray, float]:
        """The image resized to side × side, and its width over its height before."""
        image = self._read(index)
        return np.asarray(resize(image, side)), image.width / image.height

    def skip(self, index: int, error: UnreadableImageError) -> None:
        """Name an unreadable image once, and stop if there are too many."""
        name = self.catalogue.name(index)
        if name not in self.unreadable:
            self.unreadable.add(name)
            log.warning("%s It is skipped.", error)
        if len(self.unreadable) > self.max_unreadable * len(self.catalogue):
            raise AfieldError(
                f"{len(self.unreadable):,} images have proved unreadable, more than the "
                f"{100 * self.max_unreadable:g}% that data.max_unreadable allows. {error} "
                "`afield check` lists them all; replace or remove them."
            )

    def stop_keeping(self) -> None:
        """For images that will be read only once."""
        self._decoded.close_to_new()

    def _read(self, index: int) -> Image.Image:
        catalogue = self.catalogue
        return self._decoded.read(
            index, lambda: self.preprocessing.read(catalogue.source(index), catalogue.name(index))
        )
