"""The boxes and masks that a data set has for its images, and the tiles that they fall in."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from posixpath import basename, splitext
from typing import Any

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.readers.annotation_files import ImageFinder, sidecar_regions
from afield.data.readers.annotations import Region, read_coco, read_mask
from afield.data.readers.masks import find_masks
from afield.data.readers.tree import read_tree
from afield.data.stores import FileStore

__all__ = ["Region", "coverage", "regions_of"]


def regions_of(
    catalogue: Catalogue, indices: Iterable[int], data: Any = None
) -> dict[int, list[Region]]:
    """The regions of those images that have any. The others' masks and files of boxes stay unread.

    They are looked for in the data's folder. `data` is DATA, since a manifest may lie elsewhere.
    """
    if not isinstance(catalogue.store, FileStore):
        return {}
    root = Path(catalogue.store.root).absolute()
    manifests = [Path(data)] if isinstance(data, str | os.PathLike) and Path(data).is_file() else []
    if manifests and (folder := manifests[0].absolute().parent) in root.parents:
        root = folder
    paths = [
        Path(os.path.relpath(catalogue.name(index), root)).as_posix()
        for index in range(len(catalogue))
    ]
    wanted = {paths[index]: int(index) for index in indices}
    found: dict[int, list[Region]] = defaultdict(list)
    for image, regions in _annotations(root, set(paths), set(wanted), manifests):
        if image in wanted:
            found[wanted[image]] += regions
    return {index: regions for index, regions in found.items() if regions}


def _annotations(
    root: Path, images: set[str], wanted: set[str], manifests: list[Path]
) -> Iterator[tuple[str | None, list[Region]]]:
    tree, finder = read_tree(root, lambda problem: None), ImageFinder(sorted(images))
    for mask in sorted(find_masks(root, tree) - images):
        if (image := finder(mask)) in wanted:
            yield image, read_mask(root / mask)
    for image, _, boxes in sidecar_regions(root, tree, finder, wanted):
        yield image, boxes or []
    stems = {splitext(basename(image))[0] for image in images}
    documents = {(root / name).resolve(): name for name in tree.other_paths()}
    documents = {each.resolve(): each.name for each in manifests} | documents
    for path, name in documents.items():
        if path.suffix.lower() == ".json" and path.stem not in stems and path.is_file():
            for file, regions in read_coco(path):
                beside = name.removesuffix(basename(name)) + file
                yield (
                    next((x for x in (beside, file) if x in images), None) or finder(file),
                    regions,
                )


def coverage(
    regions: Sequence[Region], boxes: Sequence[Sequence[int]], size: tuple[int, int]
) -> np.ndarray:
    """Tiles × regions: the fraction of each region that lies in each box of an image of `size`."""
    edges = np.reshape(boxes, (-1, 4)) / np.tile(size, 2)
    result = np.zeros((len(edges), len(regions)))
    for column, (_, box, mask) in zip(result.T, regions, strict=True):
        mask = np.ones((1, 1)) if mask is None else mask
        low, extent = np.array(box[:2]), np.maximum(np.subtract(box[2:], box[:2]), 1e-9)
        low = np.minimum(low, 1 - extent)
        # The edges of each tile, in the mask's cells.
        places = ((edges - np.tile(low, 2)) / np.tile(extent, 2)).clip(0, 1)
        left, top, right, bottom = (places * np.tile(mask.shape[::-1], 2)).T
        touched = np.flatnonzero((right > left) & (bottom > top))
        for tile in touched:
            down, rows = _shares(top[tile], bottom[tile])
            across, columns = _shares(left[tile], right[tile])
            column[tile] = down @ mask[rows, columns] @ across
        column /= mask.sum()
    return result


def _shares(start: float, stop: float) -> tuple[np.ndarray, slice]:
    """How much of each cell lies between `start` and `stop`, and which cells those are."""
    cells = np.arange(int(start), int(np.ceil(stop)))
    return np.minimum(cells + 1, stop) - np.maximum(cells, start), slice(cells[0], cells[-1] + 1)
