"""`afield.assess`: is a new site like the training data, and which of its images to label."""

import logging
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import bdtrc, softmax

from afield.adaptation.class_prior import MOST_IMAGES
from afield.adaptation.images import SiteSample, reference_of
from afield.adaptation.sampling import pick_to_label
from afield.config.options import Assignments
from afield.errors import AfieldError
from afield.files import PathLike, write_json, write_text
from afield.inference.appearance import IMAGES_MEASURED, differences, measure_appearance
from afield.inference.labelled import file_digest
from afield.inference.open import load
from afield.inference.predictor import Predictor
from afield.inference.shift_test import compare_batch
from afield.metrics.decision import DecisionRule
from afield.seeds import stream
from afield.storage.reports import FORMAT_VERSION, require_free
from afield.storage.run_folder import RunFolder
from afield.views.assessment import assessment_page, labelling_page, labelling_sheet
from afield.views.findings import EXAMPLES_SHOWN, Findings
from afield.views.pages import thumbnail_url

log = logging.getLogger(__name__)

_FILES = ("assessment.json", "label.html", "to_label.csv", "report.html")
_PER_CLASS, _LEAST_PICKS, _MOST_PICKS_UNASKED, _MOST_PICKS = 5, 20, 200, 1000
_FEW_IMAGES = 30
_LABELLING_SIDE = 640
# Answers have collapsed when one class has taken this much of the other classes' usual share.
_COLLAPSED = 2 / 3


@dataclass(frozen=True)
class Assessment:
    """What a site's unlabelled images say of a model. It is not whether the answers are right.

    Attributes:
        images: How many were tested. Of more than 2,000, that many are drawn from those `listed`.
        verdict: "familiar" or "shifted". It is shifted if `agreement` is over `limit`.
        to_label: The files most worth labelling, the most useful first, or a random draw.
        novel: The share of the images whose novelty is above 1, which is 5% at the sources.
        answers: Each class's share of the model's answers.
        collapsed: The class that nearly all images were given, if there is one.
        differences: By trait, such as brightness, a word for how these images differ.
        appearance: Quantiles of each trait, for the "sources" and the "site".
    """

    images: int
    verdict: str
    to_label: list[str]
    listed: int
    unreadable: int
    agreement: float
    limit: float
    novel: float
    answers: dict[str, float]
    collapsed: str | None
    differences: dict[str, str]
    appearance: dict[str, dict[str, list[float]] | None]
    adapted: bool
    random: bool
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def assess(
    run: PathLike | Predictor,
    images: Any,
    out: PathLike | None = None,
    *,
    count: int | None = None,
    random: bool = False,
    set: Assignments = None,
    progress: bool = True,
    **options: Any,
) -> Assessment:
    """Test whether a site's images are like the training data, and pick some to label.

    Args:
        images: What `predict` takes. No label or folder name is read.
        out: A folder for report.html, the labelling page label.html, and to_label.csv.
        count: How many images to pick; by default five for each class, from 20 to 200.
        random: Draw them at random, as `calibrate` and `evaluate` need. `adapt` does not.
        set: `data.*` settings for reading a manifest.
        options: Those of `afield.load`.
    """
    if count is not None and not 1 <= count <= _MOST_PICKS:
        raise AfieldError(f"--count must be from 1 to {_MOST_PICKS:,}, not {count}.")
    folder = None if out is None else require_free(out, _FILES)
    model = run if isinstance(run, Predictor) else load(run, **options)
    reference, classes = reference_of(model), model.classes
    site = SiteSample.read(model, images, MOST_IMAGES, set, progress)
    test = compare_batch(site.features, reference, len(model.sources))
    probabilities = softmax(site.logits.astype(float) / model.temperature, axis=1)
    answers = (model.rule or DecisionRule()).apply(probabilities, classes).labels
    shares = np.bincount(answers, minlength=len(classes)) / len(answers)
    usual = np.array(model.card.class_mix or reference.features.counts, float)
    collapsed = _collapsed(probabilities.argmax(axis=1), usual / usual.sum())

    order = stream("assess").permutation(len(answers)).tolist()
    measured = [site.images[row] for row in order[:IMAGES_MEASURED]]
    in_files = all(isinstance(each, Path) for each in measured)
    appearance = measure_appearance(measured, model.preprocessing, threads=in_files)
    count = count or int(np.clip(_PER_CLASS * len(classes), _LEAST_PICKS, _MOST_PICKS_UNASKED))
    result = Assessment(
        images=len(answers),
        verdict=test.verdict,
        to_label=_pick(model, site, count, random),
        listed=site.listed,
        unreadable=site.unreadable,
        agreement=test.agreement,
        limit=test.limit,
        novel=test.novel,
        answers=dict(zip(classes, shares.tolist(), strict=True)),
        collapsed=None if collapsed is None else classes[collapsed],
        differences=differences(model.card.appearance or {}, appearance or {}),
        appearance={"sources": model.card.appearance, "site": appearance},
        adapted=model.adapted,
        random=random,
        warnings=_warnings(test.verdict, probabilities.argmax(axis=1), collapsed, classes),
    )
    for warning in result.warnings:
        log.warning("%s", warning)
    if folder is not None:
        shown = [(site.images[row], classes[answers[row]]) for row in order[:EXAMPLES_SHOWN]]
        _write(folder, result, model, shown, usual / usual.sum())
    return result


def _collapsed(answers: np.ndarray, usual: np.ndarray) -> int | None:
    """The commonest answer, if it is far commoner than at the sources, and not by chance."""
    counts = np.bincount(answers, minlength=len(usual))
    top = int(counts.argmax())
    taken = counts[top] / len(answers) >= usual[top] + _COLLAPSED * (1 - usual[top])
    return top if taken and bdtrc(counts[top] - 1, len(answers), usual[top]) < 0.01 else None


def _warnings(
    verdict: str, answers: np.ndarray, collapsed: int | None, classes: list[str]
) -> list[str]:
    found = []
    if collapsed is not None:
        name = classes[collapsed]
        why = "The model is probably failing here" if verdict == "shifted" else "That is a fault"
        found.append(
            f"The answers have collapsed onto one class: {np.mean(answers == collapsed):.0%} of "
            f"the images are called '{name}'. {why}, unless nearly all of them are '{name}'."
        )
    if verdict == "familiar" and len(answers) < _FEW_IMAGES:
        found.append(
            f"With {len(answers)} image(s), only a large shift would show. Give {_FEW_IMAGES} or "
            "more, drawn at random."
        )
    return found


def _pick(model: Predictor, site: SiteSample, count: int, random: bool) -> list[str]:
    """Among the files, leaving out copies and those that the model was adapted on."""
    used = set((model.card.adaptation or {}).get("labelled", ()))
    rows: dict[int, int] = {}
    for row, path in enumerate(site.paths):
        if path and (digest := file_digest(path)) not in used:
            rows.setdefault(digest, row)
    if not (free := np.array(list(rows.values()), np.int64)).size:
        return []
    if random:
        picked = stream("draw").permutation(free)[:count]
    else:
        picked = free[pick_to_label(site.features[free], site.logits[free], count)]
    return [str(site.images[row]) for row in picked]


def _write(
    folder: Path, result: Assessment, model: Predictor, shown: list[Any], usual: np.ndarray
) -> None:
    read, document, examples = model.preprocessing.read, result.to_json(), []
    if model.path is not None:
        with suppress(AfieldError):  # A model file may stand alone.
            examples = Findings.read(RunFolder(model.path.parent).findings).examples
    pictures = {
        "sources": examples,
        "site": [{"label": name, "picture": thumbnail_url(read(image))} for image, name in shown],
    }
    # The browser saves its CSV wherever it likes, so the paths in it are absolute.
    paths = [str(Path(path).absolute()) for path in result.to_label]
    large = replace(model.preprocessing, size=_LABELLING_SIDE // 2).read
    views = [thumbnail_url(large(path), _LABELLING_SIDE) for path in paths]
    write_json(folder / "assessment.json", document)
    write_text(folder / "label.html", labelling_page(paths, views, model.classes))
    write_text(folder / "to_label.csv", labelling_sheet(paths))
    usual_shares = dict(zip(model.classes, usual.tolist(), strict=True))
    page = assessment_page(folder.resolve().name, document, pictures, usual_shares)
    write_text(folder / "report.html", page)
