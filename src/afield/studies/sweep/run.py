"""`afield.sweep`: check a plan, then do the runs that are missing."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from afield.errors import AfieldError, needing_extras, unknown_name
from afield.files import PathLike
from afield.runs.settings import recipe_values
from afield.runs.stored_groups import config_of_earlier_split, with_stored_groups
from afield.storage.outputs import OutputFolder
from afield.storage.run_folder import RunFolder, folder_kind, locked
from afield.studies.index import (
    FAILURE_NAME,
    FILE_NAME,
    SweepIndex,
    SweepStatus,
    run_folder,
    status_of,
)
from afield.studies.sweep.expansion import PlannedRun, RunNames, expand
from afield.studies.sweep.plan import Plan, read_plan
from afield.studies.sweep.preflight import (
    DatasetInfo,
    check_inputs,
    check_runs,
    dataset_info,
    screen_all,
)
from afield.studies.sweep.pruning import Pruner
from afield.studies.sweep.smoke import shrink
from afield.studies.sweep.workers import import_ray, local_devices, run_locally, run_on_ray


@needing_extras("A sweep")
def sweep(
    plan: PathLike,
    out: PathLike | None = None,
    *,
    dry_run: bool = False,
    smoke: bool = False,
    shard: str | None = None,
    jobs: int | None = None,
    ray: bool = False,
    ray_address: str | None = None,
    device: str | None = None,
    redo: str | Sequence[str] | None = None,
    progress: bool = True,
) -> SweepStatus:
    """Carry out a plan in `out`. The same call again does only what is missing or has failed.

    Args:
        plan: A TOML file, or the name of a shipped plan.
        dry_run: Check the plan and estimate its cost. Nothing is written, and `out` is optional.
        smoke: Shrink it to generated images and tiny random backbones.
        shard: "i/n" does every n-th run, starting with the i-th.
        jobs: How many runs go at once; by default one for each GPU, or one.
        ray: Start a local Ray and run on it.
        ray_address: Run on this Ray cluster.
        redo: The labels of rows whose runs are deleted and trained again.
    """
    own_part = _parse_shard(shard)
    if out is None and not dry_run:
        raise AfieldError("A sweep needs a folder: pass --out DIR.")
    if jobs is not None and jobs < 1:
        raise AfieldError(f"--jobs must be at least 1, not {jobs}.")
    if on_ray := (ray or ray_address is not None) and not dry_run:
        import_ray(local=ray_address is None)

    study = read_plan(plan)
    device = device or study.settings.get("train.device")
    with TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        folder = scratch if out is None else Path(out).expanduser()
        if (held := folder_kind(folder)) not in (None, "sweep"):
            raise AfieldError(f"{folder} holds a {held}. Choose another --out.")
        earlier = SweepIndex.read(folder) if (folder / FILE_NAME).exists() else None
        if earlier and earlier.smoke != smoke:
            kind = "a smoke run" if earlier.smoke else "a real sweep"
            raise AfieldError(f"{folder} holds {kind}. Choose another --out.")
        if earlier:
            study = replace(study, recipes=earlier.recipes)
        if smoke:
            study = shrink(study, (scratch if dry_run else folder) / "smoke-data")
        datasets = {name: dataset_info(study, name, dry_run) for name in study.datasets}
        runs, index, redone = _checked(study, datasets, earlier, folder, dry_run, redo or ())
        missing = _to_do(runs[own_part], redone, folder)
        pruner = Pruner(index, folder) if study.header.keep == "chosen" else None
        if dry_run:
            from afield.studies.sweep.estimate import estimate

            seconds, size = estimate(
                missing, datasets, pruner.chosen_count if pruner else None, device
            )
            return replace(status_of(index, folder), seconds=seconds, disk_bytes=size)

    devices = [] if on_ray and missing else local_devices(device, jobs)
    index.write(folder)
    for run in missing:
        if run.name in redone:
            _delete(run_folder(folder, run.name))
    if not devices:
        outcomes = run_on_ray(missing, datasets, folder, ray_address, jobs, device)
    else:
        outcomes = run_locally(missing, datasets, folder, devices, progress and not smoke)
    for number, (run, state) in enumerate(outcomes, start=1):
        if progress:
            print(f"[{number}/{len(missing)}] {state}: {run.title}", file=sys.stderr)
        if pruner:
            pruner.after(run.name)
    if pruner:  # Runs that were done before this call, or by others meanwhile.
        for name in index.runs:
            pruner.after(name)
    return status_of(index, folder)


def _checked(
    plan: Plan,
    datasets: dict[str, DatasetInfo],
    earlier: SweepIndex | None,
    folder: Path,
    dry_run: bool,
    redo: str | Sequence[str],
) -> tuple[list[PlannedRun], SweepIndex, set[str]]:
    """The plan's runs, their index, and the names of those in the rows to `redo`."""
    domains = {name: list(found.sizes) for name, found in datasets.items()}
    runs, places = expand(plan, domains, RunNames(folder, earlier.places if earlier else ()))
    redo, labels = [redo] if isinstance(redo, str) else redo, [row.label for row in plan.rows]
    for label in set(redo) - set(labels):
        raise unknown_name("row", label, labels)
    redone = {place.run for place in places if place.row in redo}
    screenings = {} if dry_run else {name: screen_all(found) for name, found in datasets.items()}
    fingerprints = {name: screening.fingerprints for name, screening in screenings.items()}
    known = earlier.fingerprints if earlier else {}
    for name in fingerprints.keys() & known.keys():
        if known[name] != fingerprints[name] and not _is_regrouped(
            datasets[name], known[name], folder
        ):
            raise AfieldError(
                f"The data of '{name}' has changed since the sweep in {folder} began, so old and "
                "new runs would not compare. Choose another --out."
            )
    check_inputs([run for run in runs if run.name not in redone], places, folder)
    check_runs(_to_do(runs, redone, folder), datasets, screenings, dry_run)
    used = {str(run.values.get("recipe", "default")) for run in runs}
    stored = earlier.recipes if earlier else {}
    index = SweepIndex(
        places=places,
        domains=domains,
        protocol=plan.header.protocol,
        title=plan.header.title,
        baseline=plan.header.baseline,
        published=dict(plan.published),
        plotted=list(dict.fromkeys(key for row in plan.rows for key in row.search.grid)),
        math=plan.header.math,
        smoke=plan.smoke,
        fingerprints=known | fingerprints,
        recipes={name: recipe_values(name) for name in sorted(used - stored.keys())} | stored,
    )
    return runs, index, redone


def _is_regrouped(found: DatasetInfo, fingerprints: dict[str, str], sweep: Path) -> bool:
    """Whether the data is as it was, and only more of its groups are found today."""
    assert found.inputs is not None
    stored = config_of_earlier_split(sweep.glob("runs/*/"))
    begun = with_stored_groups(found.inputs, found.settings, stored, fingerprints=fingerprints)
    return begun is not found.inputs and fingerprints.keys() == found.sizes.keys()


def _to_do(runs: Sequence[PlannedRun], redone: set[str], sweep: Path) -> list[PlannedRun]:
    return [r for r in runs if r.name in redone or not run_folder(sweep, r.name).is_finished]


def _delete(run: RunFolder) -> None:
    if run.path.is_dir():
        with locked(run.path):
            for file in () if run.is_afields() else (run.config, run.results):
                file.unlink(missing_ok=True)  # However damaged: this folder is the sweep's own.
            OutputFolder.for_run(run.path, overwrite=True).clear()
            (run.path / FAILURE_NAME).unlink(missing_ok=True)


def _parse_shard(shard: str | None) -> slice:
    if shard is None:
        return slice(None)
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise AfieldError(f"--shard must be i/n with i from 1 to n, such as 1/4, not '{shard}'.")
    return slice(int(match[1]) - 1, None, int(match[2]))
