"""Checking a whole plan before its first run."""

import json
import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from afield.data.benchmarks.registry import find_benchmark
from afield.data.checks.screening import Screening
from afield.data.open import absolute_location
from afield.data.settings import DataSettings
from afield.data.splits.split import split_data
from afield.errors import AfieldError
from afield.runs.inputs import RunInputs, classifier_sources
from afield.runs.resume import changed_inputs
from afield.runs.settings import Settings
from afield.studies.index import RunSlot, run_folder
from afield.studies.sweep.expansion import PlannedRun, shared_settings
from afield.studies.sweep.plan import Plan

log = logging.getLogger(__name__)

_NAMING_INPUTS = ("recipe", "model.backbone", "model.pretrained", "model.weights", "method.name")


@dataclass(frozen=True)
class DatasetInfo:
    """A data set's images by domain. A dry run may know a benchmark that is not downloaded."""

    sizes: dict[str, int]
    settings: DataSettings
    inputs: RunInputs | None = None
    location: str | None = None


def dataset_info(plan: Plan, dataset: str, dry_run: bool) -> DatasetInfo:
    values = shared_settings(plan, dataset)
    data_values = {k: v for k, v in values.items() if k.startswith("data.") or k == "recipe"}
    settings, data = plan.resolve(data_values).data, plan.datasets[dataset]
    try:
        inputs = RunInputs.open(data, settings)
    except AfieldError as error:
        if not dry_run or (benchmark := find_benchmark(data)) is None:
            raise
        log.warning("%s", error)
        each = benchmark.image_counts[0] // len(benchmark.domains)
        return DatasetInfo(dict.fromkeys(benchmark.domains, each), settings)
    catalogue = inputs.catalogue
    sizes = dict(zip(catalogue.domains, catalogue.counts().sum(axis=1).tolist(), strict=True))
    return DatasetInfo(sizes, settings, inputs, absolute_location(data))


def screen_all(found: DatasetInfo) -> Screening:
    assert found.inputs is not None
    screening = found.inputs.screener.screen(found.settings, found.inputs.catalogue.domains)
    for problem in screening.problems:
        log.warning("%s", problem.message)
    return screening


def sources_of(settings: Settings, found: DatasetInfo) -> list[str]:
    if found.inputs is not None:
        return classifier_sources(found.inputs.catalogue, settings.domains)
    roles = settings.domains
    return list(roles.sources) or [name for name in found.sizes if name not in roles.holdout]


def check_runs(
    runs: Sequence[PlannedRun],
    datasets: dict[str, DatasetInfo],
    screenings: dict[str, Screening],
    dry_run: bool,
) -> None:
    """Build each distinct network and split once. A dry run downloads no weights."""
    import torch

    from afield.runs.prepare import build_backbone, check_batches

    seen: set[str] = set()

    def is_new(*parts: Any) -> bool:
        key = json.dumps(parts, default=vars)
        return key not in seen and not seen.add(key)  # type: ignore[func-returns-value]

    sources_by_roles: dict[Any, list[str]] = {}
    for run in runs:
        try:
            settings = run.settings()
            roles = run.dataset, settings.domains
            if roles not in sources_by_roles:
                sources_by_roles[roles] = sources_of(settings, datasets[run.dataset])
            sources = sources_by_roles[roles]
            check_batches(settings, len(sources))
            if run.dataset in screenings and is_new(roles, settings.data):
                holdout = settings.domains.holdout
                split_data(screenings[run.dataset], sources, holdout, settings.data, seed=0)
            needs = settings.method_class.needs.class_token, settings.method_class.needs.activations
            if is_new(
                replace(settings.model, dropout=0), settings.convtran, settings.style.name, needs
            ):
                with torch.random.fork_rng(devices=[]), quiet():
                    build_backbone(without_download(settings) if dry_run else settings)
        except AfieldError as error:
            raise AfieldError(f"The run {run.title} cannot work. {error}") from error


def check_inputs(runs: Sequence[PlannedRun], places: Sequence[RunSlot], sweep: Path) -> None:
    """Refuse to reuse runs whose weights, backbone folder or method's code has changed since."""
    from afield.runs.provenance import input_digests

    digests: dict[str, dict[str, str]] = {}
    stale: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        folder = run_folder(sweep, run.name)
        try:
            stored = folder.read_config().get("inputs")
        except AfieldError:  # Not begun; or damaged, which the run or the status will say.
            continue
        if stored:
            key = json.dumps([run.values.get(name) for name in _NAMING_INPUTS], default=str)
            if key not in digests:
                digests[key] = input_digests(run.settings(), None)
            for name in changed_inputs(stored, digests[key]):
                stale[name].add(run.name)
    if names := set().union(*stale.values()):
        rows = dict.fromkeys(place.row for place in places if place.run in names)
        raise AfieldError(
            f"The {' and the '.join(stale)} changed since {len(names):,} run(s) began, so old and "
            f"new runs would not compare. Choose another --out, or train the row again with: "
            f"{' '.join(f'--redo {shlex.quote(row)}' for row in rows)}"
        )


def without_download(settings: Settings) -> Settings:
    return replace(settings, model=replace(settings.model, pretrained=False))


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back warnings that each run would repeat."""
    logger = logging.getLogger("afield")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
