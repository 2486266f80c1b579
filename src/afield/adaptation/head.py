"""Choosing a new site's head from its features, with or without labels."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from afield.adaptation.class_prior import Shift, estimate_shift
from afield.adaptation.ridge import Head, guess, refit_labelled, refit_unlabelled
from afield.inference.metadata import ModelMetadata
from afield.inference.novelty import FeatureStatistics
from afield.inference.shift_test import compare_batch

FEW_IMAGES, _FEW_PER_CLASS, _FEW_FOR_STATED_MIX = 40, 3, 20
# A class is commoner than at the sources once it has this share of what the others had there.
_COMMONER = 0.15


@dataclass(frozen=True, eq=False)
class Unlabelled:
    """A head that was adapted without labels.

    Attributes:
        basis: What the mix of classes rests on. It is "stated" by the user or "assumed" to be the
            sources', and the head is refitted; or it is "estimated", and only the bias moves.
    """

    head: Head
    basis: str
    class_mix: np.ndarray
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class Source:
    """What a model knows of its sources, which is all that adapting needs of them."""

    head: Head
    card: ModelMetadata
    reference: FeatureStatistics

    @property
    def class_mix(self) -> np.ndarray:
        counts = np.array(self.card.class_mix or self.reference.features.counts, float)
        return counts / counts.sum()

    def adapt(self, features: np.ndarray, mix: np.ndarray | None = None) -> Unlabelled:
        """Adapt without labels. `mix` is the share of each class that the user expects."""
        features, classes = features.astype(np.float64), self.card.classes
        if mix is not None and len(features) >= _FEW_FOR_STATED_MIX:
            return Unlabelled(refit_unlabelled(self.head, features, mix), "stated", mix, [])
        shift = self._shift(features)
        cautious = self.head.moved(-shift.logits)
        answers = np.bincount(self.head(features).argmax(axis=1), minlength=len(classes))
        excess = self._excess(answers / len(features))
        top = int(excess.argmax())

        def doubt(decision: str) -> list[str]:
            return [
                f"{answers[top] / len(features):.0%} of the images were called '{classes[top]}', "
                f"which has {self.class_mix[top]:.0%} of the sources. Without labels, a shift and "
                f"a commoner class cannot be told apart. {decision} State the mix that you expect "
                "with --mix, or better, label a few images."
            ]

        uneven = excess[top] > _COMMONER
        if not self._are_enough(features):
            few = f"{len(features)} image(s) are too few to"
            warnings = shift.warnings or (doubt(f"And {few} refit the head.") if uneven else [])
            ignored = [f"{few} hold to a mix, so it is ignored."] * (mix is not None)
            return Unlabelled(cautious, "estimated", shift.class_mix, warnings + ignored)
        if compare_batch(features, self.reference, len(self.card.sources)).verdict == "familiar":
            return Unlabelled(cautious, "estimated", shift.class_mix, shift.warnings)
        if self._is_lopsided(features, shift):
            warnings = doubt("The mix seems to have changed, so little was corrected.")
            return Unlabelled(cautious, "estimated", shift.class_mix, warnings)
        head = refit_unlabelled(self.head, features, self.class_mix)
        harm = f"It was taken for a shift, which does harm if '{classes[top]}' is that common."
        return Unlabelled(head, "assumed", self.class_mix, doubt(harm) if uneven else [])

    def likely_mix(self, features: np.ndarray) -> np.ndarray | None:
        """The sources' mix, unless these images speak against it or are too few to."""
        features = features.astype(np.float64)
        doubtful = not self._are_enough(features) or self._is_lopsided(
            features, self._shift(features)
        )
        return None if doubtful else self.class_mix

    def refit(
        self,
        labelled: np.ndarray,
        labels: np.ndarray,
        unlabelled: np.ndarray,
        mix: np.ndarray | None = None,
    ) -> Head:
        """Adapt with labels. `mix` is that of the unlabelled images, if it is known."""
        labelled, unlabelled = labelled.astype(np.float64), unlabelled.astype(np.float64)
        return refit_labelled(self.head, self.reference.features, labelled, labels, unlabelled, mix)

    def _are_enough(self, features: np.ndarray) -> bool:
        return len(features) >= max(FEW_IMAGES, _FEW_PER_CLASS * len(self.card.classes))

    def _shift(self, features: np.ndarray) -> Shift:
        head, gaussians = self.head, self.reference.features
        return estimate_shift(features, gaussians, head.weight, head.bias, self.card.classes)

    def _excess(self, mix: np.ndarray) -> np.ndarray:
        return (mix - self.class_mix) / np.maximum(1 - self.class_mix, 1e-12)

    def _is_lopsided(self, features: np.ndarray, shift: Shift) -> bool:
        """Whether three estimates of the mix, each often wrong, agree that a class is commoner."""
        answers = softmax(self.head(features) / self.card.temperature, axis=1)
        suspects = self._excess(np.minimum(answers.mean(axis=0), shift.class_mix)) > _COMMONER
        if not suspects.any():
            return False
        weight = self.head.weight - self.head.weight.mean(axis=0)
        axes = np.linalg.svd(weight, full_matrices=False)[2][: len(weight) - 1]
        points, centres = features @ axes.T, self.reference.features.means @ axes.T
        starts = guess(self.head(features), self.class_mix), answers
        _, by_shape = max((_fit_shape(points, centres, s) for s in starts), key=lambda fit: fit[0])
        return bool((self._excess(by_shape)[suspects] > _COMMONER).any())


def _fit_shape(
    points: np.ndarray, centres: np.ndarray, shares: np.ndarray
) -> tuple[float, np.ndarray]:
    """The log-likelihood and mix of Gaussians at `centres`, moved and scaled freely, by EM.

    Where the points lie has no bearing on it, so no shift has: only how they cluster.
    """
    points = points - points.mean(axis=0)
    count, width = points.shape
    for _ in range(15):
        mix = shares.mean(axis=0)
        around = centres - mix @ centres
        extent = mix @ np.square(around).sum(axis=1) + 1e-12
        means = max(np.sum(points * (shares @ around)) / count / extent, 0.01) * around
        mixed = points.T @ shares @ means / count
        scatter = points.T @ points / count - mixed - mixed.T + means.T * mix @ means
        covariance = 0.7 * scatter + (0.3 * np.trace(scatter) / width + 1e-12) * np.eye(width)
        precision = np.linalg.inv(covariance)
        log_joint = points @ precision @ means.T - np.sum(means @ precision * means, axis=1) / 2
        log_joint += np.log((count * mix + 1) / (count + len(mix)))
        shares = softmax(log_joint, axis=1)
    own = logsumexp(log_joint, axis=1) - np.sum(points @ precision * points, axis=1) / 2
    return own.mean() - np.linalg.slogdet(covariance)[1] / 2, shares.mean(axis=0)


def out_of_fold_logits(
    source: Source,
    labelled: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
    unlabelled: np.ndarray,
    mix: np.ndarray | None,
) -> np.ndarray:
    """Each labelled image's logits from a head that was refitted without its fold.

    They are NaN where that head had no label of the image's class, as the final head will have.
    """
    logits = np.full((len(labels), len(source.head.bias)), np.nan)
    for fold in np.unique(folds):
        kept = folds != fold
        if (scored := ~kept & np.isin(labels, labels[kept])).any():
            head = source.refit(labelled[kept], labels[kept], unlabelled, mix)
            logits[scored] = head(labelled[scored])
    return logits
