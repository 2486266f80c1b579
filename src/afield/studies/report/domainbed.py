"""Reading the sweeps that DomainBed recorded."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from afield.data.benchmarks.registry import find_benchmark
from afield.studies.index import RunSlot, SweepIndex
from afield.studies.report.records import Checkpoint, RunRecord, Study, accuracy, read_lines


class _Identity(NamedTuple):
    dataset: str
    algorithm: str
    domains: tuple[str, ...]
    held_out: tuple[str, ...]
    trial_seed: int
    hparams_seed: int


def read_domainbed_runs(folders: Sequence[Path], skipped: list[str]) -> Study:
    """Read DomainBed's runs. Those with two test domains serve leave-one-out selection."""
    study, seen = Study(SweepIndex([]), skipped=skipped), dict[_Identity, Path]()
    for folder in folders:
        if not (lines := read_lines(folder / "results.jsonl", _parse, skipped)):
            skipped.append(f"{folder} has no records.")
            continue
        run = lines[0][0]
        if len(run.held_out) > 2:
            skipped.append(f"{folder} holds out more than two domains, which no rule uses.")
            continue
        if seen.setdefault(run, folder) != folder:
            skipped.append(f"{folder} has the algorithm, domains and seeds of {seen[run]}.")
            continue
        # A restarted run appends its steps again, and the later ones count.
        checkpoints = sorted({each.step: each for _, each in lines}.values())
        chosen = max(checkpoints, key=lambda each: each.validation)
        name = str(folder)
        study.records[name] = RunRecord(chosen, checkpoints, complete=(folder / "done").exists())
        study.index.domains[run.dataset] = list(run.domains)
        for column in run.held_out:
            other = next((each for each in run.held_out if each != column), None)
            study.index.places.append(
                RunSlot(
                    name,
                    run.dataset,
                    run.algorithm,
                    column,
                    run.trial_seed,
                    run.hparams_seed,
                    other,
                )
            )
    study.index.places.sort(key=lambda place: (place.dataset, place.row != "ERM", place.row))
    return study


def _parse(record: dict[str, Any]) -> tuple[_Identity, Checkpoint]:
    arguments, count = record["args"], 0
    while f"env{count}_out_acc" in record:
        count += 1
    benchmark = find_benchmark(arguments["dataset"])
    known = benchmark is not None and len(benchmark.domains) == count
    domains = benchmark.domains if benchmark and known else tuple(f"env{i}" for i in range(count))
    tested = sorted(arguments["test_envs"])
    if not tested or not set(tested) <= set(range(count)):
        raise ValueError(tested)
    inside, outside = (
        [accuracy(record[f"env{i}_{part}_acc"]) for i in range(count)] for part in ("in", "out")
    )
    identity = _Identity(
        arguments["dataset"],
        str(arguments["algorithm"]),
        domains,
        tuple(domains[i] for i in tested),
        int(arguments["trial_seed"]),
        int(arguments["hparams_seed"]),
    )
    return identity, Checkpoint(
        int(record["step"]),
        fmean([outside[i] for i in range(count) if i not in tested]),
        {domains[i]: inside[i] for i in tested},
        {domains[i]: outside[i] for i in tested},
    )
