"""The input images of `explain` and `restyle`, and the names of their output files."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from afield.data.images.preprocess import Preprocessing
from afield.data.images.raster import stated_geometry
from afield.data.images.read import LARGEST, UnreadableImageError, read_image
from afield.data.names import common_folder
from afield.data.readers.unlabelled import list_images
from afield.errors import AfieldError, listing
from afield.storage.outputs import OutputFile

log = logging.getLogger(__name__)

_KINDS = ("attention", "relation", "activation", "anomaly", "tiles", "compared", "restyled")
_ENDINGS = tuple(f".{kind}.png" for kind in _KINDS)


@dataclass(frozen=True)
class InputImage:
    """An input image. `path` is None if it was given in memory.

    Of a slide, `image` is an overview, and `size` is the slide's own.
    """

    image: Image.Image
    path: str | None
    stem: Path
    overwrite: bool
    size: tuple[int, int]

    def save(self, kind: str, picture: Image.Image) -> Path:
        output = _output(self.stem, kind, self.overwrite)
        with output.writing() as partial:
            picture.save(partial, "PNG")
        return output.path


def _output(stem: Path, kind: str, overwrite: bool, inputs: Iterable[Any] = ()) -> OutputFile:
    return OutputFile(f"{stem}.{kind}.png", "a picture", inputs=inputs, overwrite=overwrite)


class InputImages:
    """The input images, and a unique output name FOLDERS-STEM.KIND.png for each.

    FOLDERS tells the images apart, and clashing names are numbered. Outputs are not read as inputs.
    """

    def __init__(self, images: Any, out: Path, how: Preprocessing, overwrite: bool) -> None:
        self.given, self.out, self.preprocessing, self.overwrite = images, out, how, overwrite
        self.sources = [each.image for each in list_images(images) if not self._is_own(each.image)]
        self._stems = [out / name for name in self._names()]

    def require_free(self, kinds: Sequence[str], *inputs: Any) -> None:
        """Refuse now if a picture of these kinds could not be saved later."""
        for stem in self._stems:
            for kind in kinds:
                _output(stem, kind, self.overwrite, inputs)

    def __iter__(self) -> Iterator[InputImage]:
        """The readable images, one at a time."""
        image = None
        for source, stem in zip(self.sources, self._stems, strict=True):
            try:
                image = self.read(source)
            except UnreadableImageError as error:
                log.warning("%s It is skipped.", error)
                continue
            path = os.fspath(source) if isinstance(source, Path) else None
            stated = stated_geometry(source)[0] if path and Path(path).is_file() else image.size
            size = stated if max(stated) > max(image.size) else image.size
            yield InputImage(image, path, stem, self.overwrite, size)
        if image is None:
            raise AfieldError(f"There is no readable image in {self._given_names()}.")

    def _names(self) -> Iterator[str]:
        taken: set[str] = set()
        counts: dict[str, int] = {}
        files = [each.absolute().as_posix() for each in self.sources if isinstance(each, Path)]
        shared = len(common_folder(files)) if files else 0
        for source in self.sources:
            is_file = isinstance(source, Path)
            own = source.absolute().with_suffix("").as_posix()[shared:] if is_file else "image"
            own = re.sub(r"[/:]", "-", own).lstrip(".-") or "image"
            stem = name = os.fsdecode(os.fsencode(own)[-180:])
            while name.casefold() in taken:
                counts[stem] = counts.get(stem, 1) + 1
                name = f"{stem}-{counts[stem]}"
            taken.add(name.casefold())
            yield name

    def read(self, source: Any) -> Image.Image:
        """An image at its full size, in the model's intensity range and channels."""
        how = self.preprocessing
        return read_image(source, intensity=how.intensity, channels=how.channels, min_size=LARGEST)

    def _is_own(self, source: Any) -> bool:
        is_output = isinstance(source, Path) and source.name.endswith(_ENDINGS)
        return is_output and source.parent.resolve() == self.out.resolve()

    def _given_names(self) -> str:
        given = self.given if isinstance(self.given, list | tuple) else [self.given]
        paths: Iterable[Any] = (each for each in given if isinstance(each, str | os.PathLike))
        return listing(map(os.fspath, paths)) or "what was given"
