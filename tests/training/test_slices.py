import numpy as np
import pytest
import torch
from support import TINY_CNN, model_bytes, train_tiny, weights_of

from afield.styles.statistics import Pairing, slices_of

PLAIN = {"optim.name": "sgd", "optim.fresh_lr": 0.05, "model.drop_patches": 0}
PLAIN |= {"train.precision": "float32", "model.pretrained": False}


def whole_and_sliced(shapes, folder, **options):
    options = {"stylize": "none", "steps": 2} | options
    return [
        train_tiny(
            shapes, folder / str(size), **options | {"set": PLAIN | {"train.slice_size": size}}
        )
        for size in (None, 5)
    ]


def test_uneven_slices_give_the_whole_batchs_weights(shapes, tmp_path):
    whole, sliced = whole_and_sliced(shapes, tmp_path, batch_size=7)
    torch.testing.assert_close(weights_of(sliced), weights_of(whole))
    assert model_bytes(sliced) != model_bytes(whole)  # They were summed in another order.


@pytest.mark.parametrize("options", [{"method": "coral"}, TINY_CNN])
def test_what_depends_on_the_batch_is_not_sliced(options, shapes, tmp_path):
    whole, sliced = whole_and_sliced(shapes, tmp_path, **options)
    assert model_bytes(sliced) == model_bytes(whole)


def test_in_slices_every_image_of_the_batch_is_as_likely_a_partner():
    rng, partners = np.random.default_rng(0), []
    for _ in range(4000):
        members = rng.permutation([0, *rng.choice(np.arange(1, 12), 2, replace=False)])
        with slices_of(12):
            drawn = Pairing.draw(rng, 3, 0.1, torch.device("cpu")).partner
        partners.append(members[drawn[members.argmin()]])
    np.testing.assert_allclose(np.bincount(partners) / 4000, 1 / 12, atol=0.015)
