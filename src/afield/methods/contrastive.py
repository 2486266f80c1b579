"""Losses over pairs of images. They mask, as selecting rows would make the CPU wait for a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    """The mean where `mask` holds, or 0 if it nowhere does."""
    return values.where(mask, 0).sum(dim) / mask.sum(dim).clamp(min=1)


def masked_logsumexp(values: Tensor, mask: Tensor) -> Tensor:
    """Over each row where `mask` holds. An empty row gives a finite value and no gradient."""
    return values.where(mask, torch.finfo(values.dtype).min).logsumexp(dim=1)


def supervised_contrastive(features: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Khosla et al., 2020, on unit vectors: the mean over the images that have a class mate."""
    others, mates = _pairs(labels)
    similarity = F.normalize(features) @ F.normalize(features).T / temperature
    losses = masked_logsumexp(similarity, others) - masked_mean(similarity, mates, dim=1)
    return masked_mean(losses, mates.any(dim=1))


def semi_hard_triplet(embeddings: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Schroff et al., 2015: the mean over class mates (a, p) of max(0, margin + D_ap − D_an).

    D is the squared distance, and n the nearest image of another class beyond p, else the farthest.
    """
    others, mates = _pairs(labels)
    negatives = others & ~mates
    distances = (embeddings[:, None] - embeddings).square().sum(dim=-1)
    rising = distances.where(negatives, torch.inf).sort(dim=1).values
    last = negatives.sum(dim=1, keepdim=True) - 1
    beyond = torch.searchsorted(rising.detach(), distances.detach(), right=True)
    chosen = rising.gather(1, beyond.minimum(last).clamp(min=0))
    return masked_mean(F.relu(margin + distances - chosen), mates & (last >= 0))


def _pairs(labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each image, all the others, and those of its class."""
    others = ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    return others, others & (labels[:, None] == labels)
