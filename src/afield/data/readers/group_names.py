"""Groups that file names show: patients, clips, slides, pairs of eyes, and augmented copies.

A missed group leaks, and a false one wastes images, so each rule needs either a word that says
what a number stands for, or a pattern that recurs through the domain.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from afield.data.catalogue import Entry
from afield.data.names import common_folder, name_key
from afield.data.readers.layouts import is_arrangement

_GAP = r"[-_ .]"
_ID = (
    rf"{_GAP}?(?:id{_GAP}?|no{_GAP}?)?"
    rf"([a-z]?\d+[a-z]?|(?<={_GAP})[a-z]*\d[a-z\d]*|(?<={_GAP})[a-z](?={_GAP}\d))(?![^\W_])"
)
_PERSON = re.compile(
    rf"(?<![a-z])(patient|pat|pt|pid|subject|subj|sub|participant|person|donor|case|animal){_ID}"
    r"|(?<![a-z])(tcga)-(\w\w-\w{4})"
)
_RECORDING = re.compile(
    r"(?<![a-z])(video|vid|clip|movie|recording|sequence|seq|burst|scene"
    rf"|slide|wsi|specimen|lesion|study|exam){_ID}"
)
# What follows the name of a whole in the name of one of its parts.
_PART = re.compile(
    rf"(?<![a-z])(?:frame|frm|tile|patch|slice|crop|roi){_GAP}?\d|{_GAP}(?:mp4|mov|avi|mkv){_GAP}\d"
    rf"|{_GAP}\[?(?:d=[\d.]+,)?(?:x[-_=]?\d+[-_,]?y|r(?:ow)?_?\d+[-_]?c(?:ol)?)[-_=]?\d"
)
_CORNER = re.compile(rf"{_GAP}(?:(\d{{1,6}}){_GAP}(\d{{1,6}})|f\d+)$")
_TILE_STEPS = (32, 56, 50)  # Tiles' sides are multiples of one of these.
_SIDE = re.compile(rf"(?:{_GAP}|(?<=\d))(?:(left|right|od|os)|[lr])(?:{_GAP}?eye)?(?![^\W_])")
_ID_THEN_COUNT = re.compile(rf"(.*\d.*?){_GAP}+(?:img|image|view|f|t|z|#)?{_GAP}?(\d{{1,6}})")
_PLAIN_ID = re.compile(rf"(?:p|s|v|id){_GAP}?\d+")
# A date, or a WordNet id, which names a class.
_NO_ID = re.compile(rf"(?<!\d)(?:19|20)\d\d{_GAP}?[01]\d{_GAP}?[0-3]\d|^n\d{{8}}|^\d$")

_SUFFIX = r"(?:jpe?g|png|bmp|tiff?|webp)"
_TOOLS_COPY = re.compile(
    rf"(.+?)(?:_{_SUFFIX})*\.rf\.[0-9a-z]{{16,}}"  # Roboflow, perhaps applied twice.
    rf"|^.*?_original_(.+)\.{_SUFFIX}_[0-9a-f-]{{36}}$"  # Augmentor.
)
_CHANGE = (
    r"(?:aug(?:mented|mentation)?|[hv]?flip(?:ped)?(?:_?(?:[hv]|lr|ud|tb|horizontal|vertical))?"
    r"|mirror(?:ed)?|rot(?:ated?|ation)?|blur(?:red)?|nois[ey]|bright(?:ness)?|contrast"
    r"|gamma|sharpen(?:ed)?|jitter(?:ed)?|translated|elastic|clahe"
    r"|zoom(?:ed)?|shear(?:ed)?|shift(?:ed)?|cropped|resized|orig(?:inal)?|copy)"
)
_COPY = re.compile(rf"{_GAP}+{_CHANGE}(?:{_GAP}{{0,2}}\(?\d++\)?){{0,2}}$|^{_CHANGE}\d*{_GAP}+")
_NUMBERED_COPY = re.compile(r" ?\(\d+\)$")
_MAY_BE_COPY = re.compile(rf"\.rf\.|\(\d|(?<![a-z]){_CHANGE}")

_SAMPLE = 2000
_LEAST_UNNAMED = 8  # How many groups it takes to believe in them where no word says what they are.
_LEAST_STEPS = 4
_MOST_COPIES = 64


class _File(NamedTuple):
    """In lower case: the folders, and the name of the original without its extension."""

    folders: list[str]
    stem: str


class _Match(NamedTuple):
    """A group. `is_part` if the name says that other files belong to it, even if none is here."""

    group: str
    is_part: bool = False


def groups_in_names(entries: Sequence[Entry]) -> list[str]:
    """For the images of one domain, the group that each one's path shows, or ""."""
    start = len(common_folder([entry.key for entry in entries]))
    paths = [entry.key[start:].casefold() for entry in entries]
    stems = [_stem(path) for path in paths]
    originals = _originals(stems, [entry.label for entry in entries])
    classes = set(map(name_key, {entry.label for entry in entries}))

    def file(place: int) -> _File:
        return _File(paths[place].split("/")[:-1], originals[place])

    groups = [""] * len(entries)
    for rule, fraction in _RULES:
        left = [place for place, group in enumerate(groups) if not group]
        # Sorted, so that the order of the rows does not matter.
        sample = sorted(left, key=paths.__getitem__)[:: len(left) // _SAMPLE + 1]
        if any(rule(file(place)) for place in sample):
            matches = {place: match for place in left if (match := rule(file(place)))}
            for place, group in _credible(matches, classes, fraction * len(entries)).items():
                groups[place] = group
    if not any(groups):
        groups = _counted_ids(originals, classes) or groups
    copies = _copies(stems, originals, [entry.label for entry in entries])
    return [group or copy for group, copy in zip(groups, copies, strict=True)]


def _stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def _named(pattern: re.Pattern[str]) -> Callable[[_File], _Match | None]:
    """The rule for a word with a number, such as `patient_07`, in the name or else in a folder."""

    def rule(file: _File) -> _Match | None:
        for text in (file.stem, *reversed(file.folders)):
            if match := pattern.search(text):
                word, number = filter(None, match.groups())
                is_part = text is not file.stem or _has_digit(text[match.end() :])
                return _Match(word + (number.lstrip("0") or "0"), is_part)
        return None

    return rule


def _whole(file: _File) -> _Match | None:
    """`kitchen3` of `kitchen3_frame_0004` and of `kitchen3/frame_0004`."""
    if not (match := _PART.search(file.stem)):
        return None
    name = file.stem[: match.start()].strip("-_ .") or "".join(file.folders[-1:])
    return _Match(name, _has_digit(name)) if name and not is_arrangement(name) else None


def _unmarked_whole(file: _File) -> _Match | None:
    """`s12` of `s12_1024_512` and of `s12_f30`."""
    match = _CORNER.search(file.stem)
    name = file.stem[: match.start()] if match else ""
    if not match or name.isdecimal() or not _has_digit(name):
        return None
    step = math.gcd(*map(int, match.groups("0")))
    return _Match(name) if any(step % each == 0 for each in _TILE_STEPS) else None


def _pair(file: _File) -> _Match | None:
    """`17` of `17_left` and `17_right`."""
    match = _SIDE.search(file.stem)
    name = file.stem[: match.start()] if match else ""
    return _Match(name, bool(match[1])) if match and _has_digit(name) else None


# Each with the fraction of a domain's files that it must fit, or else it fits by accident.
_RULES = (
    (_named(_PERSON), 0.1),
    (_whole, 0.1),
    (_unmarked_whole, 0.9),
    (_named(_RECORDING), 0.1),
    (_pair, 0.1),
)


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _credible(matches: dict[int, _Match], classes: set[str], least: float) -> dict[int, str]:
    """A rule's groups, unless they are the classes, single images, or the whole domain."""
    sizes = Counter(match.group for match in matches.values())
    has_enough = len(sizes) >= max(_LEAST_UNNAMED, 2 * len(classes))
    unpadded = {re.sub(r"(?<!\d)0+(?=\d)", "", name) for name in classes}
    kept = {
        group
        for group in sizes
        if name_key(group) not in classes | unpadded and (has_enough or _has_digit(group))
    }
    groups = {place: match.group for place, match in matches.items() if match.group in kept}
    are_parts = 2 * sum(matches[place].is_part for place in groups) > len(groups)
    is_credible = len(kept) > 1 and (are_parts or len(kept) < len(groups))
    return groups if is_credible and len(groups) >= least else {}


def _counted_ids(stems: list[str], classes: set[str]) -> list[str] | None:
    """`p17` of `p17_1`, `p17_2`..., where many such ids each have a count."""
    counts = defaultdict(set)
    ids = []
    for stem in stems:
        match = _ID_THEN_COUNT.fullmatch(stem) if len(stem) < 256 else None
        ids.append(match[1] if match else "")
        if match:
            counts[match[1]].add(int(match[2]))
    repeated = {name: each for name, each in counts.items() if len(each) > 1}
    counting = {
        name
        for name, each in repeated.items()
        if _is_count(each) or _PLAIN_ID.fullmatch(name)
        if not _NO_ID.search(name)
    }
    is_credible = len(counting) >= max(
        _LEAST_UNNAMED, 3 * len(classes), 0.8 * len(repeated)
    ) and 2 * sum(name in counting for name in ids) >= len(stems)
    if not is_credible:
        return None
    # The ids may count in turn, as the rows of tiles do in `s17_0_0`, `s17_0_1`, `s17_1_0`...
    distinct = sorted(set(ids))
    coarser = dict(zip(distinct, _counted_ids(distinct, classes) or distinct, strict=True))
    return [coarser[name] or name for name in ids]


def _is_count(numbers: set[int]) -> bool:
    """From the start, or in even steps, as every 30th frame or the middle slices of a scan do."""
    first, last = min(numbers), max(numbers)
    if first <= 1 and last < 2 * len(numbers):
        return True
    step = math.gcd(*(number - first for number in numbers))
    return len(numbers) >= _LEAST_STEPS and last - first < 2 * len(numbers) * step


def _originals(stems: list[str], labels: list[str]) -> list[str]:
    """Per file, the name of the one that it is a copy of, or its own."""
    known, originals = set(stems), list(stems)
    marked = []
    for place, stem in enumerate(stems):
        if not _MAY_BE_COPY.search(stem):
            continue
        if match := _TOOLS_COPY.match(stem):
            stem = originals[place] = match[1] or match[2]
        if (plain := _NUMBERED_COPY.sub("", stem)) not in known:  # As against `dog (1)`, `dog (2)`.
            plain = stem
        while (shorter := _COPY.sub("", plain)) != plain and (
            _has_digit(shorter) or shorter in known
        ):
            plain = shorter
        marked.append((place, plain))
    sizes = Counter((labels[place], plain) for place, plain in marked)
    for place, plain in marked:
        if sizes[labels[place], plain] <= _MOST_COPIES:
            originals[place] = plain
    return originals


def _copies(stems: list[str], originals: list[str], labels: list[str]) -> list[str]:
    """Copies have the label of their original, so a name in two classes is two groups."""
    files = list(zip(labels, originals, strict=True))
    copied = {file for file, stem in zip(files, stems, strict=True) if file[1] != stem}
    sizes = Counter(file for file in files if file in copied)
    uses = Counter(name for (_, name), size in sizes.items() if size > 1)
    return [
        "" if sizes[label, name] < 2 else name if uses[name] == 1 else f"{label}/{name}"
        for label, name in files
    ]
