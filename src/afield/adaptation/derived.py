"""The runs that `adapt` and `calibrate` derive from another."""

import time
from contextlib import suppress
from typing import Any

from afield.errors import AfieldError
from afield.files import PathLike, write_text
from afield.inference.backends.torch import Classifier
from afield.inference.metadata import ModelMetadata
from afield.inference.model_file import find_model_file, save_model
from afield.runs.result import Run
from afield.storage.run_folder import RunFolder, folder_kind, locked
from afield.version import __version__
from afield.views.findings import Findings
from afield.views.pages import render_page


class DerivedRun:
    """The folder for a changed copy of a run's model. The run itself stays as it is."""

    def __init__(self, run: PathLike, out: PathLike, overwrite: bool) -> None:
        self.began, self.overwrite = time.monotonic(), overwrite
        self.source, self.folder = RunFolder(find_model_file(run).parent), RunFolder(out)
        self._require_free()

    def write(self, model: Classifier, card: ModelMetadata, step: str, about: Any) -> Run:
        """`step` is "adapted" or "calibrated": the key of `about`, and the report's template."""
        spec, folder = model.module.backbone.spec, self.folder
        config, records, examples = {}, [], []
        with suppress(AfieldError):  # A model file may stand alone.
            config, records = self.source.read_config(), self.source.read_records()
            examples = Findings.read(self.source.findings).examples
        # A run with the key "adapted" is left out of reports, and is never resumed.
        config |= {"adapted": config.get("adapted"), "calibrated": None, step: about}
        summary = {
            "classes": model.classes,
            "sources": model.sources,
            "validation_accuracy": None,  # What the original scored is not this model's.
            "holdout_accuracy": {},
            "backbone": spec.name,
            "pretraining": spec.pretraining,
            "image_size": spec.image_size,
            step: about,
            "seconds": round(time.monotonic() - self.began, 2),
        }
        page = render_page(f"{step}.html", name=folder.path.resolve().name, summary=summary)
        with locked(folder.path):
            self._require_free()
            folder.start(config | {"afield_version": __version__}, self.overwrite)
            save_model(folder.model, model.module, card)
            folder.write_records(records)
            Findings([], [], {}, [], "", examples).write(folder.findings)
            write_text(folder.report, page)
            folder.finish(summary)
        return Run.read(folder)

    def _require_free(self) -> None:
        folder = self.folder
        if folder.path.resolve() == self.source.path.resolve():
            raise AfieldError(
                f"{folder.path} is the run itself, which stays. Choose another --out."
            )
        if (kind := folder_kind(folder.path)) not in (None, "run"):
            raise AfieldError(f"{folder.path} holds a {kind}. Choose another --out.")
        if folder.config.exists() and not self.overwrite:
            config = folder.read_config()
            if folder.is_finished or "adapted" not in config:
                raise AfieldError(
                    f"{folder.path} holds a run. Choose another --out, or pass --overwrite."
                )
