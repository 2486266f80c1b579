import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from support import write_shapes

import afield
from afield import AfieldError, Site
from afield.models.weight_files import weights_location

PURPOSES = ("fit", "calibration", "test")


def truth(paths):
    return {path: Path(path).parent.name for path in paths}


def label(site, count, purpose="fit"):
    site.label(found := truth(site.query(count, purpose)))
    return found


def accuracy(run, paths):
    predicted = [each.label for each in afield.load(run).predict(paths)]
    return balanced_accuracy_score(list(truth(paths).values()), predicted)


def test_an_update_estimates_what_other_images_show(site, trained):
    assert site.status()["comparison"]["verdict"] == "shifted"
    assert site.estimate() is None
    label(site, 30)
    assert site.estimate().model is None and len(site.status()["versions"]) == 1
    found, others = site.update(), site.query(200, "test")
    assert len(others) == 120 and found.advice == "use" and found.is_current
    assert found.before.low <= accuracy(trained, others) <= found.before.high
    assert found.after.low <= accuracy(found.model, others) <= found.after.high
    assert found.gain.value > 0.1 and afield.load(site.path).model_id == found.model_id
    assert afield.load(found.model).metadata.parent == afield.load(trained).model_id

    again = site.update()
    assert again.unchanged and again.gain.value == 0 and not again.is_current
    assert again.before == again.after, "It is compared with the current version, not the first."
    site.use(1)
    assert afield.load(site).model_id == afield.load(trained).model_id
    assert [(x["number"], x["parent"]) for x in site.status()["versions"]] == [
        (1, None),
        (2, 1),
        (3, 2),
    ]
    with pytest.raises(AfieldError, match="no version 4"):
        site.use(4)


def test_purposes_share_no_image_copy_or_group(trained, tmp_path):
    files = sorted(write_shapes(tmp_path / "in", {"a": (75, 70, 20)}, 20, seed=6).rglob("*.png"))
    patients = {str(path): f"patient {number % 12}" for number, path in enumerate(files)}
    # A copy joins two patients, and is one image.
    patients[str(shutil.copy(files[0], tmp_path / "copy.png"))] = "patient 1"
    manifest = tmp_path / "site.csv"
    manifest.write_text("path,patient\n" + "".join(f"{x},{y}\n" for x, y in patients.items()))
    site = Site.create(trained, manifest, tmp_path / "site", progress=False)
    assert (site.status()["images"], site.status()["groups"]) == (60, 11)
    drawn = {purpose: [] for purpose in PURPOSES}
    for purpose in PURPOSES * 8:
        drawn[purpose] += Site(site.path).query(9, purpose)
    paths = [path for each in drawn.values() for path in each]
    assert len(paths) == len({Path(path).read_bytes() for path in paths}) == 60
    groups = [{patients[x].replace("patient 0", "patient 1") for x in y} for y in drawn.values()]
    assert all(groups) and sum(map(len, groups)) == 11


def test_an_added_image_that_links_two_purposes_takes_its_test_label_out(site, tmp_path):
    (fit,), (test, _) = label(site, 1), label(site, 2, "test")
    (tmp_path / "more.csv").write_text(f"path,patient\n{fit},Ann\n{test},Ann\n")
    assert site.add(tmp_path / "more.csv", progress=False) == 0
    counts = site.status()["labels"]["test"]
    assert (counts["labelled"], counts["unused"]) == (1, 1)


def test_images_that_the_model_was_trained_on_measure_nothing(trained, shapes, tmp_path):
    site = Site.create(trained, [shapes / "red", shapes / "grey"], tmp_path, progress=False)
    assert {Path(path).parts[-3] for path in site.query(60, "test")} == {"grey"}
    assert "already seen 30 of the 60" in site.status()["warnings"][0]
    label(site, 30)
    assert not site.estimate().measured


def test_every_kind_of_answer_is_counted(site):
    fitted, paths = label(site, 15), site.query(5)
    with pytest.raises(AfieldError, match="Did you mean 'dot'"):
        site.label({paths[0]: "bar", paths[1]: "dott"})
    assert site.waiting() == paths
    assert site.add_class(" ring ") == "ring" and site.add_class("BAR") == "bar"
    site.label({paths[0]: "Ring", paths[1]: Site.NONE_OF_THESE, paths[2]: None, paths[3]: "bar"})
    site.label({paths[3]: None})
    answers = dict(zip(paths, ["ring", "none of these", None, None], strict=False))
    assert site.labels() == fitted | answers and site.waiting() == paths[4:]
    counts = site.status()["labels"]["fit"]
    assert [counts[x] for x in ("labelled", "new_class", "none_of_these", "skipped")] == [
        17,
        1,
        1,
        2,
    ]
    found = site.update()
    assert (found.labels, found.left_out, found.skipped) == (15, 2, 2)
    assert afield.load(found.model).classes == ["bar", "box", "dot"]


def test_labels_survive_export_and_import(site, trained, tmp_path):
    label(site, 4), label(site, 3, "test")
    site.add_class("=1+1")
    site.label(dict(zip(site.query(3), ["=1+1", Site.NONE_OF_THESE, None], strict=True)))
    site.export_labels(file := tmp_path / "labels.csv")
    assert "'=1+1" in [row["label"] for row in csv.DictReader(file.open())]
    with pytest.raises(AfieldError, match="is an input"):
        site.export_labels(site.path / "site.sqlite", overwrite=True)
    (tmp_path / "copy").mkdir()
    other = Site.create(trained, list(site.labels()), tmp_path / "copy", progress=False)
    assert other.import_labels(file) == 10
    assert all(other.labels(each) == site.labels(each) for each in PURPOSES)
    assert other.status()["labels"]["test"]["unused"] == 3, "That site did not draw them."


@pytest.mark.parametrize("random", [False, True])
def test_imported_labels_measure_only_if_they_are_random(site, tmp_path, random):
    files = sorted((tmp_path / "images").rglob("*.png"))[::5]
    for number, file in enumerate(files):  # Copies in class folders: content identifies them.
        (tmp_path / "sorted" / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "sorted" / file.parent.name / f"{number}.png")
    assert site.import_labels(tmp_path / "sorted", random=random) == 30
    found = site.update()
    assert found.measured == random and ("Cannot tell" in found.reason) != random


def test_bad_labels_store_nothing(site, shapes, tmp_path):
    first, second = site.query(2)
    copy = shutil.copy(first, tmp_path / "copy.png")
    for rows, message in (
        (f"{second},bar\n{shapes}/red/bar/0.png,bar", "does not have 1 image"),
        (f"{first},bar\n{copy},box", "same image, but have different labels"),
        (f"{first},bar\n{second},ring", "--add-class"),
    ):
        (tmp_path / "labels.csv").write_text(f"path,label\n{rows}\n")
        with pytest.raises(AfieldError, match=message):
            site.import_labels(tmp_path / "labels.csv")
    assert site.labels() == {}
    assert site.import_labels(tmp_path / "labels.csv", add_class="ring") == 2


def test_added_images_are_drawn_and_predicted_like_the_first(site, tmp_path):
    label(site, 20)
    more = write_shapes(tmp_path / "more", {"dim": (75, 70, 20)}, per_class=10, seed=7)
    reader = Site(site.path)
    reader.estimate()
    assert site.add([tmp_path / "images", more], progress=False) == 30
    assert site.add(more, progress=False) == 0 and site.status()["images"] == 180
    paths = list(label(reader, 200, "calibration"))
    assert sum(str(more) in path for path in paths) == 30
    scores = np.array([each.probabilities["dot"] for each in afield.load(site).predict(paths)])
    is_dot = np.array(list(truth(paths).values())) == "dot"
    likeliest = np.array([each.label == "dot" for each in afield.load(site).predict(paths)])
    for row in reader.thresholds("dot"):
        reached = likeliest if row["threshold"] is None else scores >= row["threshold"]
        assert row["recall"].value == pytest.approx(reached[is_dot].mean())
        assert row["false_alarms"].value == pytest.approx(reached[~is_dot].mean())


def test_a_rule_is_a_version_and_goes_with_the_next_head(site):
    with pytest.raises(AfieldError, match="no calibration labels"):
        site.calibrate(recall={"dot": 0.8})
    label(site, 20), site.update(use=True), label(site, 70, "calibration")
    version = site.calibrate(recall={"dot": 0.8})
    assert (version.number, version.parent) == (3, 2) and site.estimate().unchanged
    assert afield.load(site).rule.thresholds == site.status()["rule"]["thresholds"] != {}
    site.update(use=True)
    assert afield.load(site).rule is None


def test_a_site_is_never_replaced(site, trained, shapes, cli, tmp_path):
    given = label(site, 3)
    for command in (("site", "init", trained.path, shapes), ("adapt", trained.path, shapes)):
        assert cli(*command, "--out", site.path).code == 2
    assert cli("site", "init", trained.path, shapes, "--out", trained.path).code == 2
    assert site.labels() == given
    with pytest.raises(AfieldError, match="as files"):
        Site.create(trained, [Image.new("RGB", (16, 16))], tmp_path / "new")
    assert "is not a site" in cli("site", "status", tmp_path).err


def test_a_site_works_as_a_run(site, shapes, cli, tmp_path):
    label(site, 20)
    model_id, image = site.update(use=True).model_id, shapes / "grey/bar/0.png"
    assert cli("predict", site.path, image, "--json").json[0]["model_id"] == model_id
    assert cli("evaluate", site.path, shapes / "grey", "--json").json["model_id"] == model_id
    out = ("--out", tmp_path / "out", "--json")
    assert cli("assess", site.path, shapes / "grey", *out).json["model_id"] == model_id
    assert len(cli("explain", site.model, site.path, image, "--out", tmp_path, "--json").json) == 2
    assert weights_location(str(site.path)) == site.model


def test_the_commands(trained, original_site, cli, tmp_path):
    site, labels = tmp_path / "site", tmp_path / "labels.csv"
    made = cli("site", "init", trained.path, original_site / "images", "--out", site)
    assert "150 images" in made.out and "differ from" in made.out
    for purpose, count in zip(PURPOSES, (24, 30, 60), strict=True):
        paths = cli("site", "query", site, "--count", count, "--purpose", purpose, "--json").json
        labels.write_text("path,label\n" + "".join(f"{x},{y}\n" for x, y in truth(paths).items()))
        assert cli("site", "import", site, labels, "--json").json == {"imported": count}
    assert "Version 2 is now current" in cli("site", "update", site).out
    assert "Version 3" in cli("site", "calibrate", site, "--threshold", "dot=0.4").out
    passed = cli("site", "test", site, "--require", "balanced_accuracy>=0.4", "--json").json
    status = cli("site", "status", site, "--json").json
    assert passed["verdict"] == "pass" and passed["model_id"] == status["model_id"]
    assert cli("site", "use", site, 1).code == 0
    failed = cli("site", "test", site, "--require", "accuracy>=0.99", "--out", tmp_path / "test")
    assert failed.code == 1
    assert "also tested 1 other version" in (tmp_path / "test/report.html").read_text()
    assert "on 60 images: fail" in cli("site", "status", site).out
    assert cli("site", "export", site, "--output", labels).code == 2, "It is the user's file."
    assert cli("site", "query", site, "--count", 2, "--page", tmp_path / "label.html").code == 0
    assert (tmp_path / "label.html").read_text().count("data:image/png") == 2


@pytest.mark.slow
def test_a_site_of_an_onnx_file_needs_no_torch(site, tmp_path):
    site.export(tmp_path / "model.onnx")
    program = """
import pathlib, sys, afield
site = afield.Site.create("model.onnx", "images", "light")
for purpose in ("fit", "calibration", "test"):
    site.label({x: pathlib.Path(x).parent.name for x in site.query(30, purpose)})
site.update(), site.calibrate(threshold={"dot": 0.4}), site.export("new.onnx")
import afield.site.app
assert site.test("balanced_accuracy>=0.4", "report").verdict == "pass"
assert afield.load("new.onnx").rule.thresholds == {"dot": 0.4} and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
