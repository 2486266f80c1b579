"""Marking what belongs to no class, and adding a class."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from scipy.stats import norm
from sklearn.metrics import roc_auc_score
from support import COLOURS, SHAPES

import afield
from afield.adaptation.rules import SKIPPED, Targets, choose_rule, spare_rows
from afield.inference.site_classes import SiteClasses

QUIET = {"progress": False}
AREAS = SHAPES | {"pole": np.s_[:, 12:]}


def write(folder, counts, seed):
    rng = np.random.default_rng(seed)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 50, (16, 16, 3), np.uint8)
            pixels[AREAS[name]] = COLOURS["grey"]
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The tiny model has never seen a pole."""
    root = tmp_path_factory.mktemp("open")
    folders = {
        "site": dict.fromkeys(AREAS, 20),
        "known": dict.fromkeys(SHAPES, 5),
        "all": dict.fromkeys(AREAS, 5),
        "poles": {"pole": 5},
        "few": dict.fromkeys(SHAPES, 5),
        "many": dict.fromkeys(SHAPES, 30),
        "test": dict.fromkeys(AREAS, 20),
    }
    return {name: write(root / name, x, seed) for seed, (name, x) in enumerate(folders.items())}


def truth(path):
    return Path(path).parent.name


def recalls(run, data):
    (found,) = afield.evaluate(run, data["test"], **QUIET).class_accuracy.values()
    return found


def mostly_poles(predictions):
    marked = [truth(each.path) for each in predictions if each.unknown]
    return marked.count("pole") >= 18 and len(marked) - marked.count("pole") <= 12


def test_the_bound_holds_as_often_as_it_says_and_is_not_idle():
    rng, targets = np.random.default_rng(0), Targets(unknown=0.1, confidence=0.8)
    labels, rates = np.r_[np.zeros(100, int), -np.ones(30, int)], []
    for _ in range(300):
        novelty = 5 + rng.normal(size=130) + 9 * (labels < 0)
        rule = choose_rule(np.ones((130, 1)), labels, np.arange(130), ["a"], targets, novelty)
        rates.append(norm.sf(rule.max_novelty - 5))
    assert 0.05 < np.mean(np.array(rates) > 0.1) < 0.2


def test_the_bound_counts_groups_and_skipped_images():
    def limit(labels, groups):
        novelty, how = np.arange(1.0, len(labels) + 1), (["a"], Targets(unknown=0.05))
        rule = choose_rule(np.ones((len(labels), 1)), labels, groups, *how, novelty)
        return rule.max_novelty

    assert 59 < limit(np.r_[np.zeros(59, int), -1], np.arange(60)) < 59.1
    assert limit(np.r_[np.zeros(59, int), SKIPPED], np.arange(60)) > 60
    with pytest.raises(afield.AfieldError, match=r"at least 59 groups.*label 9 more"):
        limit(np.zeros(100, int), np.arange(100) // 2)


def test_spare_rows_are_whole_groups_and_leave_enough():
    groups = np.arange(140) // 2
    spare = spare_rows(np.zeros(140, int), groups, Targets(unknown=0.05))
    assert len(set(groups[~spare])) == 59 and spare.sum() == 22


def test_the_error_is_of_what_is_not_unknown():
    labels = np.tile([0, 0, 0, -1], 100)
    how = labels, np.arange(400), ["a", "b"]
    sure = np.tile([0.99, 0.01], (400, 1))
    with pytest.raises(afield.AfieldError, match="No threshold"):
        choose_rule(sure, *how, Targets(max_error=0.05))
    rule = choose_rule(sure, *how, Targets(max_error=0.05, unknown=0.05), 1.0 + (labels < 0))
    assert 1 < rule.max_novelty < 2 and rule.min_confidence < 0.99


@pytest.mark.parametrize("sizes", [(100, 100, 100), (300, 10, 0)])
def test_novelty_finds_a_class_that_is_among_the_sites_images_or_not(sizes):
    rng = np.random.default_rng(0)
    means = 5 + rng.normal(size=(3, 60))

    def draw(labels):
        return means[labels] + rng.normal(size=(len(labels), 60))

    labels = np.r_[[0, 1] * 8, np.repeat([0, 1, 2], sizes)]
    fitted = SiteClasses.fit(draw(labels), labels % 2, 16, None)
    test = np.repeat([0, 1, 2], 100)
    assert roc_auc_score(test == 2, fitted.novelty(draw(test))) > 0.95
    assert 0.01 < np.mean(fitted.novelty(draw(labels)) > 1) < 0.15


@pytest.mark.parametrize("way", ["adapted", "spare labels", "sources"])
def test_unknown_is_the_same_in_python_in_the_graph_and_in_evaluate(trained, data, tmp_path, way):
    run, labels = trained, data["few" if way == "sources" else "many"]
    if way == "adapted":
        run = afield.adapt(run, data["site"], tmp_path / "a", labels=data["known"], **QUIET)
    run = afield.calibrate(run, labels, tmp_path / "c", unknown=0.2, **QUIET)
    model, file = afield.load(run), tmp_path / "model.onnx"
    assert (model.metadata.site_classes is None) == (way == "sources")
    found = model.predict(data["test"])
    assert mostly_poles(found) and all(each.review == each.unknown for each in found)

    afield.export(run, file)
    pixels = np.stack([model.preprocessing(Path(each.path)) for each in found])
    session = onnxruntime.InferenceSession(file)
    names, inputs = ["unknown", "review", "novelty"], {session.get_inputs()[0].name: pixels}
    for name, column in zip(names, session.run(names, inputs), strict=True):
        expected = [getattr(each, name) for each in found]
        np.testing.assert_allclose(column.astype(float), expected, rtol=1e-3, atol=1e-4)

    scores = afield.evaluate(file, data["test"], **QUIET)
    (marked,), (review,) = scores.unknown.values(), scores.review.values()
    poles = [each.unknown for each in found if truth(each.path) == "pole"]
    assert (marked["others"]["fraction"], marked["known"]["images"]) == (np.mean(poles), 60)
    assert review["share"] == np.mean([each.unknown for each in found])
    assert {x["path"]: x["unknown"] for x in scores.rows} == {x.path: x.unknown for x in found}


def test_the_commands_and_the_server_say_unknown(cli, trained, data, tmp_path):
    from afield.serving.app import create_app

    pole = data["test"] / "pole/0.png"
    assert "unknown" not in cli("predict", trained.path, pole, "--json").json[0]
    said = cli("calibrate", trained.path, data["few"], "--unknown", 0.05, "--out", tmp_path / "c")
    assert said.code == 2 and "at least 59" in said.err
    said = cli("calibrate", trained.path, data["many"], "--unknown", 0.1, "--out", tmp_path / "c")
    assert "at most 10% of the images of known classes are marked unknown" in said.out
    assert cli("predict", tmp_path / "c", pole, "--json").json[0]["unknown"] is True
    assert "confidence,unknown,review" in cli("predict", tmp_path / "c", pole).out
    with TestClient(create_app(afield.load(tmp_path / "c"))) as client:
        row = client.post("/predict", files={"file": pole.read_bytes()}).json()
    assert row["unknown"] is row["review"] is True


def test_calibrating_again_does_not_count_images_that_novelty_was_fitted_on(
    trained, data, tmp_path
):
    first = afield.calibrate(trained, data["many"], tmp_path / "1", unknown=0.1, **QUIET)
    second = afield.calibrate(first, data["many"], tmp_path / "2", unknown=0.1, **QUIET)
    assert afield.load(first).rule == afield.load(second).rule
    third = afield.calibrate(first, data["many"], tmp_path / "3", recall={"bar": 0.8}, **QUIET)
    before, after = (afield.load(x).predict(data["poles"])[0] for x in (trained, third))
    assert after.novelty == before.novelty and after.unknown is None


def test_a_label_that_the_model_lacks_is_an_error_without_the_flag(cli, trained, data, tmp_path):
    sheet = tmp_path / "labels.csv"
    sheet.write_text(f"path,label\n{data['all']}/bar/0.png,bar\n{data['all']}/box/0.png,boxx\n")
    start = "adapt", trained.path, data["site"], "--out", tmp_path / "run", "--labels"
    said = cli(*start, sheet)
    assert said.code == 2 and "Did you mean 'box'" in said.err and "--add-class boxx" in said.err
    assert "--add-class" in cli(*start, data["poles"]).err
    assert "No image is labelled pole" in cli(*start, data["known"], "--add-class", "pole").err
    assert "needs labelled" in cli(*start[:-1], "--add-class", "pole").err
    assert not (tmp_path / "run").exists()
    assert cli(*start, data["all"], "--set", "data.drop=pole").code == 0


@pytest.mark.parametrize(
    ("labels", "images", "is_onnx"),
    [("all", "site", True), ("poles", "site", False), ("poles", "poles", False)],
)
def test_a_class_is_added_from_five_labels(trained, data, tmp_path, labels, images, is_onnx):
    start = trained
    if is_onnx:
        afield.export(trained, start := tmp_path / "model.onnx")
    how = {"labels": data[labels], "add_class": "pole", **QUIET}
    run = afield.adapt(start, data[images], tmp_path / "run", **how)
    model = afield.load(run)
    assert model.classes == [*trained.classes, "pole"]
    assert model.metadata.parent == afield.load(start).model_id
    assert min(recalls(run, data).values()) >= 0.9
    # The class is the model's own from now on, even if later labels lack it.
    again = afield.adapt(run, data["site"], tmp_path / "again", labels=data["known"], **QUIET)
    assert min(recalls(again, data).values()) >= 0.9


def test_a_site_marks_the_unknown_and_then_learns_it(trained, data, tmp_path):
    site = afield.Site.create(trained, [data["site"], data["many"]], tmp_path / "site", **QUIET)
    asked = site.query(70, "calibration")
    site.label({x: truth(x) if truth(x) in SHAPES else site.NONE_OF_THESE for x in asked})
    site.calibrate(unknown=0.15)
    assert mostly_poles(afield.load(site).predict(data["test"]))

    site.add_class("pole")
    asked = site.query(50)
    poles = [path for path in asked if truth(path) == "pole"]
    site.label({path: truth(path) for path in asked if path not in poles[2:]})
    assert site.estimate().left_out == 2
    site.label(dict.fromkeys(poles, "pole"))
    found = site.update()
    assert found.is_current and not found.left_out and recalls(site, data)["pole"] >= 0.9
    assert (site.status()["classes"][-1], site.status()["new_classes"]) == ("pole", [])
    assert afield.load(site).metadata.parent == site.status()["versions"][1]["model_id"]
    assert site.estimate().unchanged
    site.use(1)
    assert site.status()["new_classes"] == ["pole"]


def test_a_detector_marks_defects_unknown_and_becomes_a_classifier(data, tmp_path):
    good = write(tmp_path / "good", {"bar": 30}, 10)
    run = afield.train(good, out=tmp_path / "run", backbone="vit_micro", image_size=16, **QUIET)
    more = write(tmp_path / "more", {"bar": 30, "dot": 10}, 11)
    found = afield.load(afield.calibrate(run, more, tmp_path / "c", unknown=0.1, **QUIET))
    marked = [truth(each.path) for each in found.predict(data["test"]) if each.unknown]
    assert marked.count("bar") <= 4 and len(marked) - marked.count("bar") >= 55

    how = {"labels": data["all"], "add_class": ["box", "dot", "pole"], **QUIET}
    classifier = afield.adapt(run, data["site"], tmp_path / "classifier", **how)
    assert afield.load(classifier).classes == ["bar", "box", "dot", "pole"]
    assert min(recalls(classifier, data).values()) >= 0.9
