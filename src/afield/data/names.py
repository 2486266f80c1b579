"""Normalising and matching the names of classes, domains and splits."""

import os
import re
import unicodedata
from collections.abc import Sequence
from enum import IntEnum

from afield.errors import unknown_name

_GAP = re.compile(r"[\s_\u200b\ufeff]+")
_GAP_OUTSIDE_NUMBERS = re.compile(r"(?<!\d) | (?!\d)")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_IMAGE_FOLDER = re.compile(r"(image|img|jpegimage)s?")
_WORD = re.compile(r"([^\W\d_]+)\d*")

SEVERAL = "|"  # Joins the labels of an image that has several.
NO_LABELS = "(none)"  # Stands for the labels of an image that has none of them.
UNSURE = "?"  # Starts a label that an image may or may not have.


class Part(IntEnum):
    """The split (train, validation or test) that the data itself assigns an image to."""

    NONE = 0
    TRAIN = 1
    VALIDATION = 2
    TEST = 3


_PARTS = {
    **dict.fromkeys(["train", "training", "trainset", "trainingset"], Part.TRAIN),
    **dict.fromkeys(
        ["val", "valid", "validation", "validate", "valset", "validationset", "crossval", "dev"],
        Part.VALIDATION,
    ),
    **dict.fromkeys(["test", "testing", "testset", "eval", "evaluation"], Part.TEST),
    # WILDS has validation and test images both in and out of the training distribution.
    **dict.fromkeys(["idval", "oodval"], Part.VALIDATION),
    **dict.fromkeys(["idtest", "oodtest"], Part.TEST),
}


def name_key(name: str) -> str:
    """A key for comparing names that ignores case, Unicode form, spaces and underscores."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    # A gap between digits counts: '1 12' and '11 2' are two names.
    return _GAP_OUTSIDE_NUMBERS.sub("", _GAP.sub(" ", folded)) or name


def value_key(name: str) -> str:
    """`name_key` for a table's values: pandas writes 1 as 1.0, and people add a full stop."""
    number = _WHOLE_NUMBER.fullmatch(name.strip())
    return name_key(number[1] if number else name.rstrip("."))


def match_domains(names: Sequence[str], domains: Sequence[str]) -> list[str]:
    """The domains that `names` mean. Unicode form and case may differ, where that is clear."""
    meant = set()
    for name in names:
        alike = [domain for domain in domains if name_key(domain) == name_key(name)]
        alike = alike or [domain for domain in domains if value_key(domain) == value_key(name)]
        if name not in domains and len(alike) != 1:
            raise unknown_name("domain", name, domains)
        meant.add(name if name in domains else alike[0])
    return [domain for domain in domains if domain in meant]


def tidy(name: str) -> str:
    """A name as it is shown: composed characters, no padding."""
    return unicodedata.normalize("NFC", name).strip() or name


def folded(name: str) -> str:
    """A file's name as a file system that ignores case and Unicode form compares it."""
    return unicodedata.normalize("NFC", name).casefold()


def common_folder(paths: Sequence[str]) -> str:
    """The folder, with its final slash, that all these paths start with. It may be empty."""
    start = os.path.commonprefix([min(paths), max(paths)])  # noqa: RUF071 (cut at a slash below)
    return start[: start.rfind("/") + 1]


def part_named(name: str) -> Part | None:
    """The part that a folder or a cell names, if it names one."""
    return _PARTS.get(name_key(name))


def part_within(name: str) -> Part | None:
    """The part that a word of a name such as `photo_train` or `val2017` names, if one does."""
    return next(filter(None, map(part_named, _WORD.findall(name))), None)


def without_part(name: str) -> str:
    """A name without the words that name a part."""
    return _WORD.sub(lambda word: "" if part_named(word[1]) else word[0], name)


def is_image_folder(name: str) -> bool:
    """Whether a folder's name says only that it holds images."""
    return bool(_IMAGE_FOLDER.fullmatch(name_key(name)))
