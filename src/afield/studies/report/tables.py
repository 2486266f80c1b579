"""Laying cells out as tables of text: one for each data set, and one across them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from afield.errors import listing
from afield.studies.index import SMOKE_NOTICE
from afield.studies.report.cells import ALL_DATA, AVERAGE, Cell
from afield.studies.report.selection import TITLES, Study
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
    last = [line.get(columns[-1]) for line in lines.values()]
    comparisons = {f"against {baseline}": list(map(_difference, last))} if baseline else {}
    if tested := any(cell and cell.p_holm is not None for cell in last):
        comparisons["p"] = list(map(_p_value, last))
    rows = [
        [row, *(_figure(line.get(column), published) for column in columns), *compared]
        for (row, line), *compared in zip(lines.items(), *comparisons.values(), strict=True)
    ]
    untested = any(
        cell and cell.baseline and cell.runs > 1 and cell.p_value is None for cell in last
    )
    seeds = max(cell.runs for _, cell in cells)
    notes = [
        SMOKE_NOTICE if index.smoke else "",
        f"Accuracy in percent, mean ± standard error over {seeds} seeds."
        if seeds > 1
        else "Accuracy in percent. With one seed, differences may well be noise.",
        _COLUMNS_ARE[index.protocol],
        "Differences in the average are paired by seed, with a 95% interval; p is that of a paired "
        "t-test, with Holm's correction over the rows."
        if tested
        else "",
        "Where the seeds' differences are all equal, they give no interval." if untested else "",
        "In brackets, the published figure." if published else "",
        *_backbones(study, lines),
        *_gaps(cells),
        *(f"! {cell.row} on {column}. {cell.warning}" for column, cell in cells if cell.warning),
    ]
    title = ": ".join(filter(None, (index.title, f"{name}, {TITLES[cells[0][1].selection]}")))
    return Table(
        title,
        ["", *columns, *comparisons],
        rows,
        [note for note in notes if note],
        bold=_best(list(lines.values()), columns),
        key=f"{index.title} {name} {cells[0][1].selection}",
        math=index.math,
    )


def _best(lines: list[dict[str, Cell]], columns: list[str]) -> frozenset[tuple[int, int]]:
    """Where each column's highest complete figures are. Those that print alike tie."""
    best = set()
    for place, column in enumerate(columns, start=1):
        figures = {
            number: round(100 * cell.mean, 1)
            for number, line in enumerate(lines)
            if (cell := line.get(column)) and cell.mean is not None and not cell.missing
        }
        if len(figures) > 1:
            highest = max(figures.values())
            best |= {(number, place) for number, figure in figures.items() if figure == highest}
    return frozenset(best)


def _figure(cell: Cell | None, published: bool) -> str:
    if cell is None:
        return ""
    text = "" if cell.mean is None else f"{100 * cell.mean:.1f}"
    if cell.error is not None:
        text += f" ± {100 * cell.error:.1f}"
    if cell.missing:
        text = f"{text or 'missing'}*"
    if cell.warning:
        text += "!"
    if published and cell.published is not None:
        text += f" ({100 * cell.published:.1f})"
    return text.strip()


def _difference(cell: Cell | None) -> str:
    if cell is None or cell.difference is None:
        return ""
    text = f"{100 * cell.difference:+.1f}"
    if cell.difference_interval is None or cell.p_value is None:
        return text
    # Rounded outwards, so that it never looks narrower than it is.
    low, high = (1000 * end for end in cell.difference_interval)
    return f"{text} [{math.floor(low) / 10:+.1f}, {math.ceil(high) / 10:+.1f}]"


def _p_value(cell: Cell | None) -> str:
    if cell is None or cell.p_holm is None:
        return ""
    return "<0.001" if cell.p_holm < 0.001 else f"{cell.p_holm:.3f}"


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
