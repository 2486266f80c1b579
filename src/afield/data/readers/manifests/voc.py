"""Pascal VOC's lists: `ImageSets/Main/CLASS_SPLIT.txt`, with 1 or -1 after each image's id."""

import os
from collections import defaultdict
from pathlib import Path

from afield.data.names import SEVERAL
from afield.data.readers.manifests.table import MAX_BYTES, VOC, Manifest, Row, check_size, row_error
from afield.files import read_text

VOC_FOLDER = ("ImageSets", "Main")


def voc_splits(folder: Path) -> list[Path]:
    """For each split that has lists by class, its own list, which need not exist."""
    splits = {path.stem.rpartition("_")[2] for path in folder.glob("?*_?*.txt")}
    if splits & {"train", "val"}:
        splits.discard("trainval")
    return [folder / f"{split}.txt" for split in sorted(splits)]


def voc_table(path: Path) -> Manifest | None:
    """A split's images with all their classes; or, from one class's list, that against the rest.

    None if this is no such list.
    """
    if path.absolute().parent.parts[-2:] != VOC_FOLDER:
        return None
    name, _, split = path.stem.rpartition("_")
    by_class = (each for each in path.parent.glob("*.txt") if each.stem.endswith(f"_{split}"))
    labels: dict[str, list[str]] = defaultdict(list)
    size = 0
    for each in [path] if name else sorted(by_class):
        text = read_text(each, MAX_BYTES, encoding=None)
        check_size(path, rows=len(labels), size=(size := size + len(text)))
        marks = {"1": [each.stem.rpartition("_")[0]], "-1": [f"not {name}"] * bool(name), "0": []}
        for number, line in enumerate(text.splitlines(), 1):
            if cells := line.strip().rsplit(maxsplit=1):
                if len(cells) < 2 or cells[1] not in marks:  # 0 marks a difficult object.
                    if not labels:
                        return None
                    raise row_error(
                        each, number, "a line of such a list is an id, then 1, 0 or -1."
                    )
                labels[cells[0]] += marks[cells[1]]
    if not labels:
        return None
    top = Path(os.path.normpath(path.parent / "../.."))
    root = top / "JPEGImages" if (top / "JPEGImages").is_dir() else top
    rows = [Row(n, [id, SEVERAL.join(names)]) for n, (id, names) in enumerate(labels.items(), 1)]
    header = Row(0, ["id", "label"])
    return Manifest(header, rows, VOC, skips_blanks=True, root=root)
