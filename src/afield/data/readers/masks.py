"""Finding the segmentation masks among a folder's images."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from afield.data.images.read import UnreadableImageError, read_image
from afield.data.names import is_image_folder
from afield.data.readers.tree import Folder

_WORDS = r"masks?|seg[sm]?|segmentations?|gt|ground[\W_]?truths?|labels?|annotations?|trimaps?"
_MASK_FOLDER = re.compile(rf"(?<![a-z])({_WORDS})(class|object)?(?![a-z])", re.IGNORECASE)
_ONLY_MASK_FOLDER = re.compile(_WORDS, re.IGNORECASE)
_MASK_MARK = re.compile(
    rf"[ _.-]+({_WORDS}|lesion|tumou?r|superpixels)[\W_]*\d{{0,2}}$|^({_WORDS})[ _.-]+",
    re.IGNORECASE,
)
_SAMPLE = 5


def is_named_as_mask(folders: Iterable[str]) -> bool:
    """Whether one of these folders has a name that masks are kept under."""
    return any(map(_MASK_FOLDER.search, folders))


def without_mask_mark(stem: str) -> str:
    """`a` for `a_mask` or `a_label2`."""
    return _MASK_MARK.sub("", stem)


def find_masks(root: Path, tree: Folder) -> set[str]:
    """The paths, as `Folder.paths` gives them, of masks in their own folders or beside images."""
    masks: set[str] = set()
    stack = [tree]
    while stack:
        folder = stack.pop()
        masks.update(_masks_beside_images(root, folder))
        for child in folder.children:
            if _is_mask_folder(root, folder, child):
                masks.update(child.paths())
            else:
                stack.append(child)
    return masks if len(masks) < tree.total else set()


def _is_mask_folder(root: Path, parent: Folder, folder: Folder) -> bool:
    """A name is not enough: `mask` and `no_mask` are also classes of faces."""
    if not _MASK_FOLDER.search(folder.name):
        return False
    is_plainly_named = bool(_ONLY_MASK_FOLDER.fullmatch(folder.name))
    if is_plainly_named and any(is_image_folder(other.name) for other in parent.children):
        return True
    return _look_like_masks(root, folder.paths()) and not _look_like_masks(
        root, _other_images(parent, folder)
    )


def _other_images(parent: Folder, folder: Folder) -> Iterator[str]:
    yield from (parent.prefix + name for name in parent.images)
    for other in parent.children:
        if other is not folder and not _MASK_FOLDER.search(other.name):
            yield from other.paths()


def _masks_beside_images(root: Path, folder: Folder) -> list[str]:
    """Files such as `a_mask.png` beside `a.jpg`, and `a.png` beside it if it looks like a mask."""
    stems = [name.rpartition(".")[0] or name for name in folder.images]
    known, marked, namesakes = set(stems), [], []
    if len(known) < len(stems):
        files = list(zip(folder.images, stems, strict=True))
        photos = {stem for name, stem in files if not name.lower().endswith(".png")}
        namesakes = [
            folder.prefix + n for n, s in files if s in photos and n.lower() == f"{s.lower()}.png"
        ]
    if _MASK_FOLDER.search(text := " ".join(stems)) or re.search("lesion|tumo|superp", text, re.I):
        marked = [
            folder.prefix + name
            for name, stem in zip(folder.images, stems, strict=True)
            if (plain := without_mask_mark(stem)) != stem and plain in known
        ]
    return marked + (namesakes if _look_like_masks(root, namesakes) else [])


def _look_like_masks(root: Path, paths: Iterable[str]) -> bool:
    """Whether the first few images are flat regions of a few values, JPEG's ringing aside."""
    verdicts = []
    for path in islice(paths, _SAMPLE):
        try:
            grey = np.asarray(read_image(root / path, min_size=256).convert("L"))
        except UnreadableImageError:
            continue
        counts = np.sort(np.bincount(grey.ravel(), minlength=256))
        is_black_and_white = ((grey < 24) | (grey > 231)).mean() >= 0.95
        verdicts.append(is_black_and_white or counts[-8:].sum() >= 0.99 * grey.size)
    return bool(verdicts) and all(verdicts)
