"""Cross-validation over domains: how a model will do at the next one."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from afield.data.names import match_domains
from afield.data.open import DataSource
from afield.errors import AfieldError, listing, unknown_name
from afield.files import PathLike, write_json
from afield.metrics.intervals import mean_interval, wilson_interval
from afield.options import Assignments
from afield.run_folder import FINAL_NAME, FOLDS_NAME, RunFolder
from afield.runs.command import repeating_command
from afield.runs.domains import choose_domains
from afield.runs.inputs import RunInputs
from afield.runs.result import Run
from afield.runs.resume import edition_of
from afield.runs.settings import FLAGS, Settings, resolve_settings
from afield.runs.train import folder_name, require_weights_outside, split_backbone

FORMAT_VERSION = 1
_MOST_FOLDS_BY_DEFAULT = 10


@dataclass(frozen=True)
class CrossValidation:
    """The result of a cross-validation.

    Intervals are 95%: a domain's over its images, and the mean's over the domains.
    The adapted figures are there if they were asked for. Nothing else depends on them.
    """

    holdout_accuracy: dict[str, float]
    holdout_interval: dict[str, tuple[float, float]]
    mean: float
    mean_interval: tuple[float, float] | None
    worst: float
    worst_domain: str
    folds: list[list[str]]
    backbone: str
    pretraining: str
    model: str | None  # The run on all the data.
    adapted_accuracy: dict[str, float] | None = None
    adapted_mean: float | None = None

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def crossval(
    data: DataSource,
    out: PathLike,
    *,
    folds: int | None = None,
    final: bool = True,
    adapt: bool = False,
    config: PathLike | None = None,
    set: Assignments = None,
    overwrite: bool = False,
    progress: bool = True,
    **flags: Any,
) -> CrossValidation:
    """Hold out each domain in turn, then train on all of them. The same call resumes.

    Args:
        folds: Hold the domains out in this many groups; by default one each, up to ten groups.
        final: Whether to train the model on all the data, which `afield.load(out)` opens.
        adapt: Also give each domain's accuracy after `afield.adapt`, on images that it did not see.
        flags: The keywords of `afield.train`. `source` limits the domains that take part, and
            `holdout` those that get a turn.
    """
    for name in flags.keys() - {*FLAGS, "recipe"}:
        raise unknown_name("keyword", name, [*FLAGS, "recipe"])
    flags["backbone"], module = split_backbone(flags.get("backbone"))
    out = Path(out).expanduser()
    begun = [] if overwrite else sorted(out.glob(f"{FOLDS_NAME}/*/"))
    settings = resolve_settings(flags, config, set, edition_of(*begun))
    if adapt:
        from afield.runs.adapt import require_adaptable

        require_adaptable(settings.method_class)
    inputs = RunInputs.open(data, settings.data, module)
    catalogue = inputs.catalogue
    named = settings.domains
    turns = match_domains(named.holdout, catalogue.domains)
    domains = match_domains(named.sources, catalogue.domains) or list(catalogue.domains)
    groups = _folds(turns or domains, folds)
    if len({*domains, *turns}) < 2:
        raise AfieldError(
            f"Cross-validation holds out whole domains, and there is only {listing(domains)}. "
            "Use `afield train` without --holdout."
        )

    def folder_of(held: Sequence[str]) -> Path:
        if not held:
            return out / FINAL_NAME
        return out / FOLDS_NAME / f"{catalogue.domains.index(held[0]) + 1}-{folder_name(held)}"

    def settings_of(held: Sequence[str]) -> Settings:
        sources = tuple(name for name in domains if name not in held) if named.sources else ()
        return replace(settings, domains=replace(named, holdout=tuple(held), sources=sources))

    def run(held: Sequence[str]) -> Run:
        if progress:
            title = f"Holding out {listing(held)}" if held else "Training on every domain"
            print(f"{title}, in {folder_of(held)}.", file=sys.stderr)
        own, folder = settings_of(held), RunFolder(folder_of(held))
        return run_pipeline(inputs, own, folder, sibling_runs=list(planned), progress=progress)

    from afield.runs.build import check_batches
    from afield.runs.pipeline import run_pipeline
    from afield.studies.crossval.folder import prepare_folder

    for group in groups:  # No fold may fail after hours of others.
        check_batches(settings, len(choose_domains(catalogue, settings_of(group).domains)[0]))
    require_weights_outside(settings, out)
    planned = {folder_of(held): settings_of(held) for held in (*groups, ())}
    prepare_folder(out, planned, inputs, overwrite)
    runs = [run(group) for group in groups]
    result = _summarise(runs, groups, str(run(()).path) if final else None)
    if adapt:
        from afield.studies.crossval.adapted import adapted_accuracy

        by_fold = (adapted_accuracy(each, inputs, settings, progress) for each in runs)
        adapted = dict(sorted(item for fold in by_fold for item in fold.items()))
        result = replace(result, adapted_accuracy=adapted, adapted_mean=fmean(adapted.values()))

    more = (
        ["--folds", str(folds)] * bool(folds) + ["--no-final"] * (not final) + ["--adapt"] * adapt
    )
    again = "--out", f"{out.resolve().name}-again"
    _write(out, runs, result, repeating_command("crossval", data, settings, *more, *again))
    return result


def _write(out: Path, runs: list[Run], result: CrossValidation, command: str | None) -> None:
    from afield.views.findings import Findings
    from afield.views.run_report import RunView, write_crossval_report

    folders = [RunFolder(run.path) for run in runs]
    views = [
        RunView(run.summary, each.read_config(), each.read_records(), Findings.read(each.findings))
        for run, each in zip(runs, folders, strict=True)
    ]
    write_crossval_report(out / "report.html", views, result.to_json(), command)
    write_json(out / "crossval.json", result.to_json())


def _folds(domains: Sequence[str], count: int | None) -> list[list[str]]:
    if count is not None and not min(2, len(domains)) <= count <= len(domains):
        raise AfieldError(f"--folds must be from 2 to the {len(domains)} domains, not {count}.")
    count = count or min(len(domains), _MOST_FOLDS_BY_DEFAULT)
    return [list(domains[start::count]) for start in range(count)]


def _summarise(runs: list[Run], folds: list[list[str]], model: str | None) -> CrossValidation:
    scored = {domain: run for run, fold in zip(runs, folds, strict=True) for domain in fold}
    accuracy = {domain: scored[domain].holdout_accuracy[domain] for domain in sorted(scored)}
    worst = min(accuracy, key=accuracy.__getitem__)
    interval = mean_interval(list(accuracy.values()))
    return CrossValidation(
        holdout_accuracy=accuracy,
        holdout_interval={
            domain: wilson_interval(value, scored[domain].summary["holdout_images"][domain])
            for domain, value in accuracy.items()
        },
        mean=fmean(accuracy.values()),
        mean_interval=interval and (max(interval[0], 0.0), min(interval[1], 1.0)),
        worst=accuracy[worst],
        worst_domain=worst,
        folds=folds,
        backbone=runs[0].summary["backbone"],
        pretraining=runs[0].summary["pretraining"],
        model=model,
    )
