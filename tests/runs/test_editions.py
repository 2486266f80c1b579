"""Folders of the first release, whose `default` and `quick` recipes were others."""

import json

import pytest
from studies.plans import models_in, write_plan
from support import TINY, interrupted_at, model_bytes, train_tiny

import afield
from afield.config.recipes import EDITION
from afield.studies.sweep.expansion import expand
from afield.studies.sweep.plan import read_plan

FIRST = {"set": {"edition": 1}}


def as_first_release(folder):
    """Take out what that release did not write."""
    for path in folder.rglob("config.json"):
        config = json.loads(path.read_text())
        del config["edition"], config["derived"]["sized_for_gpu"]
        for key in ("min_steps", "max_steps", "gpu_stretch", "gpu_batch_size", "compile"):
            del config["settings"]["train"][key]
        path.write_text(json.dumps(config))
    for path in folder.glob("sweep.json"):
        layout = json.loads(path.read_text()) | {"format_version": 1}
        del layout["edition"]
        path.write_text(json.dumps(layout))


def test_an_old_run_resumes_and_is_read_under_its_own_recipe(shapes, tmp_path):
    unbroken = model_bytes(train_tiny(shapes, tmp_path / "a", **FIRST))
    with interrupted_at(2):
        train_tiny(shapes, tmp_path / "b", **FIRST)
    as_first_release(tmp_path / "b")
    for _ in range(2):
        assert model_bytes(train_tiny(shapes, tmp_path / "b")) == unbroken
    assert model_bytes(train_tiny(shapes, tmp_path / "b", overwrite=True)) != unbroken


def test_an_old_cross_validation_gives_its_later_folds_the_old_recipe(shapes, tmp_path):
    options = TINY | {"folds": 2, "final": False, "progress": False}
    with interrupted_at(2):
        afield.crossval(shapes, tmp_path, **options, **FIRST)
    as_first_release(tmp_path)
    afield.crossval(shapes, tmp_path, **options)
    assert json.loads((tmp_path / "folds/2-green+red/config.json").read_text())["edition"] == 1


@pytest.mark.parametrize("lost", [False, True])
def test_an_old_sweep_keeps_its_runs(lost, shapes, tmp_path):
    out = tmp_path / "sweep"
    afield.sweep(write_plan(tmp_path, shapes, more="edition = 1"), out, progress=False)
    as_first_release(out)
    before, cells = models_in(out), afield.report(out).to_json()
    if lost:
        (out / "sweep.json").unlink()
    afield.sweep(write_plan(tmp_path, shapes), out, progress=False)
    assert models_in(out) == before and afield.report(out).to_json() == cells


def test_runs_have_the_names_that_the_first_release_gave_them(tmp_path):
    (plan := tmp_path / "plan.toml").write_text(
        'data = "pacs"\nholdout = "a"\n[settings]\nedition = 1\n'
        '[compare]\nrecipe = ["default", "quick", "tfs-vit"]\n'
    )
    names = [run.name for run in expand(read_plan(plan), {"pacs": ["a", "b"]})[0]]
    assert names == ["c8afd95866293b79", "c9e4aaa34ddc0a56", "7bd1c7376658f8e8"]


def test_rows_have_the_labels_that_the_first_release_gave_them(tmp_path):
    (plan := tmp_path / "plan.toml").write_text(
        'data = "pacs"\n[compare]\naugment.flip = [0]\nbatch_size = [2]\n'
    )
    assert [row.label for row in read_plan(plan).rows] == ["augment.flip=0, train.batch_size=2"]


@pytest.mark.parametrize("edition", [0, EDITION + 1, "one", True])
def test_an_unknown_edition_is_refused(edition, shapes, tmp_path):
    with pytest.raises(afield.AfieldError, match="edition must be from 1"):
        train_tiny(shapes, tmp_path, set={"edition": edition})
