"""`afield.Site`."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Final, Self

import numpy as np
from filelock import FileLock

from afield.adaptation.fractions import Fractions, parse_fractions
from afield.adaptation.rules import Targets
from afield.adaptation.source import Source
from afield.config.options import Assignments
from afield.data.names import NO_LABELS, SEVERAL
from afield.data.open import DataSource
from afield.data.problems import counted
from afield.errors import AfieldError, listing
from afield.evaluation.evaluate import evaluate
from afield.evaluation.result import Evaluation
from afield.exporters.export import export
from afield.files import PathLike
from afield.inference.image_set import ImageSet
from afield.inference.locate import ONNX_NAME
from afield.inference.open import open_model
from afield.inference.predictor import Predictor
from afield.progress import Progress
from afield.site import acceptance, exchange, fitting, intake
from afield.site.fitting import SiteUpdate, Snapshot
from afield.site.images import file_digest, identify, path_of, places, remember_files
from afield.site.intake import Intake
from afield.site.labels import Answer, ask, record, require_purpose, store_class
from afield.site.status import site_status
from afield.site.store import LABELLED, NONE_OF_THESE, SKIPPED, WAITING, Store, Version
from afield.site.versions import Models, add_version
from afield.storage.outputs import OutputFile, OutputFolder
from afield.storage.run_folder import LOCK_NAME
from afield.storage.site_folder import DATABASE_NAME, SiteFolder

log = logging.getLogger(__name__)

_exporting = threading.Lock()  # torch's exporter is not safe on two threads.


class Site:
    """A site's images, labels and model versions, in one folder.

    It works wherever a run does, and then stands for its current version. Threads and processes
    may share it.

    Args:
        path: A folder that `Site.create` made.
        options: Those of `afield.load`.
    """

    NONE_OF_THESE: Final = NONE_OF_THESE

    def __init__(self, path: PathLike, **options: Any) -> None:
        self._folder = SiteFolder(path)
        self.path, self._models = self._folder.path, Models(self._folder, options)
        self._cached_features = np.zeros((0, 0), np.float32)
        with self.store():  # Refuses what is not a site.
            pass

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __repr__(self) -> str:
        return f"Site({os.fspath(self)!r})"

    @classmethod
    def create(
        cls,
        run: PathLike | Predictor,
        images: Any,
        out: PathLike,
        *,
        seed: int = 0,
        set: Assignments = None,
        progress: bool = True,
        **options: Any,
    ) -> Self:
        """Copy the model into a new site, and compute the images' features.

        Args:
            images: Files, folders or manifests. They stay where they are, and no label is read.
            seed: Decides which images are drawn.
            set: `data.*` settings.
        """
        folder = SiteFolder(out)
        _require_no_site(folder)
        model = open_model(run, **options)
        Source.of(model)  # Refuses a model that cannot be adapted, before any image is read.
        if model.with_settings(set).preprocessing != model.preprocessing:
            model = model.with_settings(set).derive()
        names = (f"versions/1/{model.file_name}", DATABASE_NAME)
        output = OutputFolder(out, "site", names, inputs=[run, images])
        new = Intake.read(model, ImageSet.unlabelled(images, set), frozenset(), progress)
        with output.writing() as staging:
            _require_no_site(folder)
            with SiteFolder(staging).creating() as connection:
                store = Store(connection)
                properties = {"seed": seed, "classes": model.classes, "new_classes": []}
                properties["multi_label"] = model.target.multi_label
                properties["feature_width"] = model.num_features
                properties["intensity"] = model.preprocessing.intensity
                properties["channels"] = model.preprocessing.channels
                for key, value in properties.items():
                    store.put(key, value)
                store.activate(add_version(store, SiteFolder(staging), model, "original").number)
                new.insert(store, folder.path, *new.arrange(new.links(store), model, new.features))
                store.put("comparison", intake.compare(store, folder.path, model, new.features))
        site = cls(out, **options)
        site._cached_features = new.features
        site._models.keep(model)
        return site

    def add(self, images: Any, *, set: Assignments = None, progress: bool = True) -> int:
        """Add images, and return how many were new. Of the others, it notes where they now are."""
        listed = ImageSet.unlabelled(images, set)
        with FileLock(self.path / LOCK_NAME):  # Labelling goes on meanwhile.
            with self.store() as store:
                original = store.versions()[1]
                have = frozenset(digest for (digest,) in store.execute("SELECT digest FROM images"))
            model = self._models.load(original)
            if model.with_settings(set).preprocessing != model.preprocessing:
                raise AfieldError("A site's data.intensity and data.channels cannot be changed.")
            new = Intake.read(model, listed, have, progress)
            features = np.concatenate([self._features(), new.features], dtype=np.float32)
            with self.store() as store:
                links = new.links(store)
            arranged = new.arrange(links, model, features)
            with self.store(write=True) as store:
                new.insert(store, self.path, *arranged)
                store.put("comparison", intake.compare(store, self.path, model, features))
        self._cached_features = features
        return len(new.features)

    def relocate(self, folders: Any, *, progress: bool = True) -> list[str]:
        """Find moved or renamed images by content. Returns the paths of those still missing."""
        paths, files = intake.absolute_paths(ImageSet.unlabelled(folders)), []
        with Progress(progress).task("Reading the files", len(paths)) as advance:
            for path in paths:
                files.append((path, file_digest(path) or 0))
                advance(1)
        found = {digest for _, digest in files}
        with self.store(write=True) as store:
            remember_files(store, self.path, files)
            rows = store.execute("SELECT id, digest FROM images").fetchall()
            others = (image for image, digest in rows if digest not in found)
            last = {image: places(store, self.path, image) for image in others}
        missing = [image for image in last if not any(Path(x).is_file() for x in last[image])]
        with self.store(write=True) as store:
            store.put("missing", missing)
        return [last[image][0] for image in missing]

    def query(
        self,
        count: int,
        purpose: str = "fit",
        *,
        page: PathLike | None = None,
        overwrite: bool = False,
    ) -> list[str]:
        """Draw images to label next. Label them in this order, and stop wherever you like.

        No image is asked for twice, and no group serves two purposes. So there may be fewer.

        Args:
            purpose: "fit", "calibration" or "test".
            page: An HTML file to write, in which they can be labelled without the site.
        """
        require_purpose(purpose)
        if not isinstance(count, Integral) or count < 1:
            raise AfieldError(f"--count must be a whole number from 1, not {count!r}.")
        file = page and self._output_file(page, "a labelling page", overwrite)
        with self.store(write=True) as store:
            paths = list(ask(store, self.path, count, purpose).values())
            reading = store.get("intensity"), store.get("channels")
            classes = [*store.get("classes"), *store.get("new_classes")]
            multi_label = store.get("multi_label", False)
        if isinstance(file, OutputFile):
            file.write(exchange.page_for(paths, classes, self.path, multi_label, *reading))
        return paths

    def waiting(self, purpose: str = "fit") -> list[str]:
        """The images that were asked for, and have no answer yet."""
        return list(self._answers(purpose, {WAITING}))

    def label(self, answers: Mapping[Any, Any]) -> None:
        """Store labels by path, all or none. They are on the disk when this returns.

        A label is a class, `Site.NONE_OF_THESE`, or None for "not sure". A later label replaces an
        earlier one. An image that was not asked for is fitted on, but measures nothing. For a
        multi-label model, a label is a list of classes, or those joined by `|`.
        """
        if not hasattr(answers, "items"):
            raise AfieldError("Give the labels as a dict from each image's path to its class.")
        given = dict(answers.items())
        found = self._identify(list(given))
        with self.store(write=True) as store:
            classes = store.get("classes")
            record(store, [_answer(*x, classes) for x in zip(found, given.values(), strict=True)])

    def labels(self, purpose: str | None = None) -> dict[str, str | None]:
        """The answers so far, in the form that `label` takes."""
        return self._answers(purpose, {LABELLED, NONE_OF_THESE, SKIPPED})

    def add_class(self, name: str) -> str:
        """Allow labels of a class that the model lacks. `update` learns it from three labels."""
        with self.store(write=True) as store:
            return store_class(store, name)

    def import_labels(
        self,
        data: DataSource,
        *,
        purpose: str = "fit",
        random: bool = False,
        add_class: str | Sequence[str] = (),
        set: Assignments = None,
    ) -> int:
        """Store the labels of DATA, whose images must be the site's. Returns how many there were.

        Args:
            purpose: For images that the site did not ask for, unless a column `purpose` has one.
            random: Those images are a random sample of the site, so they may measure it.
            add_class: Labels that are new classes. Any other unknown label is an error.
        """
        require_purpose(purpose)
        with self.store() as store:
            multi_label = store.get("multi_label", False)
        rows = exchange.read_labels(data, set, multi_label)
        found = self._identify([row["path"] for row in rows])
        exchange.require_agreement(found, rows)
        new = [row["label"] for row in rows if row["status"] == exchange.NEW_CLASS]
        with self.store(write=True) as store:
            for name in [*([add_class] if isinstance(add_class, str) else add_class), *new]:
                store_class(store, name)
            answers = [
                Answer(
                    image,
                    LABELLED if x["label"] else x["status"],
                    x["label"],
                    x["purpose"] or purpose,
                )
                for image, x in zip(found, rows, strict=True)
            ]
            replaced = record(store, answers, random=random)
        if replaced:
            log.warning(f"The import replaced {counted(replaced, 'label')} that the site had.")
        return len(dict.fromkeys(found))

    def export_labels(
        self, output: PathLike, *, purpose: str | None = None, overwrite: bool = False
    ) -> None:
        """Write the answers as a CSV file, which `import_labels` reads."""
        if purpose is not None:
            require_purpose(purpose)
        file = self._output_file(output, "labels", overwrite)
        with self.store() as store:
            file.write(exchange.labels_as_csv(store, self.path, purpose))

    def estimate(self) -> SiteUpdate | None:
        """What `update` would find, without storing anything. None until there are labels."""
        now, model, features = self._snapshot("fit")
        return fitting.refit(now, model, features)[1] if now.learnable.any() else None

    def update(self, *, use: bool | None = None) -> SiteUpdate:
        """Refit the head to all the labels for fitting, and store it as a new version.

        The new version has no decision rule, since the old one would not hold for it.

        Args:
            use: Whether it becomes current. By default it does if the advice is "use".
        """
        now, model, features = self._snapshot("fit")
        if not now.learnable.any():
            raise AfieldError(
                "The site has no labels of the model's classes to fit on. Label some images first."
            )
        found, result = fitting.refit(now, model, features)
        adapted = fitting.with_head(now, model, found, features)
        use = result.advice == "use" if use is None else use
        details = {
            key: result.to_json()[key] for key in ("before", "after", "gain", "advice", "labels")
        }
        details["labels_digest"] = now.labels_digest
        fitted = now.answers.take(now.learnable).column("image")
        version = self._add_version(adapted, "adapted", now, details, fitted, use)
        stored: dict[str, Any] = {"model": self._file(version), "model_id": version.model_id}
        return replace(result, **stored, version=version.number, is_current=use)

    def thresholds(self, name: str) -> list[dict[str, Any]]:
        """Rows of `threshold`, `recall` and `false_alarms` for a class, on calibration labels.

        The first row's threshold is None: it is for predicting the likeliest class.
        """
        return fitting.thresholds(*self._snapshot("calibration"), name)

    def calibrate(
        self,
        *,
        recall: Fractions | None = None,
        false_alarms: Fractions | None = None,
        threshold: Fractions | None = None,
        max_error: float | None = None,
        unknown: float | None = None,
        confidence: float = 0.95,
    ) -> Version:
        """`afield.calibrate` on the calibration labels. The result becomes the current version."""
        now, model, features = self._snapshot("calibration")
        targets = Targets(
            parse_fractions(recall or {}, model.classes, "--recall"),
            max_error,
            parse_fractions(false_alarms or {}, model.classes, "--false-alarms"),
            parse_fractions(threshold or {}, model.classes, "--threshold"),
            confidence,
            unknown,
        )
        ruled = fitting.with_rule(now, model, features, targets)
        details: dict[str, Any] = {"labels": int(np.sum(~now.answers.skipped))}
        details["labels_digest"] = now.version.details.get("labels_digest")
        return self._add_version(ruled, "calibrated", now, details, now.fitted, True)

    def test(
        self,
        require: str | Sequence[str] | None = None,
        out: PathLike | None = None,
        *,
        overwrite: bool = False,
        progress: bool = True,
    ) -> Evaluation:
        """`afield.evaluate` of the current version on the test labels.

        Args:
            require: Criteria such as "recall:crack>=0.95". By default, those of the last test.
            out: A folder for the acceptance report.
        """
        with self.store() as store:
            version, (data, notes) = store.current(), acceptance.held_out_data(store, self.path)
            caveats = acceptance.caveats(store)
            require = store.get("criteria", []) if require is None else require
        criteria = [require] if isinstance(require, str) else list(require)
        how: dict[str, Any] = {"out": out, "overwrite": overwrite, "progress": progress}
        model = self._models.load(version)
        found = evaluate(model, data, require=criteria, notes=notes + caveats, **how)
        with self.store(write=True) as store:
            acceptance.record_test(store, version, criteria, found)
        return replace(found, warnings=[*(found.warnings or ()), *caveats])

    def export(
        self, output: PathLike, *, fixed_size: bool = False, overwrite: bool = False
    ) -> None:
        """Write the current version as `afield.export` does. A site of a run needs torch for it."""
        source = self.model
        self._output_file(output, "an export", overwrite)
        with _exporting:
            if not (exported := source.with_name(ONNX_NAME)).is_file():
                options = {k: x for k, x in self._models.options.items() if k != "device"}
                export(source, exported, overwrite=True, **options)
        export(exported, output, fixed_size=fixed_size, overwrite=overwrite)

    def use(self, version: int) -> None:
        """Make any version the current one."""
        with self.store(write=True) as store:
            if (found := store.versions().get(version)) is None:
                raise AfieldError(
                    f"The site has no version {version}. It has {listing(store.versions())}."
                )
            if not self._file(found).is_file():
                raise AfieldError(f"{self._file(found)} is missing. Restore it from a copy.")
            store.activate(version)

    @property
    def model(self) -> Path:
        """The current version's file."""
        with self.store() as store:
            return self._file(store.current())

    def status(self) -> dict[str, Any]:
        """The counts of images and labels, the versions and the tests, as JSON values."""
        with self.store() as store:
            return site_status(store, self.path)

    @contextmanager
    def store(self, *, write: bool = False) -> Iterator[Store]:
        """One transaction on the database. It is not part of the public interface."""
        with self._folder.transaction(write=write) as connection:
            yield Store(connection)

    def _file(self, version: Version) -> Path:
        return self._folder.version_file(version.number, version.file)

    def _features(self) -> np.ndarray:
        with self.store() as store:
            if len(self._cached_features) != store.count():
                self._cached_features = store.features()
            return self._cached_features

    def _snapshot(self, purpose: str) -> tuple[Snapshot, Predictor, np.ndarray]:
        with self.store() as store:
            now = Snapshot.read(store, purpose)
        features = self._features()[: len(now.population.strata)]
        return *fitting.matched(now, self._models.load(now.version), purpose == "fit"), features

    def _add_version(
        self,
        model: Predictor,
        kind: str,
        now: Snapshot,
        details: dict[str, Any],
        fitted: Iterable[int],
        use: bool,
    ) -> Version:
        with self.store(write=True) as store:
            if store.current() != now.version:
                raise AfieldError("Someone else has just changed the current version. Try again.")
            version = add_version(store, self._folder, model, kind, now.version, details, fitted)
            if use:
                store.activate(version.number)
                self._models.keep(model)
        return version

    def _identify(self, paths: Sequence[Any]) -> list[int]:
        if others := [each for each in paths if not isinstance(each, str | os.PathLike)]:
            raise AfieldError(f"Name each image by its path, not by a {type(others[0]).__name__}.")
        digests = [file_digest(path) for path in paths]
        with self.store() as store:
            found = [identify(store, *each) for each in zip(paths, digests, strict=True)]
        if None in found:
            raise exchange.not_of_site([x for x, i in zip(paths, found, strict=True) if i is None])
        return [image for image in found if image is not None]

    def _answers(self, purpose: str | None, statuses: set[str]) -> dict[str, str | None]:
        if purpose is not None:
            require_purpose(purpose)
        with self.store() as store:
            return {
                path_of(store, self.path, x.image): (
                    NONE_OF_THESE if x.status == NONE_OF_THESE else x.label
                )
                for x in store.samples()
                if x.status in statuses and purpose in (None, x.purpose)
            }

    def _output_file(self, output: PathLike, kind: str, overwrite: bool) -> OutputFile:
        own = [self._folder.database, *self.path.glob("versions/*/*")]
        return OutputFile(output, kind, inputs=own, overwrite=overwrite)


def _answer(image: int, label: Any, classes: Sequence[str]) -> Answer:
    if label is None:
        return Answer(image, SKIPPED)
    if isinstance(label, list | tuple | set):
        label = SEVERAL.join(map(str, label)) or NO_LABELS
    if label == NONE_OF_THESE and label not in classes:
        return Answer(image, NONE_OF_THESE)
    return Answer(image, LABELLED, str(label))


def _require_no_site(folder: SiteFolder) -> None:
    if any(folder.path.glob(DATABASE_NAME)):
        raise AfieldError(
            f"{folder.path} is already a site, and its labels are never replaced. Choose another "
            "--out, or add images to it with `afield site add SITE IMAGES`."
        )
