"""Where a site stands, for `afield site status` and the web app."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from afield.adaptation.sampling import PURPOSES
from afield.data.problems import counted
from afield.site.images import sample_missing
from afield.site.labels import count_labels
from afield.site.store import Store
from afield.site.versions import describe


def site_status(store: Store, folder: Path) -> dict[str, Any]:
    samples, current = store.samples(), store.current()
    classes = current.details.get("classes", store.get("classes"))
    multi_label = store.get("multi_label", False)
    labels = {purpose: count_labels(samples, purpose, classes, multi_label) for purpose in PURPOSES}
    return {
        "name": folder.resolve().name,
        "images": store.count(),
        "not_asked": store.count() - len(samples),
        "groups": store.get("groups"),
        "classes": classes,
        "multi_label": multi_label,
        "new_classes": [name for name in store.get("new_classes") if name not in classes],
        "comparison": store.get("comparison"),
        "labels": labels,
        "current": current.number,
        "model_id": current.model_id,
        "rule": current.details["rule"],
        "versions": [asdict(x) | {"description": describe(x)} for x in store.versions().values()],
        "criteria": store.get("criteria", []),
        "tests": store.get("tests", []),
        "warnings": _warnings(store, folder, labels),
    }


def _warnings(store: Store, folder: Path, labels: dict[str, Any]) -> list[str]:
    found, count = [], store.count()
    if gone := sample_missing(store, folder)[0]:
        found.append(
            f"Some image files have been moved or deleted, such as {gone[0]}. Their labels are "
            "kept. If they were moved, run `afield site relocate SITE FOLDER`."
        )
    if missing := store.get("missing"):
        found.append(f"The site has no file for {counted(len(missing), 'image')}.")
    if known := store.get("known"):
        found.append(
            f"The original model has already seen {known:,} of the {counted(count, 'image')}, or "
            "others of their groups. They are left out of calibration and testing."
        )
    if unused := sum(each["unused"] for each in labels.values()):
        found.append(
            f"Calibration and testing leave out {counted(unused, 'image')} that the site did not "
            "draw at random, or whose group another step has used."
        )
    return found
