"""A release's finished work reads and predicts the same, and its unfinished work continues.

Continued work keeps its stored settings. Its weights are the same to the bit only within a release.
"""

import json
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from release.compare import assert_matches, is_announced, read_json

import afield
from afield.storage.run_folder import RunFolder


def stamps(folder, pattern="model.safetensors"):
    found = {path: path.stat().st_mtime_ns for path in Path(folder).rglob(pattern)}
    assert found
    return found


def report_of(sweep):
    return json.loads(afield.report(sweep).render("json"))


def assert_predicts(run, expected):
    found = afield.load(run, device="cpu").predict(list(expected))
    assert_matches([asdict(each) for each in found], list(expected.values()))


def assert_keeps_settings(run, expected):
    """Those of the release's settings that still exist have the values that it gave them."""
    found = RunFolder(run).read_config()["settings"]
    for section in ("model", "optim", "train", "average", "head", "domains"):
        for name, value in expected["settings"][section].items():
            if value is not None and not is_announced(f"{section}.{name}"):
                chosen = expected["summary"].get("choices", ())
                allowed = [each["settings"].get(f"{section}.{name}") for each in chosen]
                assert found[section][name] in (value, *allowed), f"{section}.{name}"


def test_every_model_and_onnx_file_gives_the_same_predictions(release):
    for name, expected in release["predictions"].items():
        # Integer kernels round differently from one CPU to another.
        if name == "int8.onnx":
            found = afield.load(name).predict(list(expected))
            wanted = [each["confidence"] for each in expected.values()]
            assert [each.confidence for each in found] == pytest.approx(wanted, abs=0.05)
        else:
            assert_predicts(name, expected)
        assert afield.load(name).adapted == name.startswith(("adapted", "labelled", "calibrated"))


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


def test_stored_models_can_be_adapted_again(release):
    for name in {"run", "adapted", "labelled"} & set(release["predictions"]):
        afield.adapt(name, "data/grey", f"{name}-again", labels="data/grey", device="cpu")
        found = afield.predict(f"{name}-again", "data/grey/box")
        assert [each.label for each in found] == ["box"] * 8


def test_replacing_a_stored_report_loses_nothing(release):
    if not Path("evaluation").exists():
        pytest.skip("this release wrote no reports")
    tables = {path: path.read_bytes() for path in Path().glob("[ae]*/*.csv")}
    assert len(tables) == 2
    afield.evaluate("run", "data", domain="red", out="evaluation", overwrite=True)
    assert list(read_json("evaluation/evaluation.json")["accuracy"]) == ["red"]
    afield.assess("run", "data/red/bar", "assessment", overwrite=True)
    assert read_json("assessment/assessment.json")["images"] == 8
    for path, content in tables.items():
        assert content in [each.read_bytes() for each in path.parent.rglob("*.csv")]


def test_a_stored_decoder_is_used(release):
    before = stamps("run", "decoder.safetensors")
    (sheet,) = afield.restyle("run", "data/grey/bar/0.png", "sheets", device="cpu")
    assert Path(sheet.picture).is_file()
    assert stamps("run", "decoder.safetensors") == before


def test_an_interrupted_run_continues_from_its_checkpoint(release, capsys):
    expected = release["interrupted"]
    run = afield.train(out="interrupted", **expected["options"])
    assert "resuming at step" in capsys.readouterr().err.lower()
    for key in ("steps", "batch_size", "image_size", "stylize", "classes", "holdout_images"):
        assert run.summary[key] == expected["summary"][key], key
    assert run.validation_accuracy >= expected["summary"]["validation_accuracy"] - 0.2
    assert_keeps_settings(run.path, expected)
    assert any("WiSE-FT" in stage for stage in run.summary["removed_stages"])


def test_a_stored_command_repeats_the_run_with_its_settings(release, cli):
    _, *words = shlex.split(RunFolder("run").read_config()["command"])
    summary = cli(*words, "--device", "cpu", "--json").json
    for key in ("steps", "batch_size", "image_size", "sources", "holdout_images"):
        assert summary[key] == release["run"]["summary"][key], key


def test_other_settings_than_a_stored_runs_are_refused(release):
    options = release["run"]["options"]
    for other, key in [
        (options | {"method": "coral"}, "method"),
        (options | {"steps": None}, "steps"),
    ]:
        with pytest.raises(afield.AfieldError, match=f"holds another run.*{key}"):
            afield.train(out="run", **other)


@pytest.mark.parametrize("name", ["crossval", "kfold"])
def test_a_cross_validation_reads_the_same_and_trains_only_its_missing_fold(release, name):
    if name not in release:
        pytest.skip("this release had no k-fold cross-validation")
    expected, before = release[name], stamps(name)
    result = afield.crossval(out=name, **expected["options"])
    assert result.holdout_accuracy == pytest.approx(expected["result"]["holdout_accuracy"])
    assert stamps(name) == before

    *_, last = sorted(Path(name, "folds").iterdir())
    removed = Path(shutil.move(last, "removed"))
    before = stamps(name)
    afield.crossval(out=name, **expected["options"])
    assert before.items() < stamps(name).items()
    stored = {"summary": read_json(removed / "summary.json")} | read_json(removed / "config.json")
    assert_keeps_settings(last, stored)


def test_a_sweep_is_reported_and_does_only_its_missing_run(release):
    for name, expected in release["sweeps"].items():
        before, places = stamps(name), read_json(f"{name}/sweep.json")["places"]
        status = afield.sweep_status(name)
        assert (status.done, status.waiting) == (len(places) - 1, 1)
        assert_matches(report_of(name), expected["report_before"])

        assert afield.sweep(expected["plan"], name).done == len(places)
        assert_matches(read_json(f"{name}/sweep.json")["places"], places)
        assert before.items() < stamps(name).items()
        assert_keeps_settings(Path(name, "runs", expected["missing"]), expected)
        cells = report_of(name)
        assert not any(cell["missing"] for cell in cells)
        assert {cell["row"] for cell in cells if "mixes" in (cell["warning"] or "")} == {"tfs"}
