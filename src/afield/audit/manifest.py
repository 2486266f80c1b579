"""Writing how the data was read as a plain manifest."""

import os
from collections.abc import Sequence
from pathlib import Path

from afield.data.catalogue import Catalogue, Entry
from afield.data.names import Part
from afield.storage.outputs import OutputFile
from afield.views.spreadsheet import csv_writer, path_cell, text_cell

_PARTS = {Part.NONE: "", Part.TRAIN: "train", Part.VALIDATION: "val", Part.TEST: "test"}


def write_manifest(output: OutputFile, catalogue: Catalogue, entries: Sequence[Entry]) -> None:
    """A CSV file that needs no setting. `entries` are those that the catalogue was built from."""
    optional = {"group": catalogue.groups.any(), "split": catalogue.parts.any()}
    header = ["path", "label", "domain", *(name for name, is_used in optional.items() if is_used)]
    start = output.path.parent.resolve()
    with (
        output.writing() as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv_writer(file)
        writer.writerow(header)
        for index in range(len(catalogue)):
            entry = entries[catalogue.rows["key"][index]]
            label = catalogue.label(index)
            texts = {"label": label, "domain": entry.domain, "group": entry.group}
            cells = {name: text_cell(text) for name, text in texts.items()}
            cells["path"] = path_cell(_from(start, catalogue.name(index)))
            cells["split"] = _PARTS[entry.part]
            writer.writerow(cells[name] for name in header)


def _from(start: Path, name: str) -> str:
    """Relative where the file is below `start`, so that they can be moved together."""
    path = Path(os.path.abspath(name))  # noqa: PTH100 (a link to an image keeps its name)
    return (path.relative_to(start) if path.is_relative_to(start) else path).as_posix()
