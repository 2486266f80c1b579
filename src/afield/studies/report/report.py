"""`afield.report`: a study's tables and plots."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from afield.errors import AfieldError, listing, needing_extras, unknown_name
from afield.files import PathLike
from afield.storage.outputs import OutputFile
from afield.studies.report.cells import AVERAGE, Cell, tabulate, target_of
from afield.studies.report.collect import collect
from afield.studies.report.selection import RULES, Study
from afield.studies.report.tables import heading, tables_of
from afield.views.pages import data_frame, data_url, render_page
from afield.views.spreadsheet import as_csv
from afield.views.tables import FORMATS as TABLE_FORMATS

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

FORMATS = (*TABLE_FORMATS, "html", "csv", "json")
_MOST_SKIPS_NAMED = 20


@dataclass(frozen=True)
class Report:
    """A study's results. `cells` are what `--json` prints; `skipped` names what was left out."""

    cells: list[Cell]
    skipped: list[str]
    study: Study
    published: bool = False

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(cell) | {"smoke": self.study.index.smoke} for cell in self.cells]

    def render(self, format: str = "terminal") -> str:
        """The tables as terminal text, markdown, latex or html, or the cells as csv or json."""
        if format not in FORMATS:
            raise unknown_name("format", format, FORMATS)
        if format == "json":
            return json.dumps(self.to_json(), indent=2) + "\n"
        if format == "csv":
            return as_csv([_flat(cell) for cell in self.to_json()])
        tables = tables_of(self.cells, self.study, self.published)
        if format == "html":
            pictures = [data_url(figure) for _, figure in self._figures()]
            return render_page("study.html", tables=tables, pictures=pictures)
        return TABLE_FORMATS[format](tables)

    def to_pandas(self) -> "pandas.DataFrame":
        """The cells as a data frame, with the columns of the CSV format."""
        return data_frame(map(_flat, self.to_json()))

    def _repr_html_(self) -> str:
        """The tables, as a notebook shows them."""
        tables = tables_of(self.cells, self.study, self.published)
        return render_page("study_tables.html", tables=tables)

    @needing_extras("Plotting")
    def save_plots(self, folder: PathLike, *, overwrite: bool = False) -> list[Path]:
        """For each data set, bars by column, and accuracy against each setting of a grid."""
        from afield.runs.train import folder_name
        from afield.views.plots import save_figure

        plots = {
            OutputFile(Path(folder, f"{folder_name([name])}.png"), "a plot", overwrite=overwrite): x
            for name, x in self._figures()
        }
        for output, figure in plots.items():
            with output.writing() as partial:
                save_figure(figure, partial, format="png", dpi=150)
        return [output.path for output in plots]

    def _figures(self) -> Iterator[tuple[str, "Figure"]]:
        from afield.views.plots import bars, lines

        index, rule = self.study.index, self.cells[0].selection
        mark = " (smoke run)" if index.smoke else " (oracle)" if rule == "oracle" else ""
        for dataset in index.domains:
            heights: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
            for cell in self.cells:
                if (cell.dataset, cell.selection) == (dataset, rule) and cell.mean is not None:
                    heights[cell.row][heading(cell)] = cell.mean, cell.error or 0.0
            if heights:
                yield dataset, bars(heights, dataset + mark)
            for key in index.plotted:
                if curves := _by_setting(self.study, dataset, key):
                    yield f"{dataset}-{key}", lines(curves, key, dataset + mark)


def report(
    folder: PathLike,
    *,
    selection: str | None = None,
    baseline: str | None = None,
    published: bool = False,
) -> Report:
    """Tabulate a sweep, a folder of runs, or a sweep that DomainBed recorded.

    Args:
        selection: "validation", "leave-one-out" or "oracle"; by default all that the runs allow.
        baseline: The row that the others are compared with; by default the plan's, or the first.
        published: Add the rows that the plan only quotes, and show its published figures.
    """
    if selection not in (None, *RULES):
        raise unknown_name("selection rule", selection, RULES)
    study = collect(Path(folder).expanduser())
    for message in study.skipped[:_MOST_SKIPS_NAMED]:
        log.warning("%s Skipped.", message)
    if len(study.skipped) > _MOST_SKIPS_NAMED:
        log.warning("Skipped %d more.", len(study.skipped) - _MOST_SKIPS_NAMED)

    rows = list(dict.fromkeys(place.row for place in study.index.places))
    baseline = baseline or study.index.baseline or rows[0]
    if baseline not in rows:
        raise unknown_name("row", baseline, rows)
    possible = _possible_rules(study)
    if selection and selection not in possible:
        raise AfieldError(
            f"The runs in {folder} allow only the selection by {listing(possible)}. The oracle "
            "needs train.track_holdout, and leave-one-out also a plan with leave_one_out = true."
        )
    rules = [selection] if selection else possible
    cells = [cell for rule in rules for cell in tabulate(study, rule, baseline)]
    return Report(_with_published(cells, study, published), study.skipped, study, published)


def _possible_rules(study: Study) -> list[str]:
    tracked = any(record.checkpoints for record in study.records.values())
    paired = any(place.validates_on for place in study.index.places)
    return ["validation"] + ["leave-one-out"] * paired + ["oracle"] * tracked


def _with_published(cells: list[Cell], study: Study, add_rows: bool) -> list[Cell]:
    """Add the papers' figures, which exist only for selection by source validation."""
    quoted = {
        (dataset, row, "validation", column): value
        for row, datasets in study.index.published.items()
        for dataset, columns in datasets.items()
        for column, value in columns.items()
    }
    cells = [
        replace(cell, published=quoted.get((cell.dataset, cell.row, cell.selection, cell.holdout)))
        for cell in cells
    ]
    measured = {cell.row for cell in cells}
    shown = {(cell.dataset, cell.selection, cell.holdout) for cell in cells}
    return cells + [
        Cell(dataset, row, rule, column, is_average=column == AVERAGE, published=value)
        for (dataset, row, rule, column), value in quoted.items()
        if add_rows and row not in measured and (dataset, rule, column) in shown
    ]


def _by_setting(study: Study, dataset: str, key: str) -> dict[str, dict[Any, float]]:
    """For each row, held-out accuracy at each value of a setting, averaged over all else."""
    results: dict[str, dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    for place in study.index.places:
        wanted = place.dataset == dataset and key in place.searched and not place.validates_on
        if wanted and (record := study.records.get(place.run)):
            target = target_of(study, dataset, place.column, [place])
            results[place.row][str(place.searched[key])].append(target.mean(record.chosen.test))
    return {row: {x: fmean(ys) for x, ys in points.items()} for row, points in results.items()}


def _flat(cell: dict[str, Any]) -> dict[str, Any]:
    low, high = cell.pop("difference_interval") or (None, None)
    del cell["by_seed"], cell["chosen"]
    last = {name: cell.pop(name) for name in ("p_value", "p_holm", "warning")}
    return cell | {"difference_low": low, "difference_high": high} | last
