"""A cross-validation's folder, which never mixes runs of two cross-validations."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from afield.errors import AfieldError, listing, require_known_format
from afield.files import read_json_object
from afield.runs.build import build_backbone
from afield.runs.domains import choose_domains
from afield.runs.inputs import RunInputs
from afield.runs.provenance import input_digests
from afield.runs.resume import require_same
from afield.runs.settings import Settings
from afield.storage.run_folder import (
    FINAL_NAME,
    FOLDS_NAME,
    LOCK_NAME,
    RunFolder,
    folder_kind,
    locked,
)
from afield.studies.crossval.result import FORMAT_VERSION

_RESULTS = ("crossval.json", "report.html", "images.csv")


def prepare_folder(
    out: Path, planned: Mapping[Path, tuple[RunInputs, Settings]], overwrite: bool
) -> None:
    """Before any training: the runs in `out` are among those `planned`, or are deleted."""
    if folder_kind(out) in ("run", "sweep"):
        raise AfieldError(f"{out} holds a single run or a sweep. Choose another --out.")
    _require_known_version(out / "crossval.json")
    if not (out / FOLDS_NAME).is_dir() and (taken := [n for n in _RESULTS if (out / n).exists()]):
        raise AfieldError(
            f"{out} is no cross-validation, and its {listing(taken)} would be replaced. "
            "Choose another --out."
        )
    folders = map(RunFolder, [out / FINAL_NAME, *sorted(out.glob(f"{FOLDS_NAME}/*/"))])
    if not (present := [folder for folder in folders if folder.config.exists()]):
        return
    inputs, any_settings = next(iter(planned.values()))
    catalogue, module = inputs.catalogue, inputs.module
    roles = {path: choose_domains(catalogue, each.domains) for path, (_, each) in planned.items()}
    used = [d for d in catalogue.domains if any(d in s or d in h for s, h in roles.values())]
    inputs.screener.screen(any_settings.data, used)  # Unusable data must not cost the old results.
    if overwrite:
        build_backbone(any_settings, module)  # Nor must a misspelt backbone.
        _clear(out, present)
        return
    digests = input_digests(any_settings, module)
    for folder in present:
        if folder.path not in planned:
            raise AfieldError(
                f"{out} holds a cross-validation with other folds or domains ({folder.path.name}). "
                "Choose another --out, or pass --overwrite to replace it."
            )
        sources, holdout = roles[folder.path]
        own_inputs, settings = planned[folder.path]
        screening = own_inputs.screener.screen(settings.data, [*sources, *holdout])
        require_same(folder, settings, screening.fingerprints, digests)


def _require_known_version(result: Path) -> None:
    """A damaged result is only written again, but a newer afield's is left alone."""
    version = None
    with suppress(AfieldError):
        version = read_json_object(result).get("format_version")
    if isinstance(version, int):
        require_known_format(result, version, FORMAT_VERSION)


def _clear(out: Path, runs: list[RunFolder]) -> None:
    with ExitStack() as held:
        for run in runs:
            held.enter_context(locked(run.path))
        for name in _RESULTS:
            (out / name).unlink(missing_ok=True)
        for run in runs:
            run.clear()
    for run in runs:
        with suppress(OSError):  # The user's own files stay.
            (run.path / LOCK_NAME).unlink(missing_ok=True)
            run.path.rmdir()
