"""Meta-learning domain generalization (Li et al., 2018), to first order.

For each ring pair of domains (i, j), θ' is θ after one step of a new Adam on L_i. The gradient is

    Σ (∇L_i(θ) + β ∇L_j(θ')) / M
"""

from collections.abc import Iterator

import torch.nn.functional as F

from afield.config.options import setting
from afield.methods.contract import Batch, Method, Needs, Update
from afield.methods.lookahead import Lookahead, adam_step
from afield.methods.pairs import ring_pairs


class MLDG(Method):
    class Settings:
        mldg_beta: float = setting(
            1.0, "Meta-test loss weight, β", at_least=0, search=lambda r: 10 ** r.uniform(-1, 1)
        )

    needs = Needs(sources=2, by_domain=True)

    def updates(self, batch: Batch) -> Iterator[Update]:
        pairs = ring_pairs(batch.by_domain(batch.images, batch.labels), batch.rng)
        for number, ((images, labels), (test_images, test_labels)) in enumerate(pairs, start=1):
            train_loss = F.cross_entropy(self(images), labels)
            ahead = Lookahead([self], train_loss, adam_step(self.task))
            test_loss = self.settings.mldg_beta * F.cross_entropy(
                ahead(self, test_images), test_labels
            )
            # Pair by pair, so that only one pair's activations are held at a time.
            yield Update(
                (ahead.stand_in + test_loss) / len(pairs),
                {"loss": train_loss + test_loss},
                accumulate=number < len(pairs),
            )
