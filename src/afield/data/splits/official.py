"""Recognising PACS and VLCS, and reading PACS's official lists."""

import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.names import Part, name_key
from afield.data.problems import counted
from afield.data.transfer import fetch_file
from afield.errors import AfieldError
from afield.files import read_text
from afield.home import cache_folder

logger = logging.getLogger(__name__)

PACS_LISTS_URL = (
    "https://raw.githubusercontent.com/DeLightCMU/RSC/bf6d280c5d74910f009ea8963c59167252659666/"
    "Domain_Generalization/data/correct_txt_lists/"
)
PACS_LIST_HASHES = {
    "art_painting_train": "f2b08879408bc8951cb4e6d79a0ecf8f12c2f9ebd7933499922b87c4e96cd67e",
    "art_painting_crossval": "107df27227941f75cbc871a8db483d9f550d537c925aaaca8cd18eb9cc79c500",
    "cartoon_train": "937e5927d409b3c3aa1f925414dfadf107a3ea734c1f6318fd1223ecbec2449c",
    "cartoon_crossval": "a3e6ad7b3906fda800f7b2f3c34cf9f5702ddc40375ab99cc7a181d14c5330af",
    "photo_train": "4666345041ae3dd447427d46ef8a2b698a4467205dfc0bd0fd0aff636b38ba41",
    "photo_crossval": "94bf87cf84141c9a3b7a5748fd88f910127c73bb471546d585dd9a21be6762f0",
    "sketch_train": "e4b4df3a95f67c65cb4a6daff0baa26954ab622e88df84cd76f839daad601539",
    "sketch_crossval": "eca14c0838824751024868e0e6ecc7380ad0f77dc327ecd3a1f948bdebf92509",
}
_PACS_DOMAINS = {name_key(name): name for name in ("art_painting", "cartoon", "photo", "sketch")}
_PACS_CLASSES = {"dog", "elephant", "giraffe", "guitar", "horse", "house", "person"}
_VLCS_DOMAINS = {"caltech101", "caltech", "labelme", "sun09", "sun", "voc2007", "voc", "pascal"}
_VLCS_CLASSES = {"bird", "car", "chair", "dog", "person", *"01234"}
_MAX_LIST_BYTES = 16 * 2**20
_OTHER_SPLIT = "or set data.split=stratified to do without the official split"


def is_pacs(catalogue: Catalogue, sources: Sequence[str]) -> bool:
    """Whether the sources have PACS's domain names and class names."""
    return _named_within(catalogue, sources, set(_PACS_DOMAINS), _PACS_CLASSES)


def is_vlcs(catalogue: Catalogue, sources: Sequence[str]) -> bool:
    """Whether the sources have VLCS's domain names and class names, in either edition."""
    return _named_within(catalogue, sources, _VLCS_DOMAINS, _VLCS_CLASSES)


def _named_within(
    catalogue: Catalogue, sources: Sequence[str], domains: set[str], classes: set[str]
) -> bool:
    own_classes = set(map(name_key, catalogue.classes_of(sources)))
    return set(map(name_key, sources)) <= domains and own_classes <= classes


def pacs_parts(catalogue: Catalogue, domain: str, folder: str | None) -> np.ndarray:
    """Per image of a domain, its `Part` in the official lists: those in `folder`, or downloaded."""
    stem = _PACS_DOMAINS.get(name_key(domain), domain)
    listed = {
        image: part
        for word, part in (("train", Part.TRAIN), ("crossval", Part.VALIDATION))
        for image in _read_list(_list_file(f"{stem}_{word}", folder))
    }
    indices = catalogue.indices(domain)
    labels = [name_key(name) for name in catalogue.classes]
    images = [
        (labels[catalogue.label_ids[i]], PurePosixPath(catalogue.key(i)).stem) for i in indices
    ]
    parts = np.array([listed.get(image, Part.TEST) for image in images], np.int8)
    unlisted = indices[parts == Part.TEST]
    if len(unlisted):
        found = (
            f"The official lists lack {counted(len(unlisted), 'image')} of '{domain}', such as "
            f"{catalogue.name(unlisted[0])}"
        )
        if 2 * len(unlisted) > len(indices):
            raise AfieldError(f"{found}. Use a copy with PACS's own file names, {_OTHER_SPLIT}.")
        logger.warning("%s. They are left out.", found)
    return parts


def _list_file(stem: str, folder: str | None) -> Path:
    name = f"{stem}_kfold.txt"
    if folder is not None:
        path = Path(folder).expanduser() / name
        if not path.is_file():
            raise AfieldError(
                f"There is no {path}. Set data.lists to the folder of PACS's lists, {_OTHER_SPLIT}."
            )
        return path
    try:
        target = cache_folder() / "pacs-lists" / name
        return fetch_file(PACS_LISTS_URL + name, target, sha256=PACS_LIST_HASHES[stem])
    except AfieldError as error:
        raise AfieldError(
            f"PACS's official lists are needed. {error} If you have them, set data.lists to "
            f"their folder, {_OTHER_SPLIT}."
        ) from error


def _read_list(path: Path) -> list[tuple[str, str]]:
    """The class and the file's stem from each line `domain/class/file label`."""
    lines = read_text(path, _MAX_LIST_BYTES, encoding=None).replace("\\", "/").splitlines()
    files = [PurePosixPath(line.rsplit(maxsplit=1)[0].strip()) for line in lines if line.strip()]
    return [(name_key(file.parent.name), file.stem) for file in files]
