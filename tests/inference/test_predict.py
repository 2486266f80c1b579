import csv
import io
import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
from PIL import Image
from support import train_tiny, weights_of

import afield
from afield.inference.model_file import save_model
from afield.metrics.decision import DecisionRule


def test_train_evaluate_and_predict_agree(cli, trained, shapes):
    evaluated = cli("evaluate", trained.path, shapes, "--json").json
    rows = cli("predict", trained.path, shapes / "grey", "--json").json
    right = [Path(row["path"]).parent.name == row["label"] for row in rows]
    assert evaluated["accuracy"]["grey"] == np.mean(right) == trained.holdout_accuracy["grey"]
    assert evaluated["class_accuracy"]["grey"]["bar"] == np.mean(right[:10])


def test_paths_pil_images_and_arrays_get_the_same_answer(trained, shapes):
    path, model = shapes / "red/box/0.png", afield.load(trained.path / "model.safetensors")
    answers = model.predict([str(path), Image.open(path), np.asarray(Image.open(path))])
    answers += model.predict(Image.open(path))
    assert [each.path for each in answers] == [str(path), None, None, None]
    for each in answers:
        assert each.label == "box" and each.confidence == each.probabilities["box"]
        assert each.probabilities == pytest.approx(answers[0].probabilities, abs=1e-5)
    assert sum(answers[0].probabilities.values()) == pytest.approx(1)


def test_prediction_streams(trained, shapes):
    taken = itertools.count()
    endless = (shapes / "red/box/0.png" for _ in taken)
    assert len(list(itertools.islice(afield.load(trained).stream(endless), 40))) == 40
    assert next(taken) < 200


def test_an_unreadable_file_is_reported_and_the_rest_go_on(cli, trained, shapes, tmp_path):
    folder = shutil.copytree(shapes / "red", tmp_path / "new")
    (folder / "bar/broken.jpg").write_bytes(b"no image")
    result = cli("predict", trained.path, folder, tmp_path / "gone.png", "--json")
    assert len(result.json) == len(afield.predict(trained, folder)) == 30
    assert "broken.jpg" in result.err and "gone.png" in result.err
    with pytest.raises(afield.AfieldError, match=r"broken\.jpg"):
        afield.load(trained).predict(folder)


def test_csv_cells_stay_text_and_paths_still_open(cli, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for old, new in (("bar", "=1+1"), ("box", '@say "hi", you'), ("dot", "-1")):
        shutil.copytree(shapes / "red" / old, Path("=data", "red", new))
    train_tiny("=data", "run", None, steps=0)
    assert cli("predict", "run", "=data", "--output", "out.csv").out == ""
    text = Path("out.csv").read_text()
    model_id = afield.load("run").model_id
    plain = text.replace(",model_id", "").replace(f",{model_id}", "")
    assert cli("predict", "run", "=data").out == plain
    rows = list(csv.DictReader(io.StringIO(text)))
    assert list(rows[0]) == ["path", "label", "confidence", "model_id"]
    assert {row["model_id"] for row in rows} == {model_id}
    assert {row["label"] for row in rows} == {"'=1+1", '\'@say "hi", you', "-1"}
    assert all(row["path"].startswith("./=") and Path(row["path"]).is_file() for row in rows)


def test_an_image_is_not_replaced_by_the_output(cli, trained, shapes, tmp_path):
    image = shutil.copy(shapes / "red/box/0.png", tmp_path)
    assert cli("predict", trained.path, shapes / "red", "--output", image).code == 2
    assert Image.open(image).size == (16, 16)


def test_evaluation_matches_classes_by_name(trained, shapes, tmp_path):
    shutil.copytree(shapes / "red/dot", tmp_path / "site/Dot")
    shutil.copytree(shapes / "red/bar", tmp_path / "site/star")
    scores = afield.evaluate(trained, tmp_path, progress=False)
    assert scores.class_accuracy == {"site": {"Dot": 1.0, "star": 0.0}}
    shutil.move(tmp_path / "site/Dot", tmp_path / "site/moon")
    with pytest.raises(afield.AfieldError, match="None of the data's classes"):
        afield.evaluate(trained, tmp_path)


def flip_a_bit(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: flip_a_bit(content, len(content) - 100),
        lambda content: content.replace(b"bar", b"car"),
        lambda content: content.replace(b"format_version", b"format_versiom"),
    ],
)
def test_a_damaged_model_file_is_refused(damage, cli, trained, shapes, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(damage((trained.path / path.name).read_bytes()))
    result = cli("predict", tmp_path, shapes)
    assert result.code == 2 and f"{path} is damaged" in result.err


def test_foreign_and_newer_files_are_told_apart(trained, tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(weights_of(trained), path)
    with pytest.raises(afield.AfieldError, match="not an afield model"):
        afield.load(path)
    newer = {"afield": json.dumps({"format_version": 99})}
    safetensors.torch.save_file(weights_of(trained), path, newer)
    with pytest.raises(afield.AfieldError, match="newer afield"):
        afield.load(path)


def test_the_runs_own_data_is_read_as_the_run_read_it(cli, shapes, tmp_path):
    rows = [f"{p},dot,{p.parent.name},{p.parts[-3]}" for p in sorted(shapes.rglob("*.png"))]
    for name in ("own.csv", "other.csv"):
        (tmp_path / name).write_text("\n".join(["path,label,consensus,domain", *rows]))
    run = train_tiny(tmp_path / "own.csv", tmp_path / "run", set=["data.label_column=consensus"])
    scores = cli("evaluate", run.path, tmp_path / "own.csv", "--domain", "GREY", "--json").json
    assert scores["class_accuracy"] == run.summary["holdout_class_accuracy"]
    assert "data.label_column=consensus" in cli("evaluate", run.path, tmp_path / "other.csv").err


def test_a_loaded_model_keeps_nothing_of_its_file(trained, shapes, tmp_path):
    path = Path(shutil.copy(trained.path / "model.safetensors", tmp_path))
    model = afield.load(path)
    before = model.predict(shapes / "grey/dot")
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert model.predict(shapes / "grey/dot") == before


def test_the_stored_rule_decides(cli, trained, shapes, tmp_path):
    model, path = afield.load(trained), tmp_path / "model.safetensors"
    head = np.arange(6, dtype=np.float32).reshape(3, 2)
    rule = DecisionRule({"dot": 0.0}, min_confidence=0.5)
    save_model(path, model.module, replace(model.metadata, rule=rule, source_head=head))
    assert (afield.load(path).metadata.source_head == head).all()
    rows = list(csv.DictReader(io.StringIO(cli("predict", path, shapes / "red", "--top", 2).out)))
    assert {row["label"] for row in rows} == {"dot"}
    assert [row["review"] for row in rows] == ["true"] * 20 + ["false"] * 10
    assert (rows[0]["label_2"], float(rows[0]["confidence"]) < 0.5) == ("bar", True)
    with safetensors.safe_open(path, "np") as file:
        assert json.loads(file.metadata()["afield"])["format_version"] == 3
