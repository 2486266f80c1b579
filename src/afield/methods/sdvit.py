"""Self-distilled ViT (Sultana et al., 2022), as its authors train it.

    loss = CE(o) + λ τ² · mean over images and classes of p log(p / q)

p and q are the softmax at temperature τ of the final logits o, and of the logits that a random
block's class token gets from the same final norm and head. The teacher o is not detached.
"""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update


class SDViT(Method):
    class Settings:
        rb_loss_weight: float = setting(
            0.5,
            "Weight of the distillation, λ",
            at_least=0,
            search=lambda r: r.choice([0.1, 0.2, 0.5]),
            search_name="RB_loss_weight",
        )
        kl_div_temperature: float = setting(
            3.0,
            "Temperature, τ",
            above=0,
            search=lambda r: r.choice([3.0, 5.0]),
            search_name="KL_Div_Temperature",
        )

    needs = Needs(class_token=True)

    def updates(self, batch: Batch) -> Iterator[Update]:
        block = int(batch.rng.integers(self.backbone.depth))
        final, early = map(self.head, self.backbone.forward_with_block(batch.images, block))
        risk = F.cross_entropy(final, batch.labels)
        penalty = distillation(final, early, self.settings.kl_div_temperature)
        loss = risk + self.settings.rb_loss_weight * penalty
        yield Update(loss, {"loss": loss, "risk": risk, "penalty": penalty})


def distillation(teacher: Tensor, student: Tensor, temperature: float) -> Tensor:
    log_p, log_q = ((logits / temperature).log_softmax(dim=1) for logits in (teacher, student))
    return temperature**2 * (log_p.exp() * (log_p - log_q)).mean()
