"""A mixture of multiple latent domains (Matsuura and Harada, 2020). It needs no domain labels.

Before each epoch, k-means clusters the training images by style: the channels' means and deviations
after the backbone's first two stages. With p the fraction of the run done and r = tanh(5 p),

    loss = CE + CE(D(f), cluster) + r · the mean entropy of the predictions

The gradient from the discriminator D into f is multiplied by −r. Its loss weights the clusters by
their inverse sizes.
"""

from collections.abc import Iterator
from math import tanh

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from afield.config.options import setting
from afield.methods.activations import prefix_tokens, record_only, stages_of
from afield.methods.contract import Batch, Method, Needs, TrainingImages, Update
from afield.methods.gradients import scale_gradient
from afield.methods.layers import mlp

_COMPONENTS = 256


class MMLD(Method):
    class Settings:
        clusters: int = setting(3, "Latent domains, K", at_least=2, at_most=1000)
        adversary_weight: float = setting(1.0, "Factor on the reversed gradient", at_least=0)
        entropy_weight: float = setting(1.0, "Factor on the entropy", at_least=0)
        mlp_width: int = setting(1024, "Discriminator's width", at_least=1)

    needs = Needs(activations=True)
    cluster_of: Tensor
    cluster_weights: Tensor

    def setup(self) -> None:
        width, clusters = self.settings.mlp_width, self.settings.clusters
        self.discriminator = mlp(self.feature_width(), width, width, clusters, dropout=0.5)
        self.register_buffer("cluster_of", torch.zeros(self.task.num_images, dtype=torch.int64))
        self.register_buffer("cluster_weights", torch.ones(clusters))

    def before_step(self, step: int, images: TrainingImages) -> None:
        if step % images.steps_per_epoch:
            return
        (ids, styles), count = images.map(self.style), self.settings.clusters
        clusters = self.cluster_of.cpu().numpy().copy()
        clusters[ids] = renumbered(k_means(styles, count, seed=step), clusters[ids], count)
        sizes = np.bincount(clusters[ids], minlength=count)
        self.cluster_of.copy_(torch.from_numpy(clusters))
        self.cluster_weights.copy_(torch.from_numpy(1 / np.maximum(sizes, 1)))

    def style(self, images: Tensor) -> Tensor:
        stages, parts = stages_of(self.backbone), []
        early = stages[1:3] or stages
        for stage, output in zip(early, record_only(self.backbone, early, images), strict=True):
            places = output.flatten(1, -2)[:, prefix_tokens(self.backbone, stage) :]
            parts += [places.mean(dim=1), (places.var(dim=1, correction=0) + 1e-5).sqrt()]
        return torch.cat(parts, dim=1)

    def updates(self, batch: Batch) -> Iterator[Update]:
        settings, ramp = self.settings, tanh(5 * batch.step / self.task.steps)
        logits = self.head(features := self.features(batch.images))
        guesses = self.discriminator(scale_gradient(features, -ramp * settings.adversary_weight))
        risk = F.cross_entropy(logits, batch.labels)
        adversary = F.cross_entropy(guesses, self.cluster_of[batch.ids], self.cluster_weights)
        entropy = F.cross_entropy(logits, logits.softmax(dim=1))
        loss = risk + adversary + ramp * settings.entropy_weight * entropy
        yield Update(loss, {"loss": loss, "risk": risk, "adversary": adversary, "entropy": entropy})


def k_means(styles: np.ndarray, count: int, seed: int) -> np.ndarray:
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA

    styles = np.nan_to_num(styles)  # A divergence is reported by the step that follows.
    if min(styles.shape) > _COMPONENTS:
        styles = PCA(_COMPONENTS, random_state=seed).fit_transform(styles)
    return KMeans(min(count, len(styles)), random_state=seed).fit_predict(styles)


def renumbered(clusters: np.ndarray, earlier: np.ndarray, count: int) -> np.ndarray:
    """The clusters under the numbers that leave the most images with their earlier one."""
    from scipy.optimize import linear_sum_assignment

    overlap = np.bincount(clusters * count + earlier, minlength=count**2).reshape(count, count)
    return linear_sum_assignment(overlap, maximize=True)[1][clusters]
