"""Laying cells out as tables of text: one for each data set, and one across them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from afield.errors import listing
from afield.studies.index import SMOKE_NOTICE
from afield.studies.report.cells import ALL_DATA, AVERAGE, Cell
from afield.studies.report.records import Study
from afield.studies.report.selection import TITLES
from afield.views.tables import Table

_COLUMNS_ARE = {
    "holdout": "",
    "single-source": "Each column trains on that domain alone, and is the mean over the others.",
    "within-domain": "Each column trains and tests within that domain.",
}


def heading(cell: Cell) -> str:
    """A cell's column, told apart from the average even where a domain has that name."""
    return (
        f"{AVERAGE} (domain)" if cell.holdout == AVERAGE and not cell.is_average else cell.holdout
    )


def tables_of(cells: Sequence[Cell], study: Study, published: bool) -> list[Table]:
    tables = []
    for rule in dict.fromkeys(cell.selection for cell in cells):
        under_rule = [cell for cell in cells if cell.selection == rule]
        for dataset in study.index.domains:
            if own := [(heading(cell), cell) for cell in under_rule if cell.dataset == dataset]:
                tables.append(_table(dataset, own, study, published))
        across = [
            (AVERAGE if cell.dataset == ALL_DATA else cell.dataset, cell)
            for cell in under_rule
            if cell.is_average
        ]
        if any(name == AVERAGE for name, _ in across):
            tables.append(_table("All data sets", across, study, published))
    return tables


def _table(name: str, cells: list[tuple[str, Cell]], study: Study, published: bool) -> Table:
    index = study.index
    columns = list(dict.fromkeys(column for column, _ in cells))
    lines: dict[str, dict[str, Cell]] = defaultdict(dict)
    for column, cell in cells:
        lines[cell.row][column] = cell
    baseline = next((cell.baseline for _, cell in cells if cell.baseline), None)
    rows = [
        [row, *(_figure(line.get(column), published) for column in columns)]
        + ([_difference(line.get(columns[-1]))] if baseline else [])
        for row, line in lines.items()
    ]
    seeds = max(cell.runs for _, cell in cells)
    notes = [
        SMOKE_NOTICE if index.smoke else "",
        f"Accuracy in percent, mean ± standard error over {seeds} seeds."
        if seeds > 1
        else "Accuracy in percent. With one seed, differences may well be noise.",
        _COLUMNS_ARE[index.protocol],
        "Differences are paired by seed, with a 95% interval." if baseline and seeds > 1 else "",
        "In brackets, the published figure." if published else "",
        *_backbones(study, lines),
        *_gaps(cells),
    ]
    title = ": ".join(filter(None, (index.title, f"{name}, {TITLES[cells[0][1].selection]}")))
    header = ["", *columns] + ([f"against {baseline}"] if baseline else [])
    return Table(title, header, rows, [note for note in notes if note])


def _figure(cell: Cell | None, published: bool) -> str:
    if cell is None:
        return ""
    text = "" if cell.mean is None else f"{100 * cell.mean:.1f}"
    if cell.error is not None:
        text += f" ± {100 * cell.error:.1f}"
    if cell.missing:
        text = f"{text or 'missing'}*"
    if published and cell.published is not None:
        text += f" ({100 * cell.published:.1f})"
    return text.strip()


def _difference(cell: Cell | None) -> str:
    if cell is None or cell.difference is None:
        return ""
    if cell.difference_interval is None:
        return f"{100 * cell.difference:+.1f}"
    low, high = cell.difference_interval
    return f"{100 * cell.difference:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}]"


def _backbones(study: Study, rows: Iterable[str]) -> list[str]:
    users: dict[str, dict[str, None]] = defaultdict(dict)
    for place in study.index.places:
        if (record := study.records.get(place.run)) and record.backbone and place.row in rows:
            users[record.backbone][place.row] = None
    if len(users) == 1:
        return [f"Backbone: {backbone}." for backbone in users]
    return [f"{listing(labels, 30)}: {backbone}." for backbone, labels in users.items()]


def _gaps(cells: list[tuple[str, Cell]]) -> list[str]:
    """One note for each row and kind of gap. An average's gap follows from its columns'."""
    gaps: dict[tuple[str, str], list[str]] = defaultdict(list)
    for column, cell in cells:
        if cell.missing and not (cell.is_average and column == AVERAGE):
            gaps[cell.row, cell.missing].append(column)
    return [f"* {row} on {listing(columns)}: {what}." for (row, what), columns in gaps.items()]
