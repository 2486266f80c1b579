"""A cautious estimate of how far a new domain's features have moved, and of its mix of classes.

`adapt` relies on it where it can assume no mix.

Matching means would take a common class for a shift. So an image of class c is modelled as

    u ~ N(δ + s · m_c, v · I),    c ~ π

in the whitened span of the sources' class means m_c, and EM estimates the shift δ, the mix π, and
s and v, since classes lie closer together and spread wider in a new domain. The prior on π is the
sources' mix. That on δ is as wide as the shift seen outside the span, which no mix can cause.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from afield.inference.novelty import Gaussians

MOST_IMAGES = 2000
_FEW_IMAGES, _FEW_PER_CLASS = 20, 2
_ONE_SIDED = 0.8

# These weights were chosen with PACS in view. Features are far from Gaussian, so the images
# together weigh as eight; the priors on π, s and v weigh as three, three and two.
_EVIDENCE, _MIX_PRIOR, _SCALE_PRIOR, _VARIANCE_PRIOR = 8, 3, 3, 2
_SHIFT_WITHIN_TO_OUTSIDE = 4
_SCALES = (0.05, 1.5)
_ITERATIONS = 25


@dataclass(frozen=True)
class Shift:
    """`logits` is what to subtract, and `changed` the share of the labels that it moves."""

    logits: np.ndarray
    class_mix: np.ndarray
    changed: float
    warnings: list[str]


class _Fit(NamedTuple):
    log_posterior: float
    mix: np.ndarray
    scale: float
    trust: float  # The share of the apparent shift that the prior leaves.


def estimate_shift(
    features: np.ndarray,
    sources: Gaussians,
    weight: np.ndarray,
    bias: np.ndarray,
    classes: Sequence[str],
) -> Shift:
    """From a new domain's `features`, for a head of this weight and bias."""
    known = sources.counts > 0
    centre = sources.means[known].mean(axis=0, dtype=np.float64)
    features, means = features.astype(np.float64), sources.means[known] - centre
    points, centres = sources.whiten(features - centre), sources.whiten(means)
    span = np.linalg.svd(centres, full_matrices=False)[2][: max(len(means) - 1, 1)]
    outside = points.mean(axis=0) - points.mean(axis=0) @ span.T @ span
    seen = sources.axes @ outside if len(sources.axes) else outside
    shift_variance = _SHIFT_WITHIN_TO_OUTSIDE * float(np.mean(seen**2)) + 0.01

    points, centres = points @ span.T, centres @ span.T
    usual_mix = sources.counts[known] / sources.counts.sum()
    starts = np.zeros(len(span)), points.mean(axis=0) - usual_mix @ centres
    fits = (_fit(points, centres, usual_mix, shift_variance, start) for start in starts)
    best = max(fits, key=lambda fit: fit.log_posterior)

    apparent = features.mean(axis=0) - centre - best.scale * best.mix @ means
    moved = best.trust * weight @ apparent
    logits, mix = features @ weight.T + bias, np.zeros(len(classes))
    before, after, mix[known] = logits.argmax(axis=1), (logits - moved).argmax(axis=1), best.mix
    warnings = _warnings(before, mix, sources.counts / sources.counts.sum(), classes)
    return Shift(moved, mix, float(np.mean(before != after)), warnings)


def _fit(
    points: np.ndarray,
    centres: np.ndarray,
    usual_mix: np.ndarray,
    shift_variance: float,
    shift: np.ndarray,
) -> _Fit:
    evidence, dimensions = min(len(points), _EVIDENCE), points.shape[1]
    mean, mix, scale, variance = points.mean(axis=0), usual_mix, 1.0, 1.0

    def squared_distances() -> np.ndarray:
        moved, targets = points - shift, scale * centres
        return (moved**2).sum(axis=1)[:, None] - 2 * moved @ targets.T + (targets**2).sum(axis=1)

    def log_joint() -> np.ndarray:
        return np.log(mix) - (squared_distances() / variance + dimensions * np.log(variance)) / 2

    for _ in range(_ITERATIONS):
        shares = softmax(log_joint(), axis=1)
        found = shares.mean(axis=0)
        mix = (evidence * found + _MIX_PRIOR * usual_mix) / (evidence + _MIX_PRIOR)

        precision, expected = evidence / variance, found @ centres
        trust = precision / (precision + 1 / shift_variance)
        agreement = np.sum((points - mean) * (shares @ centres)) / len(points)
        agreement += (1 - trust) * mean @ expected
        extent = found @ (centres**2).sum(axis=1) - trust * expected @ expected
        scale = (precision * agreement + _SCALE_PRIOR) / (precision * extent + _SCALE_PRIOR)
        scale = float(np.clip(scale, *_SCALES))
        shift = trust * (mean - scale * expected)
        scatter = evidence * np.sum(shares * squared_distances()) / len(points)
        variance = (scatter + _VARIANCE_PRIOR) / (evidence * dimensions + _VARIANCE_PRIOR)

    priors = _MIX_PRIOR * usual_mix @ np.log(mix)
    priors -= (shift @ shift / shift_variance + _SCALE_PRIOR * (scale - 1) ** 2) / 2
    return _Fit(evidence * logsumexp(log_joint(), axis=1).mean() + priors, found, scale, trust)


def _warnings(
    answers: np.ndarray, mix: np.ndarray, usual_mix: np.ndarray, classes: Sequence[str]
) -> list[str]:
    warnings = []
    if len(answers) < (enough := min(max(_FEW_IMAGES, _FEW_PER_CLASS * len(classes)), MOST_IMAGES)):
        warnings.append(
            f"{len(answers)} image(s) are too few to tell a shift from chance. Give {enough} or "
            "more, drawn at random from the new domain."
        )
    shares = np.maximum(mix, np.bincount(answers, minlength=len(classes)) / len(answers))
    top = int(shares.argmax())
    if shares[top] >= max(_ONE_SIDED, (1 + usual_mix[top]) / 2):
        warnings.append(
            f"The images are too one-sided to tell: {shares[top]:.0%} look like '{classes[top]}'. "
            "If they really are, adapting may do harm, so give a wider mix. If they are not, the "
            "model has collapsed on this domain: check the adapted one on some labelled images."
        )
    return warnings
