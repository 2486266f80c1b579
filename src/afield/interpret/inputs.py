"""The input images of `explain` and `restyle`, and the names of their output files."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from afield.data.images.preprocess import Preprocessing
from afield.data.images.read import UnreadableImageError, read_image
from afield.data.names import common_folder
from afield.errors import AfieldError, listing
from afield.inference.prediction import expand_images

log = logging.getLogger(__name__)

_KINDS = ("attention", "relation", "activation", "compared", "restyled")
_ENDINGS = tuple(f".{kind}.png" for kind in _KINDS)


@dataclass(frozen=True)
class InputImage:
    """An input image. `path` is None if it was given in memory."""

    image: Image.Image
    path: str | None
    stem: Path

    def target(self, kind: str) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{kind}.png")


class InputImages:
    """The input images, and a unique output name FOLDERS-STEM.KIND.png for each.

    FOLDERS tells the images apart, and clashing names are numbered. Outputs are not read as inputs.
    """

    def __init__(self, images: Any, out: Path, preprocessing: Preprocessing) -> None:
        self.out, self.preprocessing = out, preprocessing
        self.given = images
        self.sources = [each for each in expand_images(images) if not self._is_own(each)]

    def __iter__(self) -> Iterator[InputImage]:
        """The readable images, one at a time."""
        taken: set[str] = set()
        counts: dict[str, int] = {}
        files = [each.absolute().as_posix() for each in self.sources if isinstance(each, Path)]
        shared = len(common_folder(files)) if files else 0
        for source in self.sources:
            try:
                image = self.read(source)
            except UnreadableImageError as error:
                log.warning("%s It is skipped.", error)
                continue
            is_file = isinstance(source, Path)
            own = source.absolute().with_suffix("").as_posix()[shared:] if is_file else "image"
            stem = name = os.fsdecode(os.fsencode(re.sub(r"[/:]", "-", own).lstrip(".-"))[-180:])
            while name.casefold() in taken:
                counts[stem] = counts.get(stem, 1) + 1
                name = f"{stem}-{counts[stem]}"
            taken.add(name.casefold())
            yield InputImage(image, os.fspath(source) if is_file else None, self.out / name)
        if not taken:
            raise AfieldError(f"There is no readable image in {self._given_names()}.")

    def read(self, source: Any) -> Image.Image:
        """An image at its full size, in the model's intensity range and channels."""
        how = self.preprocessing
        return read_image(source, intensity=how.intensity, channels=how.channels)

    def _is_own(self, source: Any) -> bool:
        is_output = isinstance(source, Path) and source.name.endswith(_ENDINGS)
        return is_output and source.parent.resolve() == self.out.resolve()

    def _given_names(self) -> str:
        given = self.given if isinstance(self.given, list | tuple) else [self.given]
        paths: Iterable[Any] = (each for each in given if isinstance(each, str | os.PathLike))
        return listing(map(os.fspath, paths)) or "what was given"
