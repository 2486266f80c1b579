"""A cross-validation's folder, which never mixes runs of two cross-validations."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from afield.errors import AfieldError, require_known_format
from afield.files import read_json_object
from afield.runs.inputs import RunInputs, choose_domains
from afield.runs.provenance import input_digests
from afield.runs.resume import first_config, require_same
from afield.runs.settings import Settings
from afield.runs.stored_groups import with_stored_groups
from afield.storage.outputs import OutputFolder
from afield.storage.run_folder import FINAL_NAME, FOLDS_NAME, OtherRunError, RunFolder, runs_in
from afield.studies.crossval.result import FORMAT_VERSION

_RESULTS = ("report.html", "images.csv", "crossval.json")


def results_folder(out: Path, overwrite: bool, inputs: Sequence[Any] = ()) -> OutputFolder:
    """The guard of the files beside the runs. No input may be in one of the runs either."""
    _require_known_version(out / "crossval.json")
    output = OutputFolder(out, "cross-validation", _RESULTS, inputs=inputs, overwrite=overwrite)
    for run in runs_in(out) if inputs and overwrite else ():
        OutputFolder.for_run(run, inputs=inputs, overwrite=True)
    return output


def require_planned(out: Path, planned: Mapping[Path, tuple[RunInputs, Settings]]) -> None:
    """Before any training: the runs in `out` are among those `planned`."""
    folders = map(RunFolder, [out / FINAL_NAME, *sorted(out.glob(f"{FOLDS_NAME}/*/"))])
    if not (present := [folder for folder in folders if folder.config.exists()]):
        return
    inputs, any_settings = next(iter(planned.values()))
    catalogue, module = inputs.catalogue, inputs.module
    roles = {path: choose_domains(catalogue, each.domains) for path, (_, each) in planned.items()}
    digests = input_digests(any_settings, module)
    for folder in present:
        if folder.path not in planned:
            raise OtherRunError(
                f"{out} holds a cross-validation with other folds or domains ({folder.path.name}). "
                "Choose another --out, or pass --overwrite to replace it."
            )
        sources, holdout = roles[folder.path]
        own_inputs, settings = planned[folder.path]
        own_inputs = with_stored_groups(own_inputs, settings.data, first_config([folder.path]))
        screening = own_inputs.screener.screen(settings.data, [*sources, *holdout])
        require_same(folder, settings, screening.fingerprints, digests)


def _require_known_version(result: Path) -> None:
    """A newer afield's result is left alone."""
    version = None
    with suppress(AfieldError):
        version = read_json_object(result).get("format_version")
    if isinstance(version, int):
        require_known_format(result, version, FORMAT_VERSION)
