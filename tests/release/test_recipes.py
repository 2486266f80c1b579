"""A recipe, under a stated edition, still means and computes what it did in a release."""

import json
from pathlib import Path

import pytest
from release.compare import assert_same_run, read_json

import afield


@pytest.mark.parametrize("recipe", ["default", "quick", "tfs-vit"])
def test_training_gives_the_same_loss_curve_and_weights(release, recipe):
    cases = [each for each in release["training"].values() if each["options"]["recipe"] == recipe]
    assert cases
    for number, expected in enumerate(cases):
        assert_same_run(afield.train(out=f"new-{number}", **expected["options"]), expected)


def test_each_edition_of_each_recipe_resolves_to_the_same_settings(release):
    # `train` accepts a finished run only if the settings agree, and needs no backbone to tell.
    config = read_json("run/config.json")
    for recipe, editions in release["recipes"].items():
        for edition, settings in editions.items():
            stored = config | {"recipe": recipe, "edition": int(edition), "settings": settings}
            Path("run/config.json").write_text(json.dumps(stored))
            run = afield.train("data", "grey", "run", recipe=recipe, set={"edition": edition})
            assert run.seconds == release["run"]["summary"]["seconds"]
            with pytest.raises(afield.AfieldError, match=r"optim\.lr"):
                changed = {"edition": edition, "optim.lr": 2 * settings["optim"]["lr"]}
                afield.train("data", "grey", "run", recipe=recipe, set=changed)
