"""DICOM files in a listing: the patient is the group."""

from contextlib import suppress
from importlib.util import find_spec

from afield.data.catalogue import Entry
from afield.data.images.dicom import read_dataset
from afield.data.images.formats import (
    DICOM_SUFFIXES,
    HEADER_BYTES,
    has_image_suffix,
    sniff_format,
)
from afield.data.images.read import open_binary
from afield.data.loading.threads import chunks, default_threads, map_batches
from afield.data.problems import Problem, counted
from afield.data.readers.listing import Listing
from afield.data.settings import NO_COLUMN, DataSettings
from afield.errors import missing_extra


def group_by_patient(found: Listing, where: str, settings: DataSettings) -> None:
    """Give DICOM files that have no group their PatientID, in place."""
    entries = found.entries
    places = [place for place, entry in enumerate(entries) if _is_dicom(entry, found)]
    if not places:
        return
    if find_spec("pydicom") is None:
        _leave_out(found, where, set(places))
        return
    places = [place for place in places if not entries[place].group]
    if settings.group_column == NO_COLUMN or not places:
        return

    def patient_of(place: int) -> str:
        return _patient(found.store.name("", entries[place].key))

    batches = map_batches(patient_of, chunks(places, 256), default_threads())
    patients = [patient for _, results in batches for patient in results]
    if len(set(patients) - {""}) > 1:
        for place, patient in zip(places, patients, strict=True):
            entries[place] = entries[place]._replace(group=patient)
        found.reading.append("groups from DICOM's PatientID")
        found.note_groups("dicom", "DICOM's PatientID")
    elif len(places) > 1 and any(patients):
        message = (
            f"{where}: the DICOM files all have the same PatientID, so a patient's images "
            "may be on both sides of the split. Give groups in a manifest or by data.name_pattern."
        )
        found.problems.append(Problem("no_patients", where, message))


def _is_dicom(entry: Entry, found: Listing) -> bool:
    if has_image_suffix(entry.key):
        return entry.key.rpartition(".")[2].lower() in DICOM_SUFFIXES
    with suppress(OSError, ValueError), open_binary(found.store.name("", entry.key)) as file:
        return sniff_format(file.read(HEADER_BYTES)) == "DICOM"
    return False


def _patient(path: str) -> str:
    with suppress(Exception), open_binary(path) as file:  # Screening reports a damaged file.
        header = read_dataset(file, stop_before_pixels=True, specific_tags=["PatientID"])
        return str(header.get("PatientID") or "").strip().casefold()
    return ""


def _leave_out(found: Listing, where: str, places: set[int]) -> None:
    error = missing_extra(f"Reading the DICOM files of {where}", "pydicom", "dicom")
    if 2 * len(places) > len(found.entries):
        raise error
    found.entries = [entry for place, entry in enumerate(found.entries) if place not in places]
    message = f"Left out {counted(len(places), 'file')}. {error}"
    found.problems.append(Problem("other_files", where, message))
