"""The acceptance test of a site's current version, on the images that were drawn for it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from afield.data.problems import counted
from afield.errors import AfieldError
from afield.evaluation.result import Evaluation
from afield.site.images import locate, missing_files, places
from afield.site.labels import usable
from afield.site.store import LABELLED, NONE_OF_THESE, SKIPPED, WAITING, Store, Version
from afield.site.versions import describe


def held_out_data(store: Store, folder: Path) -> tuple[tuple[list[str], ...], list[str]]:
    """The test images as columns for `evaluate`, and what a reader of the report must know."""
    samples, current = usable(store.samples(), "test"), store.current()
    answered = [each for each in samples if each.status in (LABELLED, NONE_OF_THESE)]
    if not answered:
        raise AfieldError(
            "The site has no test labels. Label some in `afield site open`, or ask for images "
            "with the purpose 'test'."
        )
    files = {each.image: locate(store, folder, each.image) for each in answered}
    missing = [image for image, path in files.items() if path is None]
    if len(missing) == len(files) or set(missing) - set(store.get("missing", ())):
        example = places(store, folder, missing[0])[0]
        raise AfieldError(missing_files(example, len(missing), len(files) - len(missing)))
    answered = [each for each in answered if files[each.image]]
    name = folder.resolve().name
    columns = (
        [path for path in files.values() if path],
        [each.label or NONE_OF_THESE for each in answered],
        [name] * len(answered),
        [f"site group {each.group}" for each in answered],
    )
    notes = [
        f"Site {name}, version {current.number}. {describe(current)}",
        f"The test images were drawn at random from the site's {counted(store.count(), 'image')}. "
        "No image or group was used to fit the model or to choose its threshold.",
    ]
    return columns, notes


def caveats(store: Store) -> list[str]:
    samples, found = usable(store.samples(), "test"), []
    if skipped := sum(each.status == SKIPPED for each in samples):
        found.append(
            f"The labeller was not sure of {counted(skipped, 'test image')}, which the figures "
            "leave out. If such images are the hard ones, the figures are too good."
        )
    missing = set(store.get("missing", ()))
    if lost := sum(each.image in missing and each.status != WAITING for each in samples):
        found.append(f"The figures leave out {counted(lost, 'test image')} whose file is missing.")
    if added := store.count() - min(each.population for each in samples):
        found.append(
            f"Since the first test image was drawn, the site has gained {counted(added, 'image')}. "
            "The test represents the older images more than those."
        )
    current = store.current().number
    if others := {each["version"] for each in store.get("tests", [])} - {current}:
        found.append(
            f"These images have also tested {counted(len(others), 'other version')}. Choosing a "
            "version by its test result makes that result too good."
        )
    return found


def record_test(store: Store, version: Version, require: Sequence[str], found: Evaluation) -> None:
    entry: dict[str, Any] = {
        "version": version.number,
        "images": sum(found.images.values()),
        "criteria": list(require),
        "verdict": found.verdict,
    }
    tests = store.get("tests", [])
    if not (tests and entry.items() <= tests[-1].items()):
        entry["created"] = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        store.put("tests", [*tests, entry])
    store.put("criteria", list(require))
