"""JiGen (Carlucci et al., 2019): telling how an image's tiles were shuffled teaches shape.

Each image is cut into 3 × 3 tiles, some of which turn grey. With probability β its order k is 0,
intact; otherwise k is uniform on 0 to P, and k > 0 shuffles the tiles by a fixed permutation.

    loss = CE(head(f), y) + α CE(order head(f), k)
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Update
from afield.methods.contrastive import masked_mean
from afield.runtime.tensors import to_device
from afield.seeds import stream

_LUMA = (0.299, 0.587, 0.114)
_CANDIDATES = 20_000


class JiGen(Method):
    class Settings:
        jigsaw_weight: float = setting(0.7, "Weight of the order's loss, α", at_least=0)
        intact: float = setting(0.9, "Fraction of images left whole, β", at_least=0, at_most=1)
        permutations: int = setting(30, "Shuffled orders, P", at_least=1, at_most=1000)
        grey_tiles: float = setting(0.1, "Fraction of tiles that turn grey", at_least=0, at_most=1)
        classify_shuffled: bool = setting(True, "Whether shuffled images are classified too")

    orders: Tensor
    colours: Tensor

    def setup(self) -> None:
        spec, orders = self.backbone.spec, distant_permutations(self.settings.permutations)
        self.order_head = nn.Linear(self.feature_width(), len(orders))
        self.register_buffer("orders", torch.from_numpy(orders))
        colours = torch.tensor([spec.mean, spec.std, _LUMA])[..., None, None]
        self.register_buffer("colours", colours, persistent=False)

    def updates(self, batch: Batch) -> Iterator[Update]:
        settings, rng, count = self.settings, batch.rng, len(batch.labels)
        drawn = rng.integers(len(self.orders), size=count) * (rng.random(count) >= settings.intact)
        greyed = rng.random((count, 9, 1, 1, 1)) < settings.grey_tiles
        order, greyed = (to_device(each, batch.images.device) for each in (drawn, greyed))

        tiles, (mean, std, luma) = cut(batch.images), self.colours
        grey = ((tiles * std + mean) * luma).sum(dim=2, keepdim=True)
        tiles = torch.where(greyed, (grey - mean) / std, tiles)
        tiles = tiles.take_along_dim(self.orders[order][..., None, None, None], dim=1)
        features = self.features(pasted(tiles, batch.images))

        losses = F.cross_entropy(self.head(features), batch.labels, reduction="none")
        risk = losses.mean() if settings.classify_shuffled else masked_mean(losses, order == 0)
        jigsaw = F.cross_entropy(self.order_head(features), order)
        loss = risk + settings.jigsaw_weight * jigsaw
        yield Update(loss, {"loss": loss, "risk": risk, "jigsaw": jigsaw})


def distant_permutations(count: int) -> np.ndarray:
    """The identity, then `count` orders that each differ from all before in the most tiles."""
    candidates = stream("jigsaw").random((_CANDIDATES, 9)).argsort(axis=1)
    chosen, nearest = [np.arange(9)], np.full(_CANDIDATES, 9)
    for _ in range(count):
        nearest = np.minimum(nearest, (candidates != chosen[-1]).sum(axis=1))
        chosen.append(candidates[nearest.argmax()])
    return np.stack(chosen)


def cut(images: Tensor) -> Tensor:
    """batch × 9 × 3 × height × width, row by row. A border that is left over stays out."""
    height, width = (side // 3 for side in images.shape[-2:])
    grid = images[..., : 3 * height, : 3 * width].unflatten(3, (3, -1)).unflatten(2, (3, -1))
    return grid.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)


def pasted(tiles: Tensor, images: Tensor) -> Tensor:
    """A copy of the images with these tiles in place of their own."""
    joined = tiles.unflatten(1, (3, 3)).permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)
    images, (height, width) = images.clone(), joined.shape[-2:]
    images[..., :height, :width] = joined
    return images
