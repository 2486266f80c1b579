"""Filling, renaming, merging and dropping classes, and labels that are no single class."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches

from afield.data.names import NO_LABELS, SEVERAL, UNSURE, name_key, tidy, value_key
from afield.data.problems import Problem, counted
from afield.data.readers.listing import Listing
from afield.data.settings import SKIP, DataSettings, pairs_of
from afield.errors import AfieldError, listing, unknown_name

# Spreadsheets' error values, in several languages, and what programs write for a missing value.
_PLACEHOLDER = re.compile(
    r"#(N/?[ADVB]|Н/Д|[^\W\d]+(/0)?[!?])|Err:\d+|n/a|<na>|nan|null|\?+"
    r"|_?(unlabell?ed|unsorted|unannotated|not[ _-]?labell?ed|no[ _-]?label)",
    re.IGNORECASE,
)


def is_placeholder(name: str) -> bool:
    """Whether a cell stands for a missing value, as Excel's #N/A does."""
    return bool(_PLACEHOLDER.fullmatch(name))


def has_several(labels: Collection[str], settings: DataSettings) -> bool:
    """Whether a table with these distinct cells gives an image any number of labels."""
    if settings.multi_label != "auto" or not any(labels):
        return settings.multi_label == "always" and any(labels)
    separator = _separator(labels)
    if separator == SEVERAL or (NO_LABELS in labels and any(map(_is_unsure, labels))):
        return True
    return bool(separator) and _parts_recur(labels, separator, separator != ";")


def label_sets(cells: Collection[str]) -> dict[str, str]:
    """For each of a multi-label table's distinct cells, its labels in one order and spelling."""
    separator = _separator(cells) or SEVERAL
    return {cell: _label_set(cell, _split(cell, separator)) for cell in cells}


def relabel(found: Listing, where: str, settings: DataSettings) -> None:
    """Apply `data.blank_label`, `rename`, `drop` and `positive`, in that order, in place."""
    counts = Counter(entry.label for entry in found.entries)
    separator, always = _separator(counts), settings.multi_label == "always"
    if always and not separator:
        separator = next((each for each in ";,+ " if _parts_recur(counts, each)), "")
    is_multi = always or found.multi_label
    key = tidy if settings.exact_names else value_key
    renames = {key(old): new for old, new in pairs_of("rename", settings.rename).items()}
    dropped = set(map(key, settings.drop))
    seen: set[str] = set()

    spellings = {key(label): label for label in counts if key(label) not in renames}

    def spelt(name: str) -> str:
        """A setting's name of a class as the data spells it, so that 0 joins 0.0."""
        return name if name in counts else spellings.get(key(name), name)

    def kept_parts(label: str) -> list[str]:
        if not label:
            label = "" if settings.blank_label == SKIP else spelt(settings.blank_label)
        is_whole = not separator or key(label) in renames or key(label) in dropped
        parts = [label] if is_whole else _split(label, separator)
        kept = []
        for part in parts:
            prefix = UNSURE * (is_multi and _is_unsure(part))
            old = part.removeprefix(prefix)
            new = spelt(renames[key(old)]) if key(old) in renames else old
            seen.update((old, new))
            if new and not {key(old), key(new)} & dropped:
                kept.append(prefix + new)
        return list(dict.fromkeys(kept))

    parts = {label: kept_parts(label) for label in counts}
    found.problems += _unknown_classes(where, seen, key, settings)
    found.multi_label = not settings.positive and (
        always or (is_multi and any(x[1:] or any(map(_is_unsure, x)) for x in parts.values()))
    )
    if found.multi_label:
        labels = {old: _label_set(old, new) for old, new in parts.items()}
        found.reading.append("any number of labels for each image")
        found.problems += [] if always else _multi_label_note(where, labels, counts)
    elif settings.positive:
        labels = _one_against_the_rest(parts, key, settings.positive)
        found.reading.append(f"'{settings.positive}' against the rest")
    else:
        labels = {old: _joined(old, new, separator) for old, new in parts.items()}
        several = {labels[old]: counts[old] for old, new in parts.items() if len(new) > 1}
        found.problems += _several_labels(where, several, separator)
    if any(old != new or not new for old, new in labels.items()):
        _replace_labels(found, where, labels, counts, settings)
    if found.skipped and not settings.blank_label:
        message = (
            f"{where}: left out {counted(len(found.skipped), 'image')} without a label, such as "
            f"{found.store.name('', found.skipped[0])}. To make them a class, name it with "
            "data.blank_label."
        )
        found.problems.append(Problem("unlabelled", where, message))
    found.problems += _placeholders(where, Counter(entry.label for entry in found.entries))


def _replace_labels(
    found: Listing, where: str, labels: dict[str, str], counts: Counter[str], settings: DataSettings
) -> None:
    found.skipped += [e.key for e in found.entries if not e.label and not labels[""]]
    found.entries = [e._replace(label=labels[e.label]) for e in found.entries if labels[e.label]]
    if not found.entries:
        raise AfieldError(
            f"No image of {where} is left once blank labels and data.drop are left out. "
            f"Its labels are: {listing(repr(label) for label in counts)}."
        )
    if counts[""]:
        action = f"read as '{labels['']}'" if labels[""] else "left out"
        found.reading.append(f"{counted(counts[''], 'blank label')} {action}")
    if settings.rename:
        found.reading.append(f"classes renamed ({listing(settings.rename, 4)})")
    if left_out := sum(counts[old] for old, new in labels.items() if old and not new):
        found.reading.append(f"{counted(left_out, 'image')} of dropped classes left out")


def _split(label: str, separator: str) -> list[str]:
    return [part.strip() for part in label.split(separator) if part.strip()] or [label]


def _joined(label: str, parts: list[str], separator: str) -> str:
    """The label as it was typed, unless its parts have changed."""
    return label if separator and parts == _split(label, separator) else separator.join(parts)


def _separator(labels: Collection[str]) -> str:
    """What joins several labels in a cell, if anything does.

    Names have commas and spaces too, so those count only where the parts also occur alone.
    """
    alone = set(map(name_key, labels))
    for separator, evidence in ((SEVERAL, None), (";", any), (",", any), ("+", all), (" ", all)):
        for parts in (_split(label, separator) for label in labels if separator in label):
            if len(parts) > 1 and (not evidence or evidence(name_key(p) in alone for p in parts)):
                return separator
    return ""


def _parts_recur(labels: Collection[str], separator: str, mostly: bool = True) -> bool:
    """Whether the parts of joined cells occur in other cells too, as labels do."""
    split = [{*map(name_key, _split(label, separator))} for label in labels]
    uses = Counter(part for parts in split for part in parts)
    recurs = [uses[part] > 1 for parts in split if len(parts) > 1 for part in parts]
    return 2 * sum(recurs) > len(recurs) if mostly else any(recurs)


def _is_unsure(part: str) -> bool:
    return part.startswith(UNSURE) and not is_placeholder(part)


def _label_set(cell: str, parts: list[str]) -> str:
    """One spelling for every order. An image whose labels were all dropped has none."""
    if not parts and (not cell or is_placeholder(cell)):
        return ""
    return SEVERAL.join(sorted({*parts} - {NO_LABELS})) or NO_LABELS


def _multi_label_note(where: str, labels: dict[str, str], counts: Counter[str]) -> list[Problem]:
    several = [old for old, new in labels.items() if SEVERAL in new or _is_unsure(new)]
    example = max(several, key=counts.__getitem__, default="")
    message = (
        f"{where} gives several labels, such as '{example}', to "
        f"{counted(sum(counts[old] for old in several), 'image')}, so the task is multi-label. "
        "To train on one label against the rest, set data.positive=LABEL. To confirm, set "
        "data.multi_label=always."
    )
    return [Problem("several_labels", where, message)]


def _one_against_the_rest(
    parts: dict[str, list[str]], key: Callable[[str], str], positive: str
) -> dict[str, str]:
    names = sorted({part for each in parts.values() for part in each})
    if not (meant := [name for name in names if key(name) == key(positive)]):
        raise AfieldError(f"Setting data.positive: {unknown_name('class', positive, names)}")
    classes = {True: meant[0], False: f"not {meant[0]}"}
    unsure = {UNSURE + name for name in meant}
    return {
        old: classes[bool({*new} & {*meant})] if new and not unsure & {*new} else ""
        for old, new in parts.items()
    }


def _unknown_classes(
    where: str, seen: set[str], key: Callable[[str], str], settings: DataSettings
) -> Iterator[Problem]:
    known = set(map(key, seen))
    for setting, names in (
        ("rename", pairs_of("rename", settings.rename)),
        ("drop", settings.drop),
    ):
        for name in (name for name in names if key(name) not in known):
            nearest = get_close_matches(name, seen, n=1)
            fix = f"Did you mean '{nearest[0]}'?" if nearest else "Check the spelling."
            message = f"data.{setting} names '{name}', which is no class of {where}. {fix}"
            yield Problem("unknown_class", where, message)


def _several_labels(where: str, several: dict[str, int], separator: str) -> Iterator[Problem]:
    if several:
        example = max(several, key=several.__getitem__)
        yield Problem(
            "several_labels",
            where,
            f"{where} gives several labels, such as '{example}', to "
            f"{counted(sum(several.values()), 'image')}. Each combination is read as a class of "
            "its own. To train on separate labels, set data.multi_label=always; on one against "
            f"the rest, data.positive='{_split(example, separator)[0]}'.",
        )


def _placeholders(where: str, counts: Counter[str]) -> Iterator[Problem]:
    for label in sorted(filter(is_placeholder, counts)):
        yield Problem(
            "placeholder",
            where,
            f"{where}: '{label}' looks like a missing value, and is read as the class of "
            f"{counted(counts[label], 'image')}. Correct it, or set data.drop='{label}'.",
        )
