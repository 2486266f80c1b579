"""Groups of related images, where no column gives them: from DICOM headers or file names."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec

from afield.data.catalogue import Entry, GroupKind
from afield.data.images.dicom import read_dataset
from afield.data.images.formats import DICOM_SUFFIXES, HEADER_BYTES, has_image_suffix, sniff_format
from afield.data.images.read import open_binary
from afield.data.loading.threads import chunks, default_threads, map_batches
from afield.data.problems import Problem, counted
from afield.data.readers.group_names import groups_in_names
from afield.data.readers.listing import Listing
from afield.data.settings import NO_COLUMN, DataSettings
from afield.data.stores import FileStore
from afield.errors import missing_extra

_DICOM_TAGS = ("PatientID", "StudyInstanceUID", "SeriesInstanceUID")


def find_groups(found: Listing, where: str, settings: DataSettings) -> None:
    """Give the images that have no group one from DICOM's header or the file's name, in place."""
    are_files = isinstance(found.store, FileStore)
    dicoms = _dicom_places(found, where) if are_files else []
    if settings.group_column == NO_COLUMN:
        return
    by_name = are_files and settings.groups_from_names and "group" not in settings.name_groups
    if found.group_kind == "column" and not (settings.group_column or settings.name_groups):
        _coarsen(found, where, dicoms, by_name)
    _from_dicom(found, where, [place for place in dicoms if not found.entries[place].group])
    if found.group_kind in ("column", "dicom"):
        found.problems += _blank_groups(found, where)
    elif by_name and found.group_kind != "names":
        _from_names(found)


def _coarsen(found: Listing, where: str, dicoms: list[int], by_name: bool) -> None:
    """A column of studies or slides gives way to headers or names that show whose they are."""
    if "'group" in found.group_source.casefold():
        return
    other = Listing([entry._replace(group="") for entry in found.entries], found.store, [])
    _from_dicom(other, where, dicoms)
    if by_name and not other.group_kind:
        _from_names(other)
    pairs = {(a.group, b.group) for a, b in zip(found.entries, other.entries, strict=True)}
    own, theirs = map(set, zip(*pairs, strict=True))
    if "" not in own | theirs and len(theirs) < len(own) == len(pairs):
        found.entries[:] = other.entries
        found.group_kind, found.group_source = other.group_kind, other.group_source
        found.reading += [f"in their place, {clause}" for clause in other.reading]


def _assign(found: Listing, groups: dict[int, str], kind: GroupKind, source: str) -> None:
    for place, group in groups.items():
        found.entries[place] = found.entries[place]._replace(group=group)
    found.note_groups(kind, source)


def _from_names(found: Listing) -> None:
    """Each domain is judged alone, so that a held-out one cannot change the sources' split."""
    by_domain = defaultdict(list)
    for place, entry in enumerate(found.entries):
        by_domain[entry.domain].append(place)
    groups: dict[int, str] = {}
    for places in by_domain.values():
        names = groups_in_names([found.entries[place] for place in places])
        groups |= {place: name for place, name in zip(places, names, strict=True) if name}
    if groups:
        _assign(found, groups, "names", "the file names")
        example = found.entries[min(groups)]
        found.reading.append(
            f"{counted(len(set(groups.values())), 'group')} from the file names, so that "
            f"{example.key} is in the group '{example.group}' "
            "(data.groups_from_names=false turns that off)"
        )


def _from_dicom(found: Listing, where: str, places: list[int]) -> None:
    def ids_of(place: int) -> tuple[str, ...]:
        return _dicom_ids(found.store.name("", found.entries[place].key))

    batches = map_batches(ids_of, chunks(places, 256), default_threads())
    ids = [each for _, results in batches for each in results]
    # De-identification empties a field, or gives all files the same value.
    tags = [n for n in range(len(_DICOM_TAGS)) if len({each[n] for each in ids} - {""}) > 1]
    used = [next((n for n in tags if each[n]), None) for each in ids]
    groups = {p: each[n] for p, each, n in zip(places, ids, used, strict=True) if n is not None}
    if groups:
        source = "DICOM's " + " or ".join(_DICOM_TAGS[n] for n in tags if n in used)
        _assign(found, groups, "dicom", source)
        found.reading.append(f"groups from {source}")
    elif len(places) > 1:
        message = (
            f"{where}: the DICOM files' headers do not tell patients or studies apart, so a "
            "patient's images may be on both sides of the split. Give groups in a manifest or by "
            "data.name_pattern."
        )
        found.problems.append(Problem("no_patients", where, message))


def _blank_groups(found: Listing, where: str) -> Iterator[Problem]:
    if blank := [entry for entry in found.entries if not entry.group]:
        message = (
            f"{where}: {counted(len(blank), 'image')} of {len(found.entries):,}, such as "
            f"{found.store.name(blank[0].domain, blank[0].key)}, get no group from "
            f"{found.group_source}. Each is taken to be unrelated to the others; fill in their "
            "groups if it is not."
        )
        yield Problem("blank_groups", where, message)


def _dicom_places(found: Listing, where: str) -> list[int]:
    places = [place for place, entry in enumerate(found.entries) if _is_dicom(entry, found)]
    if places and find_spec("pydicom") is None:
        _leave_out(found, where, set(places))
        return []
    return places


def _is_dicom(entry: Entry, found: Listing) -> bool:
    if has_image_suffix(entry.key):
        return entry.key.rpartition(".")[2].lower() in DICOM_SUFFIXES
    with suppress(OSError, ValueError), open_binary(found.store.name("", entry.key)) as file:
        return sniff_format(file.read(HEADER_BYTES)) == "DICOM"
    return False


def _dicom_ids(path: str) -> tuple[str, ...]:
    with suppress(Exception), open_binary(path) as file:  # Screening reports a damaged file.
        header = read_dataset(file, stop_before_pixels=True, specific_tags=list(_DICOM_TAGS))
        return tuple(str(header.get(tag) or "").strip(" ^").casefold() for tag in _DICOM_TAGS)
    return ("",) * len(_DICOM_TAGS)


def _leave_out(found: Listing, where: str, places: set[int]) -> None:
    error = missing_extra(f"Reading the DICOM files of {where}", "pydicom", "dicom")
    if 2 * len(places) > len(found.entries):
        raise error
    found.entries = [entry for place, entry in enumerate(found.entries) if place not in places]
    message = f"Left out {counted(len(places), 'file')}. {error}"
    found.problems.append(Problem("other_files", where, message))
