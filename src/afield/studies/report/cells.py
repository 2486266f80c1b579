"""A study's figures: mean and standard error over seeds, and paired differences from a baseline."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from statistics import fmean, pstdev, stdev
from typing import Any, NamedTuple

from afield.errors import listing
from afield.metrics.intervals import mean_interval
from afield.studies.index import RunSlot
from afield.studies.report.selection import Candidate, Study, Target, select

AVERAGE = "average"
ALL_DATA = "all"
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Cell:
    """One figure of a table. Accuracies are fractions.

    Attributes:
        holdout: The column's domain, or "average" where `is_average`.
        mean: Over seeds; None if no seed has a result.
        error: DomainBed's standard error: population std / √runs. None for one seed.
        runs: The number of seeds.
        chosen: By seed, the `run` that the rule chose and its `searched` settings.
        missing: What the figure lacks, in words.
        difference: The mean, over shared seeds, of this row minus the baseline.
        difference_interval: Student's 95% interval of that mean.
        published: The figure that the plan quotes from a paper.
        p_value: Of the two-sided paired t-test against the baseline.
        p_holm: That, with Holm's correction for all the comparisons in the column.
        warning: What went wrong in the chosen runs, such as a divergence.
    """

    dataset: str
    row: str
    selection: str
    holdout: str
    mean: float | None = None
    error: float | None = None
    runs: int = 0
    is_average: bool = False
    by_seed: dict[int, float] = field(default_factory=dict)
    chosen: dict[int, dict[str, Any]] = field(default_factory=dict)
    missing: str | None = None
    baseline: str | None = None
    difference: float | None = None
    difference_interval: tuple[float, float] | None = None
    published: float | None = None
    p_value: float | None = None
    p_holm: float | None = None
    warning: str | None = None


def target_of(study: Study, dataset: str, column: str, places: Sequence[RunSlot]) -> Target:
    index = study.index
    others = tuple(name for name in index.domains[dataset] if name != column)
    if index.protocol == "single-source":
        record = next((study.records[p.run] for p in places if p.run in study.records), None)
        return Target(tuple(record.chosen.test) if record else others, ())
    planned = tuple({place.validates_on: None for place in places if place.validates_on})
    # A sweep's index lists every run that it needs; other folders only those that are there.
    return Target((column,), planned if index.fingerprints else others)


def tabulate(study: Study, rule: str, baseline: str) -> list[Cell]:
    """Every cell under one rule: by data set and row, the columns and then their average."""
    grouped: dict[tuple[str, str, str], list[RunSlot]] = defaultdict(list)
    rows: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    columns: dict[str, set[str]] = defaultdict(set)
    for place in study.index.places:
        grouped[place.dataset, place.row, place.column].append(place)
        rows[place.dataset][place.row].add(place.seed)
        columns[place.dataset].add(place.column)

    cells, averages = [], defaultdict(list)
    for dataset in rows:
        for row, seeds in rows[dataset].items():
            line = [
                _cell(study, Cell(dataset, row, rule, name), grouped[dataset, row, name], seeds)
                for name in study.index.domains[dataset]
                if name in columns[dataset]
            ]
            line = _marked_if_releases_mix(study, line)
            averages[row].append(_average(dataset, line, len(line)))
            cells += [*line, averages[row][-1]]
    if len(rows) > 1:
        cells += [_average(ALL_DATA, line, len(rows)) for line in averages.values()]
    return _against(baseline, cells)


def _marked_if_releases_mix(study: Study, row: list[Cell]) -> list[Cell]:
    runs = (choice["run"] for cell in row for choice in cell.chosen.values())
    releases = sorted({release for run in runs for release in study.records[run].releases})
    if len(releases) < 2:
        return row
    text = f"This row mixes runs of the afield releases {listing(releases)}."
    return [replace(row[0], warning=f"{row[0].warning or ''} {text}".strip()), *row[1:]]


def _cell(study: Study, blank: Cell, places: list[RunSlot], seeds: set[int]) -> Cell:
    candidates: dict[int, dict[int, Candidate]] = {seed: defaultdict(Candidate) for seed in seeds}
    troubles: dict[int, Counter[str]] = defaultdict(Counter)
    for place in places:
        if place.validates_on and blank.selection != "leave-one-out":
            continue
        record, candidate = study.records.get(place.run), candidates[place.seed][place.candidate]
        if place.validates_on is None:
            candidate.run = record
        else:
            candidate.without[place.validates_on] = record
        if record is None or not record.complete:
            troubles[place.seed][study.absent.get(place.run, "unfinished")] += 1

    target = target_of(study, blank.dataset, blank.holdout, places)
    expected = len({number for each in candidates.values() for number in each})
    own = {(place.seed, place.candidate): place for place in places if not place.validates_on}
    chosen: dict[int, dict[str, Any]] = {}
    by_seed, lacks = {}, defaultdict(list)
    for seed in sorted(seeds):
        ranked = select(blank.selection, candidates[seed], target)
        if judged := len(ranked):
            winner, by_seed[seed] = ranked[-1]
            chosen[seed] = {"run": own[seed, winner].run, "searched": own[seed, winner].searched}
        if troubles[seed]:
            lacks[", ".join(f"{n} {why}" for why, n in sorted(troubles[seed].items()))].append(seed)
        elif not candidates[seed]:
            lacks["no run"].append(seed)
        elif judged < expected:
            lacks[
                f"{expected - judged} of {expected} candidates lack the runs for this rule"
            ].append(seed)
    missing = "; ".join(f"seed {listing(which, 5)}: {what}" for what, which in lacks.items())
    warning = " ".join(
        f"Seed {seed}: {text}"
        for seed, choice in chosen.items()
        for text in study.records[choice["run"]].warnings
    )
    cell = replace(blank, missing=missing or None, chosen=chosen, warning=warning or None)
    return _with_figures(cell, by_seed)


def _with_figures(cell: Cell, by_seed: Mapping[int, float]) -> Cell:
    values = list(by_seed.values())
    return replace(
        cell,
        by_seed=dict(by_seed),
        runs=len(values),
        mean=fmean(values) if values else None,
        error=pstdev(values) / math.sqrt(len(values)) if len(values) > 1 else None,
    )


def _average(dataset: str, line: Sequence[Cell], expected: int) -> Cell:
    """The mean of the cells' means. Its error is over the seeds that all of them have."""
    blank = Cell(dataset, line[0].row, line[0].selection, AVERAGE, is_average=True)
    means = [cell.mean for cell in line if cell.mean is not None]
    lacking = [cell.dataset if cell.is_average else cell.holdout for cell in line if cell.missing]
    missing = f"incomplete in {listing(lacking)}" if lacking else None
    if len(means) < expected:
        return replace(blank, missing=missing or "not run on every data set")
    shared = sorted(set.intersection(*(set(cell.by_seed) for cell in line)))
    by_seed = {seed: fmean(cell.by_seed[seed] for cell in line) for seed in shared}
    return replace(_with_figures(blank, by_seed), mean=fmean(means), missing=missing)


def _against(baseline: str, cells: Sequence[Cell]) -> list[Cell]:
    """The cells with their comparisons. Those of one column are a family for Holm's correction."""
    columns: dict[tuple[str, str, bool], dict[str, int]] = defaultdict(dict)
    for place, cell in enumerate(cells):
        columns[cell.dataset, cell.holdout, cell.is_average][cell.row] = place
    compared = list(cells)
    for places in (each for each in columns.values() if baseline in each):
        base, tests = cells[places.pop(baseline)].by_seed, {}
        for place in places.values():
            if gaps := [x - base[seed] for seed, x in cells[place].by_seed.items() if seed in base]:
                tests[place] = paired_test(gaps)
        adjusted = holm([test.p_value for test in tests.values()])
        for (place, test), p_holm in zip(tests.items(), adjusted, strict=True):
            compared[place] = replace(
                cells[place],
                baseline=baseline,
                difference=test.difference,
                difference_interval=test.interval,
                p_value=test.p_value,
                p_holm=p_holm,
            )
    return compared


class PairedTest(NamedTuple):
    """The mean difference, with Student's 95% interval and the two-sided p-value."""

    difference: float
    interval: tuple[float, float] | None = None
    p_value: float | None = None


def paired_test(gaps: Sequence[float]) -> PairedTest:
    """From each seed's difference in accuracy.

    Accuracies are counts, so a few seeds can give equal differences by chance. Those say nothing of
    the spread, and get neither interval nor p-value, unless the rows agree in every seed.
    """
    from scipy.special import stdtr

    mean, interval = fmean(gaps), mean_interval(gaps)
    if interval is None or stdev(gaps) < _ROUNDING:
        return PairedTest(mean, None if any(gaps) else interval)
    statistic = abs(mean) / stdev(gaps) * math.sqrt(len(gaps))
    low, high = interval
    p_value = 2 * float(stdtr(len(gaps) - 1, -statistic))
    return PairedTest(mean, (max(low, -1.0), min(high, 1.0)), p_value)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Each p-value adjusted for all these comparisons. One without a p-value counts among them."""
    rising = sorted((p, place) for place, p in enumerate(p_values) if p is not None)
    scaled = (min(1.0, (len(p_values) - rank) * p) for rank, (p, _) in enumerate(rising))
    adjusted = dict(zip((place for _, place in rising), accumulate(scaled, max), strict=True))
    return [adjusted.get(place) for place in range(len(p_values))]
