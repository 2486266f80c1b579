"""`afield.assess`: is a new site like the training data, and which of its images to label."""

import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import bdtrc

from afield.adaptation.inputs import (
    MOST_IMAGES,
    PURPOSE,
    TO_FIT,
    TO_MEASURE,
    Labels,
    groups_of,
    site_table,
)
from afield.adaptation.sampling import NOT_ASKED, PURPOSES, draw, stratify
from afield.adaptation.source import Source, reference_of
from afield.config.options import Assignments, parse_assignments
from afield.data.open import DataSource
from afield.data.similarity.fingerprints import digests_of
from afield.data.stores import FileStore
from afield.errors import AfieldError
from afield.files import PathLike, write_json, write_text
from afield.inference.appearance import IMAGES_MEASURED, differences, measure_appearance
from afield.inference.features import FeatureTable
from afield.inference.open import open_model
from afield.inference.overlap import find_overlap
from afield.inference.predictor import Predictor
from afield.inference.shift_test import compare_batch
from afield.seeds import stream
from afield.storage.outputs import OutputFolder
from afield.targets import Target
from afield.views.assessment import assessment_page, labelling_sheet
from afield.views.labelling import labelling_page, picture_url
from afield.views.pages import thumbnail_url

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FILES = ("assessment.json", "label.html", "to_label.csv", "report.html")
_PER_CLASS, _LEAST_PICKS, _MOST_PICKS_UNASKED, _MOST_PICKS = 5, 20, 200, 1000
_PIXELS = ("data.channels", "data.intensity")
_FEW_IMAGES, _EXAMPLES_SHOWN = 30, 12
_PAGE_PIXELS, _SIDES = 100e6, (640, 2048)  # label.html must stay small enough to mail.
# Predictions have collapsed when one class has taken this much of the other classes' usual part.
_COLLAPSED = 2 / 3


@dataclass(frozen=True)
class Assessment:
    """What a site's unlabelled images say of a model. It is not whether the model is right.

    Attributes:
        images: How many were tested. Of more than 2,000, that many are drawn from those `listed`.
        verdict: "familiar" or "shifted". It is shifted if `agreement` is over `limit`. A zero-shot
            model has nothing to compare with: every site is shifted, and the figures are None.
        to_label: The files to label, drawn at random. The first few are a fair sample too.
        novel: The fraction of the images whose novelty is above 1, which is 5% at the sources.
        answers: Each class's fraction of the model's predictions.
        collapsed: The class that nearly all images were given, if there is one.
        differences: By trait, such as brightness, a word for how these images differ.
        appearance: Quantiles of each trait, for the "sources" and the "site".
        command: What to run on the labels.
    """

    images: int
    verdict: str
    agreement: float | None
    limit: float | None
    novel: float | None
    answers: dict[str, float]
    collapsed: str | None
    differences: dict[str, str]
    appearance: dict[str, dict[str, list[float]] | None]
    adapted: bool
    model_id: str
    warnings: list[str]
    listed: int
    unreadable: int = 0
    to_label: list[str] = field(default_factory=list)
    random: bool = False
    command: str = ""

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def assess(
    run: PathLike | Predictor,
    images: Any,
    out: PathLike | None = None,
    *,
    count: int | None = None,
    random: bool = False,
    labels: DataSource | None = None,
    set: Assignments = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Assessment:
    """Test whether a site's images are like the training data, and draw some to label.

    Args:
        images: What `predict` takes. No label or folder name is read.
        out: A folder for report.html, the labelling page label.html, and to_label.csv.
        count: How many images to draw; by default five for each class, from 20 to 200.
        random: Draw with equal probability, for `calibrate` and `evaluate`. The draw for `adapt`
            is stratified instead, so that it meets a rare class early.
        labels: Labels that you already have. Their images are not drawn again.
        set: `data.*` settings for reading the images.
        options: Those of `afield.load`.
    """
    if count is not None and not 1 <= count <= _MOST_PICKS:
        raise AfieldError(f"--count must be from 1 to {_MOST_PICKS:,}, not {count}.")
    how: dict[str, Any] = {"inputs": [run, images, labels], "overwrite": overwrite}
    output = None if out is None else OutputFolder(out, "assessment", _FILES, **how)
    model = open_model(run, set, **options)
    reference_of(model)
    site = site_table(model, images, set, progress)
    sources = [site.catalogue.source(index) for index in site.ids.tolist()]
    found = compare_site(model, site.features, site.logits, sources)

    count = count or int(
        np.clip(_PER_CLASS * len(model.classes), _LEAST_PICKS, _MOST_PICKS_UNASKED)
    )
    earlier = [] if labels is None else Labels.read(model, labels, set, progress).tables
    rows = _draw(model, site, earlier, count, out, random)
    rows = [row for row in rows if isinstance(sources[row], str | os.PathLike)]
    warnings = [*site.warnings, *found.warnings]
    if not rows and isinstance(site.catalogue.store, FileStore):
        warnings.append("No image is left to label: each is, or is in a group with, a used one.")
    found = replace(
        found,
        listed=len(site.catalogue),
        unreadable=len(site.unreadable),
        to_label=[os.fspath(sources[row]) for row in rows],
        random=random,
        command=_next_command(model, images, labels, random, set),
        warnings=warnings,
    )
    for warning in warnings[len(site.warnings) :]:
        log.warning("%s", warning)
    if output is not None:
        with output.writing() as staging:
            _write(
                staging,
                output.path.resolve().name,
                found,
                model,
                site,
                site.take(np.array(rows, int)),
            )
    return found


def compare_site(
    model: Predictor, features: np.ndarray, logits: np.ndarray, images: Sequence[Any]
) -> Assessment:
    """The assessment of a site, with nothing to label. Only a few of the `images` are read."""
    rows = stream("assess").permutation(len(features))[:MOST_IMAGES]
    reference, sources = reference_of(model), max(len(model.sources), 1)
    test = reference and compare_batch(features[rows], reference, sources)
    classes, measured = model.classes, [images[row] for row in rows[:IMAGES_MEASURED]]
    in_files = all(isinstance(each, str | os.PathLike) for each in measured)
    appearance = measure_appearance(measured, model.preprocessing, threads=in_files)
    predicted = np.bincount(model.target.predict(logits[rows]), minlength=len(classes)) / len(rows)

    counts, usual = np.bincount(Target().predict(logits[rows])), _class_prior(model)
    top, warnings = int(counts.argmax()), []
    is_most = counts[top] / len(rows) >= usual[top] + _COLLAPSED * (1 - usual[top])
    if (present := model.target.present(logits[rows])) is not None:
        predicted, is_most = present.mean(axis=0), False
    if collapsed := is_most and bdtrc(counts[top] - 1, len(rows), usual[top]) < 0.01:
        warnings.append(
            f"The model predicts '{classes[top]}' for {counts[top] / len(rows):.0%} of the images. "
            "Either that class is so common here, or the model is failing."
        )
    if test and test.verdict == "familiar" and len(rows) < _FEW_IMAGES:
        warnings.append(
            f"With {len(rows)} image(s), only a large shift would show. Give {_FEW_IMAGES} or "
            "more, drawn at random."
        )
    return Assessment(
        images=len(rows),
        verdict=test.verdict if test else "shifted",
        agreement=test.agreement if test else None,
        limit=test.limit if test else None,
        novel=test.novel if test else None,
        answers=dict(zip(classes, predicted.tolist(), strict=True)),
        collapsed=classes[top] if collapsed else None,
        differences=differences(model.metadata.appearance or {}, appearance or {}),
        appearance={"sources": model.metadata.appearance, "site": appearance},
        adapted=model.adapted,
        model_id=model.model_id,
        warnings=warnings,
        listed=len(features),
    )


def fitting_order(model: Predictor, site: FeatureTable) -> np.ndarray:
    """All the site's rows, in the order in which they are drawn for `adapt`.

    It is the same for a model and its adapted copies. So a second draw continues the first, and
    `adapt` can recognise labels as drawn fairly.
    """
    logits = site.logits if model.head is None else Source.of(model).head(site.features)
    groups, unasked = groups_of([site], Target().predict(logits)), np.full(len(site), NOT_ASKED)
    return draw(stratify(logits), groups, unasked, len(site), "fit", stream("draw"))


def _draw(
    model: Predictor,
    site: FeatureTable,
    earlier: list[FeatureTable],
    count: int,
    out: PathLike | None,
    random: bool,
) -> list[int]:
    """Rows that nobody has been asked for, and that share no group with another purpose's."""
    overlap = find_overlap(model.metadata, site, at_its_site=True)
    digests = digests_of(site.fingerprints)
    asked = np.isin(digests, [x for table in earlier for x in digests_of(table.fingerprints)])
    is_copy = np.ones(len(site), bool)
    is_copy[np.unique(digests, return_index=True)[1]] = False
    if not random:
        taken = asked | is_copy | overlap.images.get("adapting", False)
        order = fitting_order(model, site)
        return order[~(taken | overlap.mask(["calibration"]))[order]][:count].tolist()
    purposes = np.where(asked, PURPOSES.index("test"), NOT_ASKED)
    purposes[overlap.mask()] = PURPOSES.index("fit")
    groups = groups_of([site], Target().predict(site.logits))
    # Another folder, model or count gives another draw, and the same command the same one.
    rng = stream("draw", model.model_id, count, os.fspath(Path(out or "").absolute()))
    order = draw(np.zeros(len(site), int), groups, purposes, len(site), "test", rng, False)
    return order[~is_copy[order]][:count].tolist()


def _class_prior(model: Predictor) -> np.ndarray:
    reference, counts = model.metadata.reference, np.ones(len(model.classes))
    if reference and model.sources:
        counts = np.array(model.metadata.class_prior or reference.features.counts, float)
    return counts if model.target.multi_label else counts / counts.sum()


def _next_command(
    model: Predictor, images: Any, labels: Any, random: bool, set: Assignments
) -> str:
    def paths(given: Any, otherwise: str) -> list[str]:
        listed = given if isinstance(given, list | tuple) else [given]
        if len(listed) > 3 or not all(isinstance(x, str | os.PathLike) for x in listed):
            return [otherwise]
        return [f"./{text}" if text.startswith("-") else text for text in map(os.fspath, listed)]

    path = model.path
    run = paths(path.parent if path and path.name == model.file_name else path, "RUN")
    files = ",".join([*(paths(labels, "EARLIER.csv") if labels is not None else []), "labels.csv"])
    words = ["evaluate", *run, files]
    if not random:
        words = ["adapt", *run, *paths(images, "IMAGES"), "--labels", files, "--out", "adapted"]
    given = parse_assignments(set)
    settings = (f"--set={key}={given[key]}" for key in _PIXELS if key in given)
    return shlex.join(["afield", *words, *settings])


def _write(
    folder: Path,
    name: str,
    found: Assessment,
    model: Predictor,
    site: FeatureTable,
    drawn: FeatureTable,
) -> None:
    catalogue, document = site.catalogue, found.to_json()
    side = int(np.clip(np.sqrt(_PAGE_PIXELS / max(len(drawn), 1)), *_SIDES))
    read = replace(model.preprocessing, size=side // 2).read
    tasks = []
    for index, path in zip(drawn.ids.tolist(), found.to_label, strict=True):
        columns = {PURPOSE: TO_MEASURE if found.random else TO_FIT}
        if site.groups.any():
            columns = {"group": catalogue.group(index), **columns}
        # The browser saves its CSV wherever it likes, so the paths in it are absolute.
        picture = picture_url(read(path), side)
        tasks.append({"path": str(Path(path).absolute()), "picture": picture, "columns": columns})
    shown = site.sample(_EXAMPLES_SHOWN)
    examples = [
        (thumbnail_url(model.preprocessing.read(catalogue.source(index))), model.classes[label])
        for index, label in zip(shown.ids.tolist(), model.target.predict(shown.logits), strict=True)
    ]
    title, usual = f"{name}, for model {model.model_id}", _class_prior(model).tolist()
    page = labelling_page(
        tasks,
        model.classes,
        title=title,
        command=found.command,
        multi_label=model.target.multi_label,
    )
    write_json(folder / "assessment.json", document)
    write_text(folder / "label.html", page)
    write_text(folder / "to_label.csv", labelling_sheet(tasks))
    write_text(folder / "report.html", assessment_page(name, document, examples, usual))
