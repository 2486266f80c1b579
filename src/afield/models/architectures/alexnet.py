"""torchvision's AlexNet with timm's interface."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import AlexNet as TorchvisionAlexNet


class AlexNet(nn.Module):
    """AlexNet. `trunk_only` leaves out the fully connected layers, 95% of its weights."""

    def __init__(self, num_classes: int, trunk_only: bool = False) -> None:
        super().__init__()
        network = TorchvisionAlexNet(num_classes or 1)
        self.features, self.avgpool = network.features, network.avgpool
        self.classifier = nn.Sequential() if trunk_only else network.classifier
        if not trunk_only and not num_classes:
            self.classifier[-1] = nn.Identity()
        self.pretrained_cfg = {"classifier": "classifier" if trunk_only else "classifier.6"}
        self.feature_info = [
            {"module": f"features.{index}", "reduction": reduction}
            for index, reduction in ((1, 4), (4, 8), (7, 16))
        ]

    def forward_features(self, images: Tensor) -> Tensor:
        return self.features(images)

    def forward_head(self, maps: Tensor, pre_logits: bool = False) -> Tensor:
        x = self._pool(maps).flatten(1)
        for layer in list(self.classifier)[: -1 if pre_logits else None]:
            x = layer(x)
        return x

    def _pool(self, maps: Tensor) -> Tensor:
        """On CUDA, adaptive pooling has no repeatable gradient. The same sums as products do."""
        if not torch.are_deterministic_algorithms_enabled():
            return self.avgpool(maps)
        rows, columns = (
            F.adaptive_avg_pool1d(torch.eye(side, device=maps.device), count).to(maps.dtype)
            for side, count in zip(maps.shape[2:], self.avgpool.output_size, strict=True)
        )
        return rows.T @ maps @ columns

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))
