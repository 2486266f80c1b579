"""A site's labels as files: importing what others labelled, and exporting."""

import logging
import shlex
from pathlib import Path
from typing import Any

from afield.adaptation.sampling import PURPOSES
from afield.config.options import Assignments, parse_assignments
from afield.data.images.read import LARGEST, read_image
from afield.data.names import name_key
from afield.data.open import DataSource, open_data, open_images
from afield.data.problems import condense, counted
from afield.data.readers.unlabelled import read_tables
from afield.data.settings import data_settings
from afield.errors import AfieldError, listing
from afield.site.images import path_of
from afield.site.store import LABELLED, NONE_OF_THESE, SKIPPED, WAITING, Store
from afield.views.labelling import labelling_page, picture_url
from afield.views.spreadsheet import as_csv, could_run, path_cell

log = logging.getLogger(__name__)

NEW_CLASS = "new class"
_COLUMNS = ("path", "label", "status", "purpose", "random")


def read_labels(data: DataSource, set: Assignments, multi_label: bool) -> list[dict[str, Any]]:
    """For each answer in DATA: its path, label, status, and its purpose if the table has one."""
    values = {"data.blank_label": "" if multi_label else "skip", **parse_assignments(set)}
    values["data.multi_label"] = "always" if multi_label else "never"
    settings = data_settings(values, "labels")
    catalogue = open_data(data, settings)
    for problem in condense(catalogue.problems):
        log.warning("%s", problem.message)
    cells: dict[str, dict[str, str]] = {}
    if read_tables(data, settings) is not data:
        table = open_images(data, settings)
        for index in range(len(table)):
            row = (table.row(index) or {}).items()
            cells[table.name(index)] = {name_key(k): str(x).strip().lower() for k, x in row}

    def answer(path: str, label: str | None) -> dict[str, Any]:
        own = cells.get(path, {})
        purpose = own["purpose"] if own.get("purpose") in PURPOSES else None
        if label is None:
            status = own["status"] if own.get("status") in (NONE_OF_THESE, SKIPPED) else WAITING
        else:
            status = NEW_CLASS if own.get("status") == NEW_CLASS else LABELLED
            # A quote keeps a spreadsheet from running a class such as "+".
            label = label[1:] if label[0] == "'" and could_run(label[1:]) else label
        return {"path": path, "label": label, "status": status, "purpose": purpose}

    answers = [answer(catalogue.name(i), catalogue.label(i)) for i in range(len(catalogue))]
    answers += [answer(path, None) for path in catalogue.skipped]
    return [each for each in answers if each["status"] != WAITING]


def require_agreement(images: list[int], answers: list[dict[str, Any]]) -> None:
    """Copies of a file are one image, so they cannot have two labels."""
    first: dict[int, dict[str, Any]] = {}
    for image, answer in zip(images, answers, strict=True):
        other = first.setdefault(image, answer)
        if name_key(other["label"] or "") != name_key(answer["label"] or ""):
            raise AfieldError(
                f"{other['path']} and {answer['path']} are the same image, but have different "
                "labels. No label was stored. Correct or remove one of them."
            )


def not_of_site(paths: list[Any]) -> AfieldError:
    return AfieldError(
        f"The site does not have {counted(len(paths), 'image')} of those labelled: "
        f"{listing(paths, 3)}. No label was stored. Check the paths, or add the images with "
        "`afield site add SITE IMAGES`."
    )


def labels_as_csv(store: Store, folder: Path, purpose: str | None) -> str:
    """A row for each answered image. Linked images share a name in the column `group`."""
    new, rows = store.get("new_classes"), []
    samples = [x for x in store.samples() if x.status != WAITING and purpose in (None, x.purpose)]
    names = {each.group: name for each in samples for name in store.group_names(each.image)}
    for each in samples:
        status = NEW_CLASS if each.label in new else each.status
        path = path_cell(path_of(store, folder, each.image))
        cells = path, each.label or "", status, each.purpose, str(each.random).lower()
        group = {"group": names.get(each.group, f"unnamed {each.group}")} if names else {}
        rows.append(dict(zip(_COLUMNS, cells, strict=True)) | group)
    return as_csv(rows) if rows else ",".join(_COLUMNS) + "\n"


def page_for(
    paths: list[str],
    classes: list[str],
    folder: Path,
    multi_label: bool,
    intensity: str,
    channels: list[int],
) -> str:
    """A labelling page whose CSV `read_labels` reads."""
    decoded = (
        read_image(path, intensity=intensity, channels=channels, min_size=LARGEST) for path in paths
    )
    images = [{"path": x, "picture": picture_url(y)} for x, y in zip(paths, decoded, strict=True)]
    command = shlex.join(["afield", "site", "import", str(folder), "labels.csv"])
    return labelling_page(
        images,
        classes,
        title=f"Site {folder.resolve().name}",
        command=command,
        multi_label=multi_label,
    )
