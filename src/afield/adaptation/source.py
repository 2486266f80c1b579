"""What adapting starts from, and the model that it ends in."""

from dataclasses import dataclass, replace

import numpy as np

from afield.errors import AfieldError
from afield.heads import Head
from afield.inference.novelty import FeatureStatistics
from afield.inference.predictor import Predictor
from afield.inference.site_classes import SiteClasses
from afield.targets import Target

_IMAGES_FOR_STATISTICS = (40, 2000)


@dataclass(frozen=True, eq=False)
class Source:
    """A head, and the statistics of the features that it was fitted on, unless it is zero-shot."""

    head: Head
    reference: FeatureStatistics | None
    temperature: float = 1.0

    @property
    def class_means(self) -> dict[int, np.ndarray]:
        """The mean feature of each class that had source images."""
        if self.reference is None:
            return {}
        gaussians = self.reference.features
        return {int(c): gaussians.means[c] for c in np.flatnonzero(gaussians.counts)}

    @property
    def added(self) -> np.ndarray:
        """Which classes the head knows nothing of. `with_classes` gives them the mean row."""
        rows = np.abs(self.head.weight - self.head.weight.mean(axis=0)).max(axis=1)
        return rows < 1e-4 * rows.max()

    def site_classes(
        self, features: np.ndarray, labels: np.ndarray, head: Head
    ) -> SiteClasses | None:
        """From the site's features, whose first rows have these labels, and the head there."""
        classes = np.append(labels, Target().predict(head(features[len(labels) :])))
        directions = self.reference.directions if self.reference else None
        return SiteClasses.fit(features, classes, len(labels), directions)

    @classmethod
    def of(cls, model: Predictor, *, original: bool = True) -> "Source":
        """By default the head from before any adapting, so that no label is fitted twice."""
        if (head := model.head) is None:
            raise AfieldError(
                "This model adapts to each batch by itself, so it cannot be adapted to a site."
                if model.depends_on_batch
                else "Adapting refits a linear head, and this model predicts in its own way."
            )
        metadata, reference = model.metadata, reference_of(model)
        if original and (stored := metadata.source_head) is not None:
            head, reference = (
                Head(stored[:, :-1], stored[:, -1]),
                metadata.source_reference or reference,
            )
            trained = (metadata.adaptation or {}).get("tuned_on") or metadata.seen.has("distilling")
            if not metadata.sources and not trained:
                reference = None  # A zero-shot model's statistics are all the site's.
        return cls(
            Head(head.weight.astype(float), head.bias.astype(float)), reference, model.temperature
        )


def reference_of(model: Predictor) -> FeatureStatistics | None:
    """None for a zero-shot model, until it is adapted."""
    if model.metadata.reference is None and model.sources:
        raise AfieldError(
            "This model has no statistics of its training images: its run did not finish, or it "
            "is an ONNX file from an early release. Finish the run, or export it again."
        )
    return model.metadata.reference


def adapted_model(
    model: Predictor,
    head: Head,
    features: np.ndarray,
    labels: np.ndarray | None = None,
    **changes: object,
) -> Predictor:
    """A copy of the model with this head and no decision rule. `features` are the site's.

    From now on, novelty and `assess` compare images with the site's, if there are enough of them.

    Args:
        labels: Of the first `features`. Novelty is then measured from these classes.
        changes: Other fields of the metadata, such as `seen`.
    """
    source, (least, most) = Source.of(model), _IMAGES_FOR_STATISTICS
    fields = {
        "rule": None,
        "seen": model.metadata.seen.without("calibration"),
        "adaptation": model.metadata.adaptation or {},
        "source_head": np.c_[source.head.weight, source.head.bias],
        "source_reference": None,
        "reference": source.reference,
        "site_classes": None,
    }
    if labels is not None and labels.ndim == 1 and not model.metadata.is_detector:
        fields["site_classes"] = source.site_classes(features, labels, head)
    if len(features) >= least:
        old = model.metadata.reference
        features = features[:: -(-len(features) // most)]
        site = FeatureStatistics.fit(features, Target().predict(head(features)), len(head.bias))
        site = replace(site, ends_in_novelty=bool(old and old.ends_in_novelty))
        fields |= {"reference": site, "source_reference": source.reference}
    return model.derive(head, **fields | changes)
