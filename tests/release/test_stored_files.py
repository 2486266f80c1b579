"""Files that a release wrote still open, and its unfinished work goes on to the same result.

No call here names an edition of the recipes: stored work must keep its own.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from release.compare import assert_matches, assert_same_run, assert_same_weights, read_json

import afield


def stamps(folder, pattern="model.safetensors"):
    found = {path: path.stat().st_mtime_ns for path in Path(folder).rglob(pattern)}
    assert found
    return found


def report_of(sweep):
    return json.loads(afield.report(sweep).render("json"))


def assert_predicts(run, expected):
    found = afield.load(run, device="cpu").predict(list(expected))
    assert_matches([asdict(each) for each in found], list(expected.values()))


@pytest.mark.parametrize("name", ["run", "adapted", "crossval"])
def test_a_model_gives_the_same_probabilities_and_novelty(release, name):
    assert_predicts(name, release["predictions"][name])
    assert afield.load(name).adapted == (name == "adapted")


def test_a_model_file_needs_nothing_beside_it(release):
    shutil.move("run/model.safetensors", "alone.safetensors")
    shutil.rmtree("backbone")
    assert_predicts("alone.safetensors", release["predictions"]["run"])


def test_a_model_gets_the_same_scores(release):
    assert_matches(afield.evaluate("run", "data", device="cpu").to_json(), release["evaluation"])


def test_a_finished_run_is_read_and_not_trained_again(release):
    before = stamps("run")
    run = afield.train(out="run", **release["run"]["options"])
    assert_matches(run.summary, release["run"]["summary"])
    assert stamps("run") == before


def test_adapting_gives_the_same_model(release):
    afield.adapt("run", "data/grey", "again", device="cpu")
    assert_predicts("again", release["predictions"]["adapted"])


def test_a_stored_decoder_is_used(release):
    before = stamps("run", "decoder.safetensors")
    (sheet,) = afield.restyle("run", "data/grey/bar/0.png", "sheets", device="cpu")
    assert Path(sheet.picture).is_file()
    assert stamps("run", "decoder.safetensors") == before


def test_an_interrupted_run_resumes_to_the_same_result(release, capsys):
    run = afield.train(out="interrupted", **release["interrupted"]["options"])
    assert "resum" in capsys.readouterr().err.lower()  # Starting again would end the same way.
    assert_same_run(run, release["interrupted"])


def test_a_cross_validation_trains_only_its_missing_fold(release):
    *_, last = sorted(Path("crossval/folds").iterdir())
    removed = Path(shutil.move(last, "removed"))
    before = stamps("crossval")
    result = afield.crossval(out="crossval", **release["crossval"]["options"])
    assert_matches(result.to_json(), release["crossval"]["result"])
    assert_same_weights(last / "model.safetensors", removed / "model.safetensors")
    assert before.items() < stamps("crossval").items()


@pytest.mark.parametrize("name", ["sweep-1", "sweep-2"])
def test_a_sweep_is_reported_and_does_only_its_missing_run(release, name):
    expected, before = release["sweeps"][name], stamps(name)
    places = read_json(f"{name}/sweep.json")["places"]
    status = afield.sweep_status(name)
    assert (status.done, status.waiting) == (len(places) - 1, 1)
    assert_matches(report_of(name), expected["report_before"])

    assert afield.sweep(expected["plan"], name).done == len(places)
    assert_matches(read_json(f"{name}/sweep.json")["places"], places)
    assert before.items() < stamps(name).items()
    assert_same_run(Path(name, "runs", expected["missing"]), expected)
    assert_matches(report_of(name), expected["report_after"])
