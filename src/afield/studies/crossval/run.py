"""`afield.crossval`: how a model will do at the next domain, or on more images of its own."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from afield.config.options import Assignments
from afield.data.names import match_domains
from afield.data.open import DataSource
from afield.errors import AfieldError, listing, needing_extras, unknown_name
from afield.files import PathLike, write_json
from afield.runs.command import repeating_command
from afield.runs.inputs import RunInputs, classifier_sources
from afield.runs.result import Run
from afield.runs.resume import first_config, with_stored
from afield.runs.settings import FLAGS, Settings, resolve_settings
from afield.runs.train import folder_name, split_backbone
from afield.storage.outputs import OutputFolder
from afield.storage.replacement import destination, stored_runs, train_in
from afield.storage.run_folder import FINAL_NAME, FOLDS_NAME, RunFolder
from afield.studies.crossval.result import CrossValidation, training_warnings
from afield.views.warnings import accuracy_interval, holdout_scores, score_warnings

if TYPE_CHECKING:
    from afield.studies.crossval.held_out import Scorer

_MOST_FOLDS_BY_DEFAULT = 10
_LEAST_DOMAINS_FOR_INTERVAL = 3


@needing_extras("Cross-validation")
def crossval(
    data: DataSource,
    out: PathLike,
    *,
    folds: int | None = None,
    kfold: int | None = None,
    final: bool = True,
    adapt: bool = False,
    robustness: bool | None = None,
    config: PathLike | None = None,
    set: Assignments = None,
    overwrite: bool = False,
    progress: bool = True,
    **flags: Any,
) -> CrossValidation:
    """Hold out each domain in turn, then train on all of them. The same call resumes.

    Args:
        folds: Hold the domains out in this many groups; by default one each, up to ten groups.
        kfold: Hold out this many parts of the images instead, which one domain is enough for.
            Groups and copies stay together.
        final: Whether to train the model on all the data, which `afield.load(out)` opens.
        adapt: Also give each domain's accuracy after `afield.adapt`, on images that it did not see.
        robustness: Also score 200 held-out images under blur, noise, colour and scale. By default
            that is done with `kfold`.
        flags: The keywords of `afield.train`. `source` limits the domains that take part, and
            `holdout` those that get a turn.
    """
    for name in flags.keys() - {*FLAGS, "recipe"}:
        raise unknown_name("keyword", name, [*FLAGS, "recipe"])
    flags["backbone"], module = split_backbone(flags.get("backbone"))
    out = Path(out).expanduser()
    # Every run of the folder has the same settings, so the first one's hold for those to come.
    stored = None if overwrite else first_config(stored_runs(out))
    typed = resolve_settings(flags, config, set, resuming=bool(stored))
    settings = replace(with_stored(typed, stored), domains=typed.domains)
    if kfold is not None:
        _check_kfold(settings, folds, adapt)
    if adapt:
        from afield.studies.crossval.held_out import require_adaptable

        require_adaptable(settings.method_class)
    inputs = RunInputs.open(data, settings.data, module)
    if inputs.catalogue.multi_label and (adapt or robustness):
        flag = "--adapt" if adapt else "--robustness"
        raise AfieldError(f"{flag} needs one class for each image, and this data is multi-label.")
    more = ["--folds", str(folds)] * bool(folds) + ["--kfold", str(kfold)] * bool(kfold)
    more += ["--no-final"] * (not final) + ["--adapt"] * adapt
    more += {True: ["--robustness"], False: ["--no-robustness"], None: []}[robustness]
    again = "--out", f"{out.resolve().name}-again"
    command = repeating_command("crossval", data, settings, *more, *again)
    from afield.studies.crossval.folder import results_folder
    from afield.studies.crossval.held_out import Scorer
    from afield.studies.crossval.kfold import run_kfold

    def work(folder: Path, overwrite: bool) -> CrossValidation:
        output, scorer = results_folder(folder, overwrite), Scorer(inputs, settings, progress)
        if kfold is None:
            return _by_domain(scorer, output, folds, command, final, adapt, bool(robustness))
        corrupts = robustness is not False and not inputs.catalogue.multi_label
        wishes = {"final": final, "robustness": corrupts}
        return run_kfold(scorer, output, kfold, command, **wishes)

    output = results_folder(out, overwrite, [data, config, settings.model.weights])
    return train_in(output, work, overwrite)


def _by_domain(
    scorer: "Scorer",
    output: OutputFolder,
    folds: int | None,
    command: str | None,
    final: bool,
    adapt: bool,
    robustness: bool,
) -> CrossValidation:
    inputs, settings, progress, out = scorer.inputs, scorer.settings, scorer.progress, output.path
    catalogue = inputs.catalogue
    named = settings.domains
    turns = match_domains(named.holdout, catalogue.domains)
    domains = match_domains(named.sources, catalogue.domains) or list(catalogue.domains)
    groups = _folds(turns or domains, folds)
    if len({*domains, *turns}) < 2:
        raise AfieldError(
            f"Cross-validation holds out whole domains, and there is only {listing(domains)}. "
            "Hold out parts of it with --kfold 5."
        )

    def folder_of(held: Sequence[str]) -> Path:
        if not held:
            return out / FINAL_NAME
        return out / FOLDS_NAME / f"{catalogue.domains.index(held[0]) + 1}-{folder_name(held)}"

    def settings_of(held: Sequence[str]) -> Settings:
        sources = tuple(name for name in domains if name not in held) if named.sources else ()
        roles = {"domains.holdout": tuple(held), "domains.sources": sources}
        return replace(settings.with_values(roles), given=settings.given | roles.keys())

    def run(held: Sequence[str]) -> Run:
        if progress:
            title = f"Holding out {listing(held)}" if held else "Training on every domain"
            print(f"{title}, in {folder_of(held)}.", file=sys.stderr)
        own, folder = settings_of(held), RunFolder(folder_of(held))
        return run_pipeline(inputs, own, folder, progress=progress)

    from afield.runs.pipeline import run_pipeline
    from afield.runs.prepare import check_batches
    from afield.studies.crossval.folder import require_planned
    from afield.studies.crossval.held_out import adapted_accuracy

    for group in groups:  # No fold may fail after hours of others.
        check_batches(settings, len(classifier_sources(catalogue, settings_of(group).domains)))
    planned = {folder_of(held): (inputs, settings_of(held)) for held in (*groups, ())}
    require_planned(out, planned)
    runs = [run(group) for group in groups]
    result = _summarise(runs, groups, run(()) if final else None)
    if adapt:
        by_fold = (adapted_accuracy(each, scorer) for each in runs)
        adapted = dict(sorted(item for fold in by_fold for item in fold.items()))
        result = replace(result, adapted_accuracy=adapted, adapted_mean=fmean(adapted.values()))
    if robustness:
        result = replace(result, robustness=scorer.robustness(runs))
    with output.writing() as staging:
        _write(staging, runs, result, command)
    return result


def _check_kfold(settings: Settings, folds: int | None, adapt: bool) -> None:
    given = {"--folds": folds, "--adapt": adapt, "--holdout": settings.domains.holdout}
    if clashing := [flag for flag, value in given.items() if value]:
        raise AfieldError(
            f"{clashing[0]} is for holding out whole domains, and --kfold holds out parts of every "
            "domain. Choose one."
        )
    if settings.data.split != "stratified":
        raise AfieldError(
            f"--kfold makes its own splits. Leave out data.split={settings.data.split}."
        )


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


def _summarise(runs: list[Run], folds: list[list[str]], final: Run | None) -> CrossValidation:
    scored = {domain: run for run, fold in zip(runs, folds, strict=True) for domain in fold}
    scores: dict[str, dict[str, Any]] = {}
    for domain in sorted(scored):
        for key, values in holdout_scores(scored[domain].summary).items():
            if domain in values:
                scores.setdefault(key, {})[domain] = values[domain]
    accuracy = scores["accuracy"]
    worst = min(accuracy, key=accuracy.__getitem__)
    named = {f"Without {listing(fold, 3)}": run for run, fold in zip(runs, folds, strict=True)}
    named |= {"The final model": final} if final else {}
    return CrossValidation(
        holdout_accuracy=accuracy,
        holdout_interval={name: accuracy_interval(scored[name].summary, name) for name in accuracy},
        mean=fmean(accuracy.values()),
        mean_interval=_mean_interval(list(accuracy.values())),
        worst=accuracy[worst],
        worst_domain=worst,
        folds=folds,
        backbone=runs[0].summary["backbone"],
        pretraining=runs[0].summary["pretraining"],
        model=str(destination(final.path)) if final else None,
        model_id=final.summary.get("model_id") if final else None,
        scores=scores,
        warnings=training_warnings(named) + score_warnings(scores),
    )


def _mean_interval(accuracies: list[float]) -> tuple[float, float] | None:
    from afield.metrics.estimates import mean_score_interval

    enough = len(accuracies) >= _LEAST_DOMAINS_FOR_INTERVAL
    return mean_score_interval(accuracies) if enough else None
