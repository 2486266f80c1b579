"""A site's models: loading them, and storing a new version with its lineage."""

import json
import shutil
import threading
from collections.abc import Iterable
from typing import Any

from afield.data.problems import counted
from afield.errors import AfieldError
from afield.files import atomic_path
from afield.inference.open import load
from afield.inference.predictor import Predictor
from afield.site.store import Store, Version
from afield.storage.site_folder import SiteFolder


class Models:
    """Loads versions with the options of `afield.load`, and keeps the last two in memory."""

    def __init__(self, folder: SiteFolder, options: dict[str, Any]) -> None:
        self.folder, self.options = folder, options
        self._loaded: dict[str, Predictor] = {}
        self._lock = threading.Lock()

    def load(self, version: Version) -> Predictor:
        with self._lock:
            model = self._loaded.get(version.model_id)
            if model is None:
                file = self.folder.version_file(version.number, version.file)
                if (model := load(file, **self.options)).model_id != version.model_id:
                    raise AfieldError(
                        f"{file} is not the model that the site stored as version "
                        f"{version.number}. Restore it from a copy, or use another version."
                    )
            self.keep(model)
            return model

    def keep(self, model: Predictor) -> None:
        others = [each for each in self._loaded.items() if each[0] != model.model_id]
        self._loaded = dict([*others[-1:], (model.model_id, model)])


def add_version(
    store: Store,
    folder: SiteFolder,
    model: Predictor,
    kind: str,
    parent: Version | None = None,
    details: dict[str, Any] | None = None,
    fitted: Iterable[int] = (),
) -> Version:
    """The file is written first. If the transaction fails, the next version replaces it."""
    number = len(store.versions()) + 1
    file = folder.version_file(number, model.file_name)
    if model.path is None:
        model.save(file)
    else:  # Saving a file of an older format would change its id.
        with atomic_path(file) as partial:
            shutil.copyfile(model.path, partial)
    details = {**(details or {}), "rule": model.rule and model.rule.to_json()}
    details["classes"] = model.classes
    store.execute(
        "INSERT INTO versions (number, parent, kind, file, model_id, details) "
        "VALUES (?, ?, ?, ?, ?, ?)",
        [
            number,
            parent and parent.number,
            kind,
            model.file_name,
            model.model_id,
            json.dumps(details),
        ],
    )
    store.executemany("INSERT INTO fitted VALUES (?, ?)", ((number, int(x)) for x in fitted))
    return store.versions()[number]


def describe(version: Version) -> str:
    if version.kind == "original":
        return "The original model."
    labels = counted(version.details["labels"], "label")
    if version.kind == "adapted":
        return f"Adapted with {labels}, and compared with version {version.parent}."
    return f"Version {version.parent} with a decision rule, chosen on {labels}."
