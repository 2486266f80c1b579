"""Finding the image that each mask or file of boxes describes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from posixpath import splitext

from afield.data.names import SEVERAL
from afield.data.readers.annotations import Region, read_sidecar, yolo_names
from afield.data.readers.masks import is_named_as_mask, without_mask_mark
from afield.data.readers.tree import Folder
from afield.errors import AfieldError

BACKGROUND = "background"
_KIND_OF_FILE = re.compile(r"(anns?|box(es)?|xmls?|txts?|jsons?|yolo|voc|coco)", re.IGNORECASE)


class ImageFinder:
    """Matches by the name's stem, and among namesakes by the folders that the paths share."""

    def __init__(self, images: Iterable[str]) -> None:
        self._by_stem: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
        for image in images:
            *folders, name = image.split("/")
            self._by_stem[splitext(name)[0]].append((image, set(folders)))

    def __call__(self, path: str) -> str | None:
        """The one image that the file at `path` is named after, if there is one."""
        *folders, name = path.replace("\\", "/").split("/")
        stem = splitext(name)[0]
        namesakes = self._by_stem.get(stem) or self._by_stem.get(without_mask_mark(stem), [])
        # MVTec's ground_truth/crack/000_mask.png is of test/crack/000.png, not train/good/000.png.
        telling = {
            each
            for each in folders
            if not (is_named_as_mask([each]) or _KIND_OF_FILE.fullmatch(each) or each in "..")
        }
        fitting = [each for each in namesakes if telling <= each[1]]
        beside = [each for each in fitting if each[1] == set(folders)] or fitting
        return beside[0][0] if len(beside) == 1 else None


def sidecar_regions(
    root: Path, tree: Folder, finder: ImageFinder, wanted: set[str] | None = None
) -> Iterator[tuple[str, str, list[Region] | None]]:
    """The images, of those `wanted`, with each file of their name and any boxes that it holds."""
    others = list(tree.other_paths())
    found = [(image, path) for path in others if (image := finder(path))]
    names = yolo_names(root, others) if any(path.endswith(".txt") for _, path in found) else []
    for image, path in found:
        if wanted is None or image in wanted:
            yield image, path, read_sidecar(root / path, names)


def labels_from_boxes(root: Path, tree: Folder) -> dict[str, str] | None:
    """Each image's label: the classes of its boxes, or `BACKGROUND`. None if no image has any."""
    classes: dict[str, set[str]] = {path: set() for path in tree.paths()}
    suffixes, unread = set(), []
    for image, path, regions in sidecar_regions(root, tree, ImageFinder(classes)):
        if regions is None:
            unread.append(path)
        elif regions:
            suffixes.add(splitext(path)[1])
            classes[image].update(region.label or "object" for region in regions)
    if not suffixes:
        return None
    # Its image would pass for one with nothing in it.
    if damaged := next((path for path in unread if splitext(path)[1] in suffixes), None):
        raise AfieldError(f"{root / damaged} does not hold boxes as the others do. Correct it.")
    return {image: SEVERAL.join(sorted(names)) or BACKGROUND for image, names in classes.items()}
