"""`afield.ImageClassifier`: training and prediction as a scikit-learn estimator."""

import itertools
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d

from afield.config.options import Assignments, parse_assignments
from afield.config.sizes import ImageSize
from afield.data.catalogue import label_text
from afield.data.names import tidy
from afield.data.readers.frames import as_list
from afield.errors import AfieldError, cannot_write, listing
from afield.files import PathLike
from afield.inference.predictor import refuse
from afield.runs.train import split_backbone, train


class ImageClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of images. Its keywords are those of `afield.train`.

    X is a sequence or a column of paths, PIL images or arrays. Without `out`, nothing is kept on
    disk but the feature cache. `set_params` also takes one setting, as `set__head__penalty`.
    Model selection fits many clones, so a clone takes the first of `out`, `out-2`, … that is new.

    Attributes:
        classes_: The labels, sorted, in the order of `predict_proba`'s columns.
        model_: The trained model, as `afield.load` returns it.
        summary_: The run's summary.json.
        out_: The run's folder, or None without `out`.
    """

    _is_clone = False

    def __init__(
        self,
        *,
        holdout: str | Sequence[str] | None = None,
        out: PathLike | None = None,
        source: str | Sequence[str] | None = None,
        recipe: str | None = None,
        backbone: Any = None,
        weights: PathLike | None = None,
        method: Any = None,
        stylize: str | None = None,
        steps: int | None = None,
        seed: int | None = None,
        image_size: ImageSize | None = None,
        tile: int | None = None,
        batch_size: int | None = None,
        eval_every: int | None = None,
        device: str | None = None,
        config: PathLike | None = None,
        set: Assignments = None,
        overwrite: bool = False,
        progress: bool = False,
    ) -> None:
        self.holdout, self.out, self.source, self.recipe = holdout, out, source, recipe
        self.backbone, self.weights, self.method, self.stylize = backbone, weights, method, stylize
        self.steps, self.seed, self.image_size, self.tile = steps, seed, image_size, tile
        self.batch_size, self.eval_every, self.device = batch_size, eval_every, device
        self.config, self.set, self.overwrite, self.progress = config, set, overwrite, progress

    def __sklearn_clone__(self) -> "ImageClassifier":
        clone = super().__sklearn_clone__()
        clone._is_clone = True
        return clone

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.two_d_array = False
        inputs.one_d_array = inputs.three_d_array = inputs.string = True
        tags.classifier_tags.multi_label = True
        return tags

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """As for any estimator; with `deep`, also each entry of `set`, as `set__optim__lr`."""
        entries = parse_assignments(self.set) if deep else {}
        single = {f"set__{key.replace('.', '__')}": value for key, value in entries.items()}
        return super().get_params(deep) | single

    def set_params(self, **params: Any) -> "ImageClassifier":
        """As for any estimator; `set__optim__lr` changes that one entry of `set`."""
        single = {name: params.pop(name) for name in list(params) if name.startswith("set__")}
        super().set_params(**params)
        if single:
            keys = (name.removeprefix("set__").replace("__", ".") for name in single)
            self.set = parse_assignments(self.set) | dict(zip(keys, single.values(), strict=True))
        return self

    def fit(self, X: Any, y: Any, domains: Any = None, groups: Any = None) -> "ImageClassifier":
        """Train on images and their labels. `domains` and `groups` have a value per image.

        For several labels an image, `y` is a matrix or a DataFrame of 0 and 1.
        """
        if is_multi := type_of_target(y) == "multilabel-indicator":
            marks = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
            classes = np.asarray(getattr(y, "columns", range(marks.shape[1])))
        else:
            check_classification_targets(y := column_or_1d(y, warn=True))
            classes, codes = np.unique(y, return_inverse=True)
        if len(classes) == 1:
            raise AfieldError("y has only one class. For an anomaly detector, use afield.train.")
        names = [tidy(str(label)) for label in classes.tolist()]
        if alike := [x for x, n in zip(classes.tolist(), names, strict=True) if names.count(n) > 1]:
            raise AfieldError(
                f"The labels {listing(map(ascii, alike))} differ only in spaces or in Unicode "
                "form. Spell each class one way in y."
            )
        out = _new_folder(self.out) if self.out and self._is_clone else self.out
        cells = [label_text(x, names) for x in marks > 0] if is_multi else [names[x] for x in codes]
        data = _images(X), cells, domains, groups
        options = self.get_params(deep=False)
        options["set"] = {"data.exact_names": True} | parse_assignments(self.set)
        options["set"]["data.multi_label"] = "always" if is_multi else "never"
        with tempfile.TemporaryDirectory() as scratch:
            options["out"] = out or Path(scratch, "run")
            run = train(data, **options)
            model = run.load(
                device=str(self.device or "auto"),
                backbone=split_backbone(self.backbone)[1],
                method=self.method,
            )
        if foreign := [name for name in model.classes if name not in names]:
            raise AfieldError(
                f"The settings made the classes {listing(foreign)}, which are not in y. "
                "Rename and merge the labels in y itself."
            )
        self.classes_, self.model_, self.summary_, self._names = classes, model, run.summary, names
        self.out_ = run.path if out else None
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities, images × `classes_`."""
        check_is_fitted(self)
        model, images = self.model_, _images(X)
        found = [model.decide(output) for output in model.outputs(images, refuse, cached=True)]
        if len(found) != len(images):
            raise AfieldError("X lists a folder or a table. List each image by itself.")
        rows = [[each.probabilities.get(name, 0.0) for name in self._names] for each in found]
        return np.array(rows).reshape(len(images), len(self._names))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest of `classes_` for each image; or for several labels, a row of 0 and 1."""
        probabilities, model = self.predict_proba(X), self.model_
        if model.metadata.thresholds is None:
            return self.classes_[probabilities.argmax(axis=1)]
        limits = dict(zip(model.classes, model.metadata.thresholds, strict=True))
        return (probabilities >= [limits.get(name, 1) for name in self._names]).astype(int)


def _new_folder(out: PathLike) -> Path:
    """Making the folder claims it, even among clones in several processes."""
    path = first = Path(out).expanduser().resolve()
    try:
        first.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(2):
            with suppress(FileExistsError):
                path.mkdir()
                break
            path = Path(f"{first}-{number}")
    except OSError as error:
        raise cannot_write(path, error) from error
    return path


def _images(column: Any) -> list[Any]:
    """Model selection may hand over a table or an array of one column."""
    if isinstance(column, str | Path):
        raise AfieldError("X is one path. Give a list of images, or use afield.train on a folder.")
    if getattr(column, "ndim", 1) == 2:
        if (width := column.shape[1]) != 1:
            raise AfieldError(f"X has {width} columns. Give just the one that holds the images.")
        column = np.asarray(column)[:, 0]
    return as_list(column)
