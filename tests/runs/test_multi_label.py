"""Images with any number of labels, from the table to the server."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import afield
from afield.errors import AfieldError

COLOURS = ["blue", "green", "red"]
QUICK = {"backbone": "vit_micro", "image_size": 32, "progress": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each label is a bright channel. Domain c is for testing, and some of its reds are unknown."""
    root, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    marks = rng.integers(0, 2, (240, 3))
    lines = ["path,blue,green,red,domain"]
    for number, row in enumerate(marks):
        pixels = rng.integers(0, 110, (32, 32, 3)) + 120 * row[::-1]
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{number:03}.png")
        cells = [*map(str, row[:2]), "-1" if number % 10 == 0 else str(row[2])]
        lines.append(f"{number:03}.png,{','.join(cells)},{'abcc'[number % 4]}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv", marks


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return afield.train(data[0], "c", tmp_path_factory.mktemp("run") / "run", steps=0, **QUICK)


def paths_of(data, rows=slice(None)):
    return sorted(data[0].parent.glob("*.png"))[rows]


def test_train_predict_and_evaluate_agree_with_scikit_learn(data, run, tmp_path):
    assert run.classes == COLOURS
    assert run.holdout_accuracy["c"] > 0.9
    numbers = np.flatnonzero(np.arange(240) % 4 > 1)
    found = afield.load(run).predict([paths_of(data)[n] for n in numbers])
    assert any(each.labels == [] for each in found)
    assert any(each.labels == COLOURS for each in found)
    scores = afield.evaluate(run, data[0], domain="c", out=tmp_path, require="f1:red>=0.5")
    assert scores.accuracy == run.holdout_accuracy
    assert scores.verdict == "pass"
    known = numbers % 10 != 0
    truth, red = data[1][numbers[known], 2], scores.by_class["c"]["red"]
    assert red["images"] + red["negatives"] == known.sum()
    assert red["f1"] == metrics.f1_score(truth, np.array(["red" in x.labels for x in found])[known])
    assert "average precision" in (tmp_path / "report.html").read_text()
    assert "?red" in (tmp_path / "images.csv").read_text()


def test_the_commands_print_labels(data, run, cli):
    paths = paths_of(data, slice(8))
    wanted = [each.labels for each in afield.load(run).predict(paths)]
    assert [row["labels"] for row in cli("predict", run.path, *paths, "--json").json] == wanted
    rows = csv.DictReader(cli("predict", run.path, *paths).out.splitlines())
    assert [row["labels"] for row in rows] == ["|".join(each) for each in wanted]
    assert "all labels right" in cli("evaluate", run.path, data[0], "--domain", "c").out


def test_fine_tuning_lowers_the_loss(data, tmp_path):
    options = {"steps": 30, "eval_every": 15, "set": {"optim.fresh_lr": 1e-3}}
    run = afield.train(data[0], "c", tmp_path / "run", method="coral", **options, **QUICK)
    lines = (run.path / "results.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["validation_loss"] < 0.6
    assert run.summary["holdout_average_precision"]["c"] > 0.8


def test_a_method_that_needs_one_class_is_refused(data, tmp_path):
    with pytest.raises(AfieldError, match=r"mixup needs one class for each image.*erm"):
        afield.train(data[0], "c", tmp_path / "run", method="mixup", **QUICK)


def test_kfold(data, tmp_path):
    result = afield.crossval(data[0], tmp_path, kfold=2, final=False, steps=0, **QUICK)
    assert min(result.scores["average_precision"].values()) > 0.9


def test_onnx_has_the_same_labels(data, run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    afield.export(run, file := tmp_path / "model.onnx")
    paths = paths_of(data, slice(16))
    wanted = [each.labels for each in afield.load(run).predict(paths)]
    assert [each.labels for each in afield.load(file).predict(paths)] == wanted
    session = onnxruntime.InferenceSession(file)
    pixels = np.array([afield.read_image(each) for each in paths])
    (given,) = session.run(["labels"], {session.get_inputs()[0].name: pixels})
    assert [np.array(COLOURS)[row].tolist() for row in given] == wanted


def test_each_label_gets_its_own_guarantee(data, run, tmp_path):
    goals = {"recall": {"blue": 0.8}, "false_alarms": {"green": 0.2}}
    calibrated = afield.calibrate(run, data[0], tmp_path / "run", domain="c", **goals)
    about = calibrated.summary["calibrated"]
    assert set(about["thresholds"]) == {"blue", "green"}
    scores = afield.evaluate(calibrated, data[0], domain="c").by_class["c"]
    assert 0.8 <= scores["blue"]["sensitivity"] < 1
    assert 0.8 <= scores["green"]["specificity"] < 1
    for name in COLOURS:
        assert about["after"]["by_class"][name]["precision"] == scores[name]["precision"]
    assert about["before"]["by_class"]["red"] == about["after"]["by_class"]["red"]
    assert "review" not in (calibrated.path / "report.html").read_text().split("<h1>")[1]
    with pytest.raises(AfieldError, match="max-error needs a model that predicts one class"):
        afield.calibrate(run, data[0], tmp_path / "other", domain="c", max_error=0.1)


@pytest.fixture(scope="module")
def new_site(tmp_path_factory):
    """Images whose red is always too strong, and their labels by path."""
    root, rng, truth = tmp_path_factory.mktemp("site"), np.random.default_rng(1), {}
    for number, row in enumerate(rng.integers(0, 2, (200, 3))):
        pixels = rng.integers(0, 110, (32, 32, 3)) + row[::-1] * [60, 120, 120] + [80, 0, 0]
        Image.fromarray(pixels.astype(np.uint8)).save(path := root / f"{number}.png")
        truth[str(path)] = np.array(COLOURS)[row == 1].tolist()
    return root, truth


def test_assess_then_adapt(run, new_site, tmp_path):
    folder, truth = new_site
    found = afield.assess(run, folder, tmp_path / "assessed", count=60)
    assert found.answers["red"] > 0.8 > found.answers["blue"] > 0.3
    rows = [f"{x},{'|'.join(truth[x]) or '(none)'},labelled,adapt" for x in found.to_label[1:]]
    rows.append(f"{found.to_label[0]},,skipped,adapt")
    (labels := tmp_path / "labels.csv").write_text("\n".join(["path,label,status,purpose", *rows]))
    adapted = afield.adapt(run, folder, tmp_path / "adapted", labels=labels)
    assert adapted.summary["adapted"]["skipped"] == 1
    rest = [path for path in truth if path not in found.to_label]
    test = rest, [truth[path] for path in rest]
    before, after = (afield.evaluate(each, test).accuracy["data"] for each in (run, adapted))
    assert after > before + 0.15
    with pytest.raises(AfieldError, match="is adapted with --labels"):
        afield.adapt(run, folder, tmp_path / "other")


def test_a_site(run, new_site, tmp_path):
    folder, truth = new_site
    site = afield.Site.create(run, folder, tmp_path / "site", progress=False)
    for purpose in ("fit", "calibration", "test"):
        site.label({path: truth[path] for path in site.query(60, purpose)})
    site.label(dict.fromkeys(site.query(1)))
    with pytest.raises(AfieldError, match="Unknown class 'rde'"):
        site.label({next(iter(truth)): "blue|rde"})
    found = site.update()
    assert found.advice == "use"
    assert found.after.value > found.before.value + 0.05
    assert site.thresholds("red")[0]["recall"].value > 0.6
    site.calibrate(recall={"red": 0.7})
    assert site.test("recall:blue>=0.5", progress=False).verdict == "pass"
    labels = site.labels()
    assert {"(none)", "blue|green|red", None} <= set(labels.values())
    assert site.status()["labels"]["test"]["classes"] == {
        name: sum(name in truth[path] for path in site.labels("test")) for name in COLOURS
    }
    site.export_labels(tmp_path / "labels.csv")
    copy = afield.Site.create(run, folder, tmp_path / "copy", progress=False)
    copy.import_labels(tmp_path / "labels.csv")
    assert copy.labels() == labels


def test_the_estimator_takes_a_matrix(data):
    paths, marks = paths_of(data), data[1][:, ::-1]
    model = afield.ImageClassifier(steps=0, **QUICK).fit(paths[:120], marks[:120])
    assert model.predict_proba(paths[120:]).shape == (120, 3)
    assert model.score(paths[120:], marks[120:]) > 0.9


def test_a_single_label_that_is_not_always_known(data, tmp_path):
    settings = {"data.drop": "blue,green"}
    run = afield.train(data[0], "c", tmp_path / "run", steps=0, set=settings, **QUICK)
    assert run.classes == ["red"]
    assert run.holdout_accuracy["c"] > 0.9


def test_a_run_with_a_class_for_each_combination_resumes_so(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = ["a", "b", "a|b"] * 8
    table = paths_of(data, slice(24)), cells
    first = afield.train(table, steps=0, set={"data.multi_label": "never"}, **QUICK)
    config = json.loads((first.path / "config.json").read_text())
    config["given"].remove("data.multi_label")  # As in a run from before that setting.
    (first.path / "config.json").write_text(json.dumps(config))
    (first.path / "summary.json").unlink()
    assert afield.train(table, steps=0, **QUICK).classes == ["a", "a|b", "b"]


def test_the_server_gives_labels(data, run):
    from starlette.testclient import TestClient

    from afield.serving.app import create_app

    model, path = afield.load(run), paths_of(data)[1]
    with TestClient(create_app(model)) as client:
        row = client.post("/predict", files={"file": path.read_bytes()}).json()
    assert row["labels"] == model.predict(path)[0].labels
