"""Real images and real pretrained weights."""

from pathlib import Path

import numpy as np
import pytest

import afield

pytestmark = [pytest.mark.network, pytest.mark.slow]


def test_the_default_recipe_learns_pacs_and_every_command_agrees(shared, tmp_path):
    data = shared / "data/pacs-mini"
    run = afield.train(
        data, "cartoon", tmp_path, stylize="atfs", steps=30, image_size=112, batch_size=4
    )
    predictions = afield.predict(run, data / "cartoon")
    predicted = np.mean([Path(each.path).parent.name == each.label for each in predictions])
    evaluated = afield.evaluate(run, data, domain="cartoon").accuracy["cartoon"]
    assert run.holdout_accuracy["cartoon"] == evaluated == predicted > 0.6
