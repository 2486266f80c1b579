import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from afield.training.survey import detail_loss, mirror, orientation, quarter_turn

DIGITS = [Image.fromarray((15 * each).astype(np.uint8)) for each in load_digits().images[:200]]


def test_digits_may_be_neither_mirrored_nor_turned():
    assert orientation(DIGITS, mirror) > 0.8
    assert orientation(DIGITS, quarter_turn) > 0.95


def test_digits_thrown_every_way_have_no_orientation():
    rng = np.random.default_rng(0)
    thrown = [each.rotate(90 * rng.integers(4)) for each in DIGITS]
    thrown = [each.transpose(0) if rng.random() < 0.5 else each for each in thrown]
    assert orientation(thrown, mirror) == pytest.approx(0.5, abs=0.12)
    assert orientation(thrown, quarter_turn) == pytest.approx(0.5, abs=0.12)


def test_blank_images_have_no_orientation_and_no_detail():
    blank = [Image.new("L", (64, 64), 7)] * 20
    assert orientation(blank, mirror) == 0.5
    assert detail_loss(blank, 16) == 0


def test_shrinking_loses_the_waves_that_are_too_fine():
    def waves(*periods):
        row = sum(np.sin(2 * np.pi * np.arange(224) / period) for period in periods)
        return [Image.fromarray(np.tile(128 + 60 * row, (224, 1)).astype(np.uint8))]

    assert detail_loss(waves(112), 56) < 0.001
    assert detail_loss(waves(112, 3), 56) == pytest.approx(0.5, abs=0.02)
