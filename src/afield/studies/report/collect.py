"""Gathering the runs below a folder: a sweep, loose afield runs, or DomainBed's."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from afield.data.benchmarks.registry import find_benchmark
from afield.errors import AfieldError, first_line
from afield.runs.settings import requested_values
from afield.storage.run_folder import RunFolder
from afield.studies.index import FILE_NAME, RunSlot, SweepIndex, run_folder, state_of
from afield.studies.report.selection import Checkpoint, RunRecord, Study, accuracy, read_lines
from afield.studies.sweep.plan import describe

_DEEPEST_RUN = 3
# What may differ between the runs of one row.
_WITHIN_A_ROW = ("domains.", "train.seed", "train.device", "train.workers", "train.tensorboard")
_OPTIONAL = ("sources", "soup")
_DAMAGE = (AfieldError, KeyError, TypeError, ValueError, AttributeError)


def collect(folder: Path) -> Study:
    if not folder.is_dir():
        raise AfieldError(f"There is no folder {folder}. Name a sweep, or a folder of runs.")
    if (folder / FILE_NAME).is_file():
        return _read_sweep(folder)
    skipped: list[str] = []
    found = list(_run_folders(folder, _DEEPEST_RUN, skipped))
    own = [RunFolder(path) for path in found if (path / "config.json").is_file()]
    study = read_domainbed_runs([p for p in found if not (p / "config.json").is_file()], skipped)
    _add_loose_runs(study, own)
    if not study.records:
        reason = f" {skipped[0]}" if skipped else ""
        raise AfieldError(f"{folder} holds no finished run with a held-out domain.{reason}")
    return study


def _run_folders(folder: Path, depth: int, skipped: list[str]) -> Iterator[Path]:
    if (folder / "results.jsonl").is_file():
        yield folder
        return
    for child in sorted(folder.glob("[!.]*/")) if depth else ():
        if (child / FILE_NAME).is_file():
            skipped.append(f"{child} is a sweep, which needs a report of its own.")
            continue
        within: list[str] = []
        runs = list(_run_folders(child, depth - 1, within))
        skipped += within if runs or any(child.glob(f"*/{FILE_NAME}")) else [f"{child} is no run."]
        yield from runs


def _read_sweep(folder: Path) -> Study:
    study = Study(SweepIndex.read(folder))
    for name in (planned := study.index.runs):
        run = run_folder(folder, name)
        if (state := state_of(run)) != "done":
            study.absent[name] = "not run yet" if state == "waiting" else state
            continue
        try:
            study.records[name] = _read_run(run, study.skipped)
        except _DAMAGE as error:
            study.absent[name] = "damaged"
            study.skipped.append(f"{run.path} is damaged: {first_line(error)}.")
    strays = {path.name for path in folder.glob("runs/[!.]*/")} - set(planned)
    study.skipped += [f"{folder / 'runs' / name} is not in the plan." for name in sorted(strays)]
    return study


def _read_run(folder: RunFolder, skipped: list[str]) -> RunRecord:
    summary = folder.read_summary()
    chosen = _checkpoint(summary | {"step": summary["selected_step"]})
    checkpoints = read_lines(folder.results, _checkpoint, skipped)
    checkpoints = [each for each in checkpoints if each.test]
    # The one candidate of such runs is made after the last step.
    config = folder.read_config()
    head = config["settings"]["head"]
    changed_at_end = (head["fit"] and head["whiten"]) or summary.get("kept_share") is not None
    if checkpoints and (summary["averaging"] == "swad" or changed_at_end):
        checkpoints = [chosen._replace(step=summary["steps"])]
    backbone = f"{summary['backbone']} (pretraining: {summary['pretraining']})"
    warnings = [*summary.get("training_warnings", ())]
    for domain, images in summary.get("holdout_unscored", {}).items():
        warnings.append(f"{images:,} unreadable image(s) of {domain} were not scored.")
    began = config["release"]
    releases = frozenset({began, summary.get("release", began)})
    return RunRecord(chosen, checkpoints, backbone, warnings=tuple(warnings), releases=releases)


def _checkpoint(record: dict[str, Any]) -> Checkpoint:
    test, reserved = record.get("holdout_accuracy", {}), record.get("reserved_accuracy", {})
    for value in (*test.values(), *reserved.values()):
        accuracy(value)
    return Checkpoint(record["step"], accuracy(record["validation_accuracy"] or 0), test, reserved)


def _add_loose_runs(study: Study, folders: list[RunFolder]) -> None:
    """Group runs that differ only in seed and domains into rows, labelled by their settings."""
    loose = []
    for folder in folders:
        try:
            if not folder.is_finished:
                raise AfieldError("it is not finished")
            if "adapted" in (config := folder.read_config()):
                raise AfieldError("it is an adapted model, which `afield evaluate` compares")
            if "distilled" in config:
                raise AfieldError("it is a distilled model, which `afield evaluate` scores")
            if "zero_shot" in config:
                raise AfieldError("it is a zero-shot model, which `afield evaluate` scores")
            record = _read_run(folder, study.skipped)
            if not record.chosen.test:
                continue  # Trained on everything, like a cross-validation's final model.
            settings = requested_values(config) | config.get("removed_settings", {})
            data = config["data"]
            settings |= {"style.name": config["derived"]["stylize"]}
            if soup := config.get("soup"):
                settings = {key: x for key, x in settings.items() if key not in soup["varied"]}
                settings["soup"] = soup["kind"]
            if set(data["domains"]) - {*data["sources"], *data["holdout"]}:
                settings["sources"] = "+".join(data["sources"])
            loose.append((str(folder.path), record, settings, data))
        except _DAMAGE as error:
            study.skipped.append(f"{folder.path} is left out: {first_line(error)}.")
    keys = dict.fromkeys(key for _, _, settings, _ in loose for key in settings)
    telling = [
        key
        for key in keys
        if not key.startswith(_WITHIN_A_ROW)
        and len({repr(each[2].get(key)) for each in loose if key in each[2] or key in _OPTIONAL})
        > 1
    ]
    if not set(telling) - {"soup"}:
        telling = ["method.name", "style.name", *telling]
    taken: dict[tuple[object, ...], str] = {}
    contents: dict[str, dict[str, str]] = {}
    trained_on: dict[tuple[str, ...], list[str]] = {}
    for name, record, settings, data in loose:
        dataset = _dataset_label(data, contents)
        row = describe({key: settings[key] for key in telling if key in settings})
        firsts = [
            trained_on.setdefault((dataset, row, c), data["sources"]) for c in record.chosen.test
        ]
        if any(first != data["sources"] for first in firsts):
            row += f", sources={'+'.join(data['sources'])}"
        study.records[name] = record
        study.index.domains[dataset] = data["domains"]
        for column in record.chosen.test:
            spot = dataset, row, column, settings["train.seed"]
            if taken.setdefault(spot, name) == name:
                study.index.places.append(RunSlot(name, *spot))
            else:
                study.skipped.append(f"{name} repeats {taken[spot]} on {column}.")


def _dataset_label(data: dict[str, Any], contents: dict[str, dict[str, str]]) -> str:
    """The data's name, numbered where other images have that name in `contents`."""
    name, own = Path(data["absolute_location"] or "data").name or "data", data["fingerprints"]
    labels = (name if number == 1 else f"{name} ({number})" for number in count(1))
    label = next(
        each for each in labels if contents.get(each, {}) | own == own | contents.get(each, {})
    )
    contents[label] = contents.get(label, {}) | own
    return label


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
            cell = run.dataset, run.algorithm, column, run.trial_seed
            study.index.places.append(RunSlot(name, *cell, run.hparams_seed, other))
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
