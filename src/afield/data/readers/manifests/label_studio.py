"""Label Studio's CSV and JSON-MIN, which have a row per annotation, the newest first."""

from collections.abc import Iterable, Iterator

from afield.data.images.formats import has_image_suffix
from afield.data.names import name_key
from afield.data.readers.manifests.columns import likeliest_labels, may_be_label, peeked
from afield.data.readers.manifests.exports import LABEL_STUDIO
from afield.data.readers.manifests.table import Manifest, Row

_OWN_COLUMNS = {
    "id",
    "annotator",
    "annotationid",
    "createdat",
    "updatedat",
    "leadtime",
    "agreement",
}


def one_row_per_task(table: Manifest) -> Manifest:
    """The table with each task's newest annotation."""
    names = [name.strip() for name in table.header.cells]
    head, rows = peeked(_first_rows(table.rows, list(map(name_key, names)).index("id")))
    annotations = table.annotations
    if not annotations:  # A CSV does not say which columns were imported and which annotated.
        annotations = tuple(
            name
            for position, name in enumerate(names)
            if name_key(name) not in _OWN_COLUMNS
            and may_be_label(name, [row.cell(position) for row in head])
        )
        best = likeliest_labels(annotations)
        if list(map(name_key, best)) == ["choice"]:  # The name in Label Studio's template.
            annotations = best
    return table._replace(rows=rows, kind=LABEL_STUDIO, skips_blanks=True, annotations=annotations)


def _first_rows(rows: Iterable[Row], position: int) -> Iterator[Row]:
    """Ids start again in each project, so in joined exports the image must be the same too."""
    seen = set()
    for row in rows:
        task = (row.cell(position), *filter(has_image_suffix, row.cells))
        if task not in seen or not task[0]:
            seen.add(task)
            yield row
