"""The list of a data set's images with their domains and classes."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from afield.data.images.read import unreadable_as_error
from afield.data.names import NO_LABELS, SEVERAL, UNSURE, Part, name_key, tidy
from afield.data.problems import Problem
from afield.data.stores import PackedStrings, Store
from afield.errors import listing, unknown_name
from afield.seeds import derive_seed

_ROW = np.dtype(
    [
        ("group", np.uint64),
        ("key", np.int32),
        ("domain", np.int32),
        ("label", np.int32),
        ("spelling", np.int32),
        ("part", np.int8),
    ],
    align=True,
)


GroupKind = Literal["", "column", "dicom", "names"]


class Columns(dict[str, Any]):
    """A table's row by column name. `index` is its label, if pandas gave it one."""

    index: Hashable = None


class Entry(NamedTuple):
    """One image, as a folder, a manifest or a data set lists it. Its label may be empty."""

    domain: str
    label: str
    key: str
    part: Part = Part.NONE
    group: str = ""
    row: Columns | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Catalogue:
    """Labelled images in order of domain, class and path, or unlabelled ones as they were given.

    It holds no Python object per image, except the rows of a DataFrame or an unlabelled table.

    In multi-label data, `marks` has a row for each spelling and a column for each class: 1, 0, or
    -1 where that is not known. `NO_LABELS` is then a class too, if an image has no label.
    """

    domains: tuple[str, ...]
    classes: tuple[str, ...]
    problems: tuple[Problem, ...]
    spellings: tuple[str, ...]
    store: Store
    keys: PackedStrings
    rows: np.ndarray
    group_names: PackedStrings
    table_rows: tuple[Columns | None, ...] = ()
    group_kind: GroupKind = ""
    group_source: str = ""  # In words, such as "the column 'patient'".
    skipped: tuple[str, ...] = ()  # The images that were left out because their label is blank.
    marks: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Catalogue({len(self)} images, {len(self.classes)} classes, {self.domains})"

    @property
    def domain_ids(self) -> np.ndarray:
        """Per image, an index into `domains`."""
        return self.rows["domain"]

    @property
    def label_ids(self) -> np.ndarray:
        """Per image, an index into `classes`, or -1. For a model's classes, use `labels_for`.

        Of several labels it is the rarest in the image's domain, by which splits are stratified.
        """
        return self.rows["label"]

    @property
    def multi_label(self) -> bool:
        return self.marks is not None

    @property
    def parts(self) -> np.ndarray:
        """Per image, the `Part` that the data assigns it to."""
        return self.rows["part"]

    @property
    def groups(self) -> np.ndarray:
        """Per image, a hash of its group's name, or 0 if it has no group."""
        return self.rows["group"]

    def indices(self, domain: str) -> np.ndarray:
        """The images of one domain."""
        if domain not in self.domains:
            raise unknown_name("domain", domain, self.domains)
        return np.flatnonzero(self.domain_ids == self.domains.index(domain))

    def indices_of(self, domains: Iterable[str]) -> np.ndarray:
        """The images of several domains, in the catalogue's order."""
        return np.concatenate([np.arange(0), *map(self.indices, sorted(set(domains)))])

    def domain(self, index: int) -> str:
        """The name of an image's domain."""
        return self.domains[self.domain_ids[index]]

    def label(self, index: int) -> str:
        """An image's class, or all of its labels as a table's cell has them."""
        if self.marks is None:
            return self.classes[self.label_ids[index]]
        return label_text(self.marks[self.rows["spelling"][index]], self.classes)

    def key(self, index: int) -> str:
        """An image's path within the data, or its index within its data set."""
        return self.keys[int(self.rows["key"][index])]

    def group(self, index: int) -> str:
        """The name of an image's group, or "" if it has none."""
        return self.group_names[int(self.rows["key"][index])]

    def row(self, index: int) -> Columns | None:
        """The row of the table that listed an image. A labelled one has only its `index`."""
        return self.table_rows[self.rows["key"][index]] if self.table_rows else None

    def name(self, index: int) -> str:
        """A path that can be opened, or `domain[12]` for an item of a data set."""
        return self.store.name(self.domain(index), self.key(index))

    def source(self, index: int) -> Any:
        """An image before it is decoded: its path, or what its data set returns."""
        with unreadable_as_error(self.name(index)):
            return self.store.source(self.domain(index), self.key(index))

    def classes_of(self, domains: Iterable[str]) -> tuple[str, ...]:
        """The sorted classes that these domains have, spelt as most of them spell each."""
        rows = self.rows[self.indices_of(domains)]
        if self.marks is not None:
            is_given = (self.marks[np.unique(rows["spelling"])] == 1).any(axis=0)
            names = (self.classes[each] for each in np.flatnonzero(is_given))
            return tuple(name for name in names if name != NO_LABELS)
        return tuple(sorted(_usual_spellings(rows, self.spellings).values()))

    def classes_only_in(self, images: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The indices of the classes that some of `images` have, and none of `others`."""
        if self.marks is None:
            return np.setdiff1d(self.label_ids[images], self.label_ids[others])
        given = (self.marks == 1) & (np.array(self.classes) != NO_LABELS)
        own, rest = (given[self.rows["spelling"][x]].any(axis=0) for x in (images, others))
        return np.flatnonzero(own & ~rest)

    def labels_for(self, classes: Sequence[str]) -> np.ndarray:
        """Per image, the index of its class in `classes`, or -1 where that has no such class.

        For multi-label data, a row of `marks` with a column for each of `classes`.
        """
        exact = {name: index for index, name in enumerate(classes)}
        loose = {name_key(name): index for index, name in enumerate(classes)}
        if self.marks is not None:
            marks = np.zeros((len(self.marks), len(classes)), np.int8)
            for name, column in zip(self.classes, self.marks.T, strict=True):
                if (place := exact.get(name, loose.get(name_key(name)))) is not None:
                    marks[:, place] = column
            return marks[self.rows["spelling"]]
        by_spelling = [exact.get(tidy(s), loose.get(name_key(s), -1)) for s in self.spellings]
        return np.array(by_spelling, np.int64)[self.rows["spelling"]]

    def counts(self) -> np.ndarray:
        """The number of images, domains x classes."""
        if self.marks is not None:
            spellings = (self.rows["spelling"][self.indices(name)] for name in self.domains)
            return np.array([(self.marks[each] == 1).sum(axis=0) for each in spellings])
        shape = len(self.domains), len(self.classes)
        cells = self.domain_ids.astype(np.int64) * shape[1] + self.label_ids
        return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)

    def without(self, indices: np.ndarray) -> "Catalogue":
        """A copy without the given images. `domains` and `classes` stay as they are."""
        return replace(self, rows=np.delete(self.rows, indices)) if len(indices) else self


def build_catalogue(
    entries: list[Entry],
    store: Store,
    problems: Iterable[Problem] = (),
    *,
    exact_names: bool = False,
    multi_label: bool = False,
) -> Catalogue:
    """Build a catalogue. Labelled entries are sorted in place; unlabelled ones keep their order."""
    if is_labelled := any(entry.label for entry in entries):
        entries.sort(key=_image_folder_order)
    domains = sorted({entry.domain for entry in entries})
    spellings = sorted({entry.label for entry in entries})
    rows = np.zeros(len(entries), _ROW)
    rows["key"] = np.arange(len(entries))
    rows["domain"] = _positions((entry.domain for entry in entries), domains)
    rows["spelling"] = _positions((entry.label for entry in entries), spellings)
    rows["part"] = [entry.part for entry in entries]
    rows["group"] = [derive_seed(entry.group) | 1 if entry.group else 0 for entry in entries]

    rows["label"], marks = -1, None
    classes: list[str] = []
    if multi_label:
        classes, marks = _marks(spellings, tidy if exact_names else name_key)
        for domain in range(len(domains)):
            own = rows["domain"] == domain
            rows["label"][own] = _rarest(marks, rows["spelling"][own])
    elif is_labelled:
        keys = [tidy(name) if exact_names else name_key(name) for name in spellings]
        rows["label"] = _positions(keys, sorted(set(keys)))[rows["spelling"]]
        usual = _usual_spellings(rows, spellings)
        classes = sorted(usual.values())
        rows["label"] = _positions((usual[i] for i in range(len(usual))), classes)[rows["label"]]

    has_rows = any(entry.row is not None for entry in entries)
    catalogue = Catalogue(
        domains=tuple(domains),
        classes=tuple(classes),
        problems=(),
        spellings=tuple(spellings),
        store=store,
        keys=PackedStrings.pack(entry.key for entry in entries),
        rows=rows,
        group_names=PackedStrings.pack(entry.group for entry in entries),
        table_rows=tuple(entry.row for entry in entries) if has_rows else (),
        marks=marks,
    )
    merged = () if multi_label else _merged_classes(catalogue)
    return replace(catalogue, problems=(*problems, *merged))


def label_text(marks: np.ndarray, classes: Sequence[str]) -> str:
    """One image's labels, such as `sea|?sunset`, from a 1, 0 or -1 for each class."""
    names = (UNSURE * bool(marks[c] < 0) + classes[c] for c in np.flatnonzero(marks).tolist())
    return SEVERAL.join(name for name in names if name != NO_LABELS) or NO_LABELS


def _marks(cells: Sequence[str], key: Callable[[str], str]) -> tuple[list[str], np.ndarray]:
    """The labels in these cells, each in its commonest spelling, and the `marks` of the cells."""
    parts = [cell.split(SEVERAL) for cell in cells]
    for each in parts:
        each += [NO_LABELS] * all(part.startswith(UNSURE) for part in each)
    uses = Counter(tidy(part.removeprefix(UNSURE) or part) for each in parts for part in each)
    usual = {key(name): name for name in sorted(uses, key=lambda name: (uses[name], name))}
    classes = sorted(usual.values())
    places = {key(name): place for place, name in enumerate(classes)}
    marks = np.zeros((len(cells), len(classes)), np.int8)
    for row, each in enumerate(parts):
        for part in sorted(each, key=lambda part: not part.startswith(UNSURE)):
            name = part.removeprefix(UNSURE) or part
            marks[row, places[key(tidy(name))]] = 1 if name == part else -1
    return classes, marks


def _rarest(marks: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """For each of these rows of `marks`, its label that the fewest of them have."""
    distinct, inverse, counts = np.unique(cells, return_inverse=True, return_counts=True)
    given = marks[distinct] == 1
    return np.where(given, counts @ given, np.inf).argmin(axis=1)[inverse]


def _image_folder_order(entry: Entry) -> str:
    """The order of torchvision's ImageFolder, on which DomainBed's split rests."""
    folder, _, name = entry.key.rpartition("/")
    return f"{entry.domain}\0{entry.label}\0{folder}\0{name}\0{entry.part}\0{entry.group}"


def _positions(names: Iterable[str], among: Sequence[str]) -> np.ndarray:
    position = {name: index for index, name in enumerate(among)}
    return np.fromiter((position[name] for name in names), np.int32)


def _first_uses(rows: np.ndarray) -> np.ndarray:
    """The first row of each pair of a domain and a spelling."""
    pairs = rows["domain"].astype(np.int64) << 32 | rows["spelling"]
    return np.unique(pairs, return_index=True)[1]


def _usual_spellings(rows: np.ndarray, spellings: Sequence[str]) -> dict[int, str]:
    """Per label, the spelling that most domains use; then most images; then the last in order."""
    uses = rows[_first_uses(rows)]
    domains = Counter(uses["spelling"].tolist())
    images = np.bincount(rows["spelling"])
    label_of = dict(zip(uses["spelling"].tolist(), uses["label"].tolist(), strict=True))
    rising = sorted(label_of, key=lambda spelling: (domains[spelling], images[spelling], spelling))
    return {label_of[spelling]: tidy(spellings[spelling]) for spelling in rising}


def _merged_classes(catalogue: Catalogue) -> Iterable[Problem]:
    examples: dict[int, dict[str, int]] = {}
    for index in _first_uses(catalogue.rows):
        row = catalogue.rows[index]
        spelling = catalogue.spellings[row["spelling"]]
        examples.setdefault(int(row["label"]), {}).setdefault(spelling, index)
    for label, found in sorted(examples.items()):
        if len(found) > 1:
            name = catalogue.classes[label]
            show = repr if len(set(map(tidy, found))) == len(found) else ascii
            forms = listing(f"{show(form)} in {catalogue.domain(i)}" for form, i in found.items())
            yield Problem(
                "merged_class",
                catalogue.name(next(index for form, index in found.items() if form != name)),
                f"{forms} are read as one class, '{name}'. If they are different classes, "
                "rename them or set data.exact_names=true.",
            )
