"""The runs that `adapt` and `calibrate` derive from another."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from afield.errors import AfieldError
from afield.files import PathLike, write_text
from afield.inference.predictor import Predictor
from afield.runs.result import Run
from afield.storage.outputs import OutputFolder
from afield.storage.run_folder import RunFolder
from afield.version import __version__
from afield.views.pages import render_page

_BACKBONE_KEYS = ("backbone", "pretraining")
_MOST_PATHS = 2000


def site_images(images: Any) -> list[str]:
    """For a run's config.json: where the images are, if they are given as paths."""
    given = images if isinstance(images, list | tuple) else [images]
    if not all(isinstance(each, str | os.PathLike) for each in given):
        return []
    some = map(Path, map(os.path.expanduser, given[:: len(given) // _MOST_PATHS + 1]))
    return [str(path.absolute()) for path in some if path.exists()]


class DerivedRun:
    """The folder for a changed copy of a model. Make it before the work, since it may refuse.

    Args:
        site: The site's images. If they are paths, `export --int8` will find them again.
    """

    def __init__(
        self, parent: Predictor, out: PathLike, inputs: Iterable[Any], overwrite: bool, site: Any
    ) -> None:
        self.site = site_images(site)
        self.began, self.parent = time.monotonic(), parent
        self.origin = parent.path and RunFolder(parent.path.parent)
        self.output = OutputFolder.for_run(out, inputs=[parent, *inputs], overwrite=overwrite)

    def write(self, model: Predictor, step: str, about: dict[str, Any]) -> Run:
        """`step` is "adapted" or "calibrated": the key of `about`, and the report's template."""
        parent, config, records, earlier = self.parent, {}, [], {}
        if self.origin and parent.path == self.origin.path / parent.file_name:
            with suppress(AfieldError):  # A model file may stand alone.
                config, records = self.origin.read_config(), self.origin.read_records()
                earlier = Run.read(self.origin).summary
        path = parent.path and os.fspath(parent.path.absolute())
        about = {"run": path, "parent": parent.model_id, **about}
        # A run with the key "adapted" is left out of a study's tables, and is never resumed.
        config |= {"adapted": config.get("adapted"), "calibrated": None, step: about}
        if step == "adapted" or not config.get("site_images"):
            config["site_images"] = self.site
        summary = {
            "model_id": model.model_id,
            "classes": model.classes,
            "sources": model.sources,
            "validation_accuracy": None,  # What the original scored is not this model's.
            "holdout_accuracy": {},
            **{key: earlier.get(key) for key in _BACKBONE_KEYS},
            "image_size": model.preprocessing.size,
            "precision": model.precision,
            step: about,
            "seconds": round(time.monotonic() - self.began, 2),
        }
        page = render_page(f"{step}.html", name=self.output.path.resolve().name, summary=summary)
        with self.output.writing() as staging:
            folder = RunFolder(staging)
            folder.start(config | {"afield_version": __version__})
            model.save(staging / model.file_name)
            folder.write_records(records)
            write_text(folder.report, page)
            folder.finish(summary)
        return Run.read(RunFolder(self.output.path))
