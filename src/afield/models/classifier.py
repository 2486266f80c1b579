"""A classifier: a backbone and a head. It is all that inference, export and `explain` use."""

from typing import ClassVar

from torch import Tensor, nn

from afield.models.backbone import Backbone


class ClassifierModule(nn.Module):
    """Normalised images in, logits out. A method that predicts in its own way overrides a part."""

    # Whether an image's prediction depends on the other images in its batch.
    depends_on_batch: ClassVar[bool] = False

    def __init__(self, backbone: Backbone, num_classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(self.feature_width(), num_classes)

    def feature_width(self) -> int:
        """The width of `features`."""
        return self.backbone.num_features

    def features(self, images: Tensor) -> Tensor:
        """What the head classifies."""
        return self.backbone(images)

    def forward(self, images: Tensor) -> Tensor:
        """Logits, for inference."""
        return self.head(self.features(images))

    @classmethod
    def ends_in_head(cls) -> bool:
        """Whether the logits are just the head's of `features`."""
        return cls.forward is ClassifierModule.forward

    def has_linear_head(self) -> bool:
        """Whether the logits are those of an ordinary linear layer on `features`."""
        head = self.head
        hooked = head._forward_hooks or head._forward_pre_hooks
        linear = type(head) is nn.Linear and head.bias is not None and not hooked
        return linear and self.ends_in_head()

    def is_plain(self) -> bool:
        """Whether it is just a linear head on the backbone's feature."""
        return self.has_linear_head() and type(self).features is ClassifierModule.features
