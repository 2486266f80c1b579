"""A model's scores on labelled images, by domain and by class."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from afield.data.catalogue import Catalogue, Columns, label_text
from afield.data.similarity.groups import independent_groups
from afield.errors import unknown_name
from afield.metrics.classification import classification_scores
from afield.metrics.decision import DecisionRule
from afield.metrics.estimates import proportion_interval
from afield.metrics.multi_label import multi_label_scores
from afield.metrics.predictions import Predictions, calibration_error
from afield.targets import Target
from afield.views.outcomes import headline, score_cells
from afield.views.pages import data_frame, html_table

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on labelled images. The fields up to `review` are by domain.

    Attributes:
        balanced_accuracy: The mean of the classes' accuracies.
        calibration_error: The expected gap between confidence and accuracy, over ten bins.
        commonest_class: Its `label` and `share`, which always guessing it would score.
        commonest_answer: Its `label`, its `share` of the predictions, and the
            `share_of_other_classes` that were given it.
        auroc: The mean over the classes, each against the rest. None for images of one class.
        interval: The 95% intervals of the accuracies, `macro_f1` and `auroc`.
        groups: The number of groups that the intervals resample, or None where there are none.
        by_class: `images`, `sensitivity`, `specificity`, `precision`, `auroc` and `interval`.
        confusion: The number of images by true class and then by predicted class.
        review: The `share` that the model's rule marks for review, the `error` on the others, and
            their `interval`. None if it marks none by design.
        unknown: Under the rule of `calibrate --unknown`, for the `known` images and for the
            `others`, of no class: the number of `images`, the `fraction` marked and its `interval`.
        average_precision: For a multi-label model, the mean over its labels. `accuracy` is then
            the fraction of images with every label right, and `by_class` also has `f1`.
        warnings: Reasons not to take the figures at face value.
        robustness: If it was asked for, the balanced accuracy under each kind of corruption.
        rows: For each image, its `path`, `domain`, `truth`, `label`, `confidence` and `correct`.
        precision: The model's: "float32" or "int8".
        data_fingerprint: A hash of the images and their labels, whatever their names and order.
        seen: By domain, how many `images` the model has seen, or others of their group, and the
            `accuracy` on the rest.
        criteria: For each `criterion` and `domain`, the `value`, `interval`, `images` and
            `verdict`. Seen images are left out.
        verdict: "fail" if a criterion fails, "pass" if all pass, or else "too few images".
        comparison: For each baseline, its `name` and `model_id`, and in `domains` the paired gains.
    """

    accuracy: dict[str, float]
    balanced_accuracy: dict[str, float]
    class_accuracy: dict[str, dict[str, float]]
    images: dict[str, int]
    calibration_error: dict[str, float]
    commonest_class: dict[str, dict[str, Any]]
    commonest_answer: dict[str, dict[str, Any]]
    macro_f1: dict[str, float] = field(default_factory=dict)
    auroc: dict[str, float | None] = field(default_factory=dict)
    interval: dict[str, dict[str, tuple[float, float] | None]] = field(default_factory=dict)
    groups: dict[str, int | None] = field(default_factory=dict)
    by_class: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict, repr=False)
    confusion: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict, repr=False)
    review: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    average_precision: dict[str, float | None] | None = field(default=None, kw_only=True)
    unknown: dict[str, dict[str, Any]] | None = field(default=None, kw_only=True)
    warnings: list[str] | None = None
    robustness: dict[str, Any] | None = None
    rows: list[dict[str, Any]] | None = field(default=None, repr=False)
    model_id: str | None = None
    precision: str | None = None
    adapted: bool | None = None
    date: str | None = None
    data_fingerprint: str | None = None
    seen: dict[str, dict[str, Any]] | None = None
    criteria: list[dict[str, Any]] | None = None
    verdict: str | None = None
    comparison: list[dict[str, Any]] | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls,
        predictions: Mapping[str, Predictions],
        catalogue: Catalogue,
        classes: Sequence[str],
        rule: DecisionRule | None = None,
        *,
        fingerprints: Mapping[str, np.ndarray] | None = None,
        inflation: Mapping[str, float] | None = None,
    ) -> "Evaluation":
        """With the images' `fingerprints`, by domain, the intervals count near-duplicates once.

        `inflation` multiplies the variances of some domains' scores.
        """
        rule, rows = rule or DecisionRule(), {}
        for name, each in predictions.items():
            groups = catalogue.groups[each.indices]
            strata = each.labels if each.present is None else catalogue.label_ids[each.indices]
            if fingerprints:
                groups = with_near_duplicates(groups, fingerprints[name], strata)
            factor = (inflation or {}).get(name, 1.0)
            rows[name] = _scores(each, catalogue, classes, rule, groups, factor)
        names = [each.name for each in fields(cls) if each.default is not None]
        names += ["average_precision"] * catalogue.multi_label
        by_field: dict[str, Any] = {
            name: {domain: row[name] for domain, row in rows.items()} for name in names
        }
        return cls(**by_field)

    def to_json(self) -> dict[str, Any]:
        """Everything but `rows`."""
        found = {name: value for name, value in vars(self).items() if value is not None}
        return {name: value for name, value in found.items() if name != "rows"}

    def to_pandas(self, by: str = "domain") -> "pandas.DataFrame":
        """A DataFrame with a row for each "domain", each "class" of a domain, or each "image".

        Images that were given in a DataFrame keep their labels in its index.
        """
        if by == "image":
            frame = data_frame(rows := self.rows or [])
            index = [getattr(row, "index", None) for row in rows]
            return frame if None in index else frame.set_axis(index)
        if by == "domain":
            return data_frame(self._by_domain()).set_index("domain")
        if by != "class":
            raise unknown_name("kind of row", by, ["domain", "class", "image"])
        rows = [
            {"domain": domain, "class": name} | {k: v for k, v in each.items() if k != "interval"}
            for domain, classes in self.by_class.items()
            for name, each in classes.items()
        ]
        return data_frame(rows).set_index(["domain", "class"])

    def _repr_html_(self) -> str:
        header = "domain", "images", *headline(self.to_json()).values()
        rows = score_cells(self.to_json())
        notes = [f"{x['criterion']} on {x['domain']}: {x['verdict']}" for x in self.criteria or ()]
        caption = f"Evaluation of model {self.model_id}, with 95% intervals"
        return html_table(caption, header, rows, [*notes, *(self.warnings or ())])

    def _by_domain(self) -> list[dict[str, Any]]:
        names = ("images", *headline(self.to_json()), "calibration_error")
        return [
            {"domain": domain} | {name: getattr(self, name).get(domain) for name in names}
            for domain in self.accuracy
        ]


def with_near_duplicates(
    groups: np.ndarray, fingerprints: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Groups in which near-duplicates are joined too. An image that is alone has 0."""
    linked = independent_groups(fingerprints, groups, labels)
    return np.where((groups != 0) | (np.bincount(linked)[linked] > 1), linked + 1, 0)


def image_rows(
    predictions: Predictions,
    catalogue: Catalogue,
    classes: Sequence[str],
    rule: DecisionRule | None = None,
) -> Iterator[dict[str, Any]]:
    """A row for each image. It has `review` if there is a rule, and `unknown` if that says."""
    review, unknown = None, predictions.unknown
    if (present := predictions.present) is not None:
        truths, given = ([label_text(x, classes) for x in m] for m in (predictions.labels, present))
        confidence, right = predictions.confidence, predictions.correct
    else:
        target, (truth, names) = Target(classes, rule=rule), _truth(predictions, catalogue, classes)
        labels, review = _decide(target, predictions)
        truths, given = [names[x] for x in truth], [classes[x] for x in labels]
        confidence, right = target.confidence(predictions.logits), truth == labels
    for place, index in enumerate(predictions.indices.tolist()):
        row = Columns(
            path=catalogue.name(index),
            domain=catalogue.domain(index),
            truth=truths[place],
            label=given[place],
            confidence=float(confidence[place]),
            correct=bool(right[place]),
            **({"review": bool(review[place])} if rule and review is not None else {}),
            **({} if unknown is None else {"unknown": bool(unknown[place])}),
        )
        row.index = getattr(catalogue.row(index), "index", None)
        yield row


def _decide(target: Target, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
    labels, review = target.decide(predictions.logits)
    return labels, review if predictions.unknown is None else review | predictions.unknown


def _truth(
    predictions: Predictions, catalogue: Catalogue, classes: Sequence[str]
) -> tuple[np.ndarray, list[str]]:
    """Indices into the model's classes, followed by the data's for those that the model lacks."""
    own = len(classes) + catalogue.label_ids[predictions.indices].astype(np.int64)
    return np.where(predictions.labels < 0, own, predictions.labels), [*classes, *catalogue.classes]


def _scores(
    predictions: Predictions,
    catalogue: Catalogue,
    classes: Sequence[str],
    rule: DecisionRule,
    groups: np.ndarray,
    inflation: float,
) -> dict[str, Any]:
    """One domain's value of each field of `Evaluation`."""
    if predictions.present is not None:
        return _multi_label_scores(predictions, predictions.present, classes, groups, inflation)
    target, (truth, names) = Target(classes, rule=rule), _truth(predictions, catalogue, classes)
    probabilities = target.probabilities(predictions.logits)
    labels, review = _decide(target, predictions)
    right, spelt = labels == truth, catalogue.label_ids[predictions.indices]
    spellings: Sequence[str] = catalogue.classes
    if len(np.unique(spelt)) > len(np.unique(truth)):  # To a detector, all defects are one class.
        spelt, spellings = truth, names
    sizes, hits = np.bincount(spelt), np.bincount(spelt, right)
    recalls = {spellings[c]: float(hits[c] / sizes[c]) for c in np.flatnonzero(sizes).tolist()}
    favourite = int(np.bincount(labels).argmax())
    given = labels[truth != favourite] == favourite
    return classification_scores(truth, labels, probabilities, groups, names, inflation) | {
        "accuracy": float(right.mean()),
        "balanced_accuracy": float(np.mean(list(recalls.values()))),
        "class_accuracy": recalls,
        "images": len(truth),
        "calibration_error": calibration_error(predictions),
        "commonest_class": _commonest(spelt, spellings),
        "commonest_answer": _commonest(labels, classes)
        | {"share_of_other_classes": float(given.mean()) if len(given) else 0.0},
        "review": _review(right, review, groups) if rule.can_review else None,
    }


def _multi_label_scores(
    predictions: Predictions,
    present: np.ndarray,
    classes: Sequence[str],
    groups: np.ndarray,
    inflation: float,
) -> dict[str, Any]:
    """The commonest class and prediction are whole sets of labels."""
    labels, probabilities = predictions.labels, predictions.probabilities
    scores = multi_label_scores(labels, present, probabilities, groups, classes, inflation)

    def commonest(sets: np.ndarray) -> np.ndarray:
        distinct, counts = np.unique(sets, axis=0, return_counts=True)
        return distinct[counts.argmax()]

    usual, favourite = commonest(labels == 1), commonest(present)
    fits, fits_favourite = (((labels == x) | (labels < 0)).all(axis=1) for x in (usual, favourite))
    given = (present == favourite).all(axis=1)
    return scores | {
        "class_accuracy": {
            k: x["sensitivity"] for k, x in scores["by_class"].items() if x["images"]
        },
        "images": len(labels),
        "calibration_error": calibration_error(predictions),
        "commonest_class": {"label": label_text(usual, classes), "share": float(fits.mean())},
        "commonest_answer": {
            "label": label_text(favourite, classes),
            "share": float(given.mean()),
            "share_of_other_classes": float(
                given[~fits_favourite].sum() / max((~fits_favourite).sum(), 1)
            ),
        },
        "review": None,
    }


def _commonest(labels: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    counts = np.bincount(labels)
    return {"label": names[int(counts.argmax())], "share": float(counts.max() / len(labels))}


def _review(right: np.ndarray, review: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    return {
        "share": float(review.mean()),
        "error": None if review.all() else float(1 - right[~review].mean()),
        "interval": {
            "share": proportion_interval(review, np.ones(len(review), bool), groups),
            "error": proportion_interval(~right, ~review, groups),
        },
    }
