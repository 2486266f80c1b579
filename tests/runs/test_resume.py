"""Stored work continues with its own settings, whatever the defaults have become since."""

import json
import shlex
import shutil

import pytest
from studies.plans import models_in, write_plan
from support import TINY, TINY_CNN, interrupted_at, model_bytes, train_tiny

import afield
from afield.runs import settings
from afield.storage.migrations.recipes import old_defaults
from afield.storage.migrations.settings import migrate_settings


@pytest.fixture
def change_the_recipe(monkeypatch):
    read = settings.read_recipe

    def change():
        changed = {"optim.weight_decay": 0.25, "model.pool": "native"}
        monkeypatch.setattr(settings, "read_recipe", lambda name: read(name) | changed)

    return change


def decays(folder):
    configs = (json.loads(path.read_text()) for path in folder.rglob("config.json"))
    return [config["settings"]["optim"]["weight_decay"] for config in configs]


def test_a_run_resumes_with_its_stored_settings(shapes, tmp_path, change_the_recipe):
    unbroken = model_bytes(train_tiny(shapes, tmp_path / "a"))
    with interrupted_at(2):
        train_tiny(shapes, tmp_path / "b")
    change_the_recipe()
    for _ in range(2):
        assert model_bytes(train_tiny(shapes, tmp_path / "b")) == unbroken
    assert model_bytes(train_tiny(shapes, tmp_path / "b", overwrite=True)) != unbroken
    repeated = afield.train(shapes, out=tmp_path / "c", config=tmp_path / "a/config.json")
    assert model_bytes(repeated) == unbroken


def test_every_setting_of_earlier_releases_exists_or_has_a_migration():
    assert migrate_settings(old_defaults())[0].keys() <= settings.DEFAULTS.keys()


def test_only_given_values_that_differ_are_refused(shapes, tmp_path, cli):
    out, given = tmp_path / "a", {"optim.weight_decay": 0.5, "optim.momentum": 0.9}
    run = train_tiny(shapes, out, set=given)
    same = {"optim.weight_decay": "5e-1", "optim.name": "adamw"}
    assert train_tiny(shapes, out, set=same).seconds == run.seconds
    for other, message in [({}, "was 0.5 and is now 0.0"), (given | {"optim.clip": 1}, "clip")]:
        with pytest.raises(afield.AfieldError, match=message):
            train_tiny(shapes, out, set=other)
    *words, _ = shlex.split(json.loads((out / "config.json").read_text())["command"])[1:]
    assert cli(*words, out, "--json").json["seconds"] == run.seconds


def test_later_folds_get_the_settings_of_the_first(shapes, tmp_path, change_the_recipe):
    options = TINY | {"folds": 2, "final": False, "progress": False}
    with interrupted_at(2):
        afield.crossval(shapes, tmp_path, **options)
    change_the_recipe()
    afield.crossval(shapes, tmp_path, **options)
    assert decays(tmp_path) == [0, 0]


@pytest.mark.parametrize("index_is_lost", [False, True])
def test_a_sweep_keeps_its_runs_and_recipe(index_is_lost, shapes, tmp_path, change_the_recipe):
    out, plan = tmp_path / "sweep", write_plan(tmp_path, shapes, 'holdout = "grey"\nseeds = 2')
    afield.sweep(plan, out, progress=False)
    last = json.loads((out / "sweep.json").read_text())["places"][-1]["run"]
    count = len(decays(out))
    shutil.rmtree(out / "runs" / last)
    before = models_in(out)
    if index_is_lost:
        (out / "sweep.json").unlink()
    change_the_recipe()
    afield.sweep(plan, out, progress=False)
    assert before.items() < models_in(out).items()
    assert decays(out) == [0] * count


def test_settings_without_effect_are_named_only_if_the_user_set_them(shapes, tmp_path, caplog):
    train_tiny(shapes, tmp_path / "a", **TINY_CNN)
    assert "No effect" not in caplog.text
    train_tiny(shapes, tmp_path / "b", steps=0, stylize="none", set={"model.tune": "all"})
    assert "model.tune=all (a run of 0 steps does not fine-tune" in caplog.text
    train_tiny(shapes, tmp_path / "c", stylize="none", set={"style.rate": 0.3})
    assert "style.rate=0.3 (nothing is stylized" in caplog.text
