"""assess, label, adapt, calibrate and evaluate, at a site where the tiny model fails."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import SHAPES, model_bytes, weights_of, write_shapes

import afield

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Domains `brought` and `test`: the shapes, dimly on a bright ground."""
    root, rng = tmp_path_factory.mktemp("site"), np.random.default_rng(1)
    for domain in ("brought", "test"):
        for name, area in SHAPES.items():
            (root / domain / name).mkdir(parents=True)
            for number in range(32):
                pixels = rng.integers(150, 200, (16, 16, 3), np.uint8)
                pixels[area] = 230
                Image.fromarray(pixels).save(root / domain / name / f"{number}.png")
    return root


def write_csv(file, rows, header="path,label"):
    with file.open("w", newline="") as opened:
        csv.writer(opened).writerows([header.split(","), *rows])
    return file


def labelled(paths):
    return [(path, Path(path).parent.name) for path in paths]


def accuracy(run, site):
    return afield.evaluate(run, site, domain="test", **QUIET).accuracy["test"]


@pytest.fixture(scope="module")
def adapted(trained, site, tmp_path_factory):
    """From the model file alone, with 20 labels, most of them those that `assess` asks for."""
    folder = tmp_path_factory.mktemp("adapted")
    model = shutil.copy(trained.path / "model.safetensors", folder)
    found = afield.assess(model, site / "brought", folder / "assessed", **QUIET)
    # Bars look so alike that one is picked, and cross-validation needs two of a class.
    paths = dict.fromkeys([*map(str, sorted(site.glob("brought/*/[01].png"))), *found.to_label])
    labels = write_csv(folder / "labels.csv", labelled(list(paths)[:20]))
    return afield.adapt(model, site / "brought", folder / "run", labels=labels, **QUIET)


def test_assess_tells_a_new_site_from_fresh_source_images(cli, trained, site, tmp_path):
    fresh = write_shapes(tmp_path / "fresh", seed=5) / "red"
    said = cli("assess", trained.path, fresh, "--out", tmp_path / "out")
    assert said.out.startswith("Familiar") and "Next: afield predict" in said.out and not said.err

    said = cli("assess", trained.path, site / "brought", "--out", tmp_path / "out")
    found = json.loads((tmp_path / "out/assessment.json").read_text())
    assert (found["verdict"], found["images"], len(set(found["to_label"]))) == ("shifted", 96, 20)
    assert found["differences"]["brightness"] == "brighter" and "size" not in found["differences"]
    assert "--labels labels.csv" in said.out
    assert afield.assess(trained, fresh / "box", **QUIET).collapsed == "box"
    assert (tmp_path / "out/report.html").read_text().count("data:image/jpeg") == 24


def test_assess_skips_bad_files_and_replaces_nothing_foreign(cli, trained, site, tmp_path):
    images = shutil.copytree(site / "test/box", tmp_path / "images")
    (images / "1.png").write_text("no image")
    shutil.copy(images / "2.png", images / "copy.png")
    found = afield.assess(trained, images, count=100, **QUIET)
    assert (found.images, found.unreadable, len(found.to_label)) == (32, 1, 31)
    assert str(images / "1.png") not in found.to_label
    (images / "report.html").write_text("mine")
    for out, cause in ((images, "would be replaced"), (trained.path, "holds a run")):
        assert cause in cli("assess", trained.path, images, "--out", out).err


def test_a_few_labels_mend_the_model_and_it_says_by_how_much(trained, adapted, site):
    before, after = accuracy(trained, site), accuracy(adapted, site)
    assert before < 0.7 and after > 0.9
    about = adapted.summary["adapted"]
    low, high = about["cross_validation"]["interval"]["gain"]
    assert about["outcome"] == "gain" and low < after - before < high
    old, new = weights_of(trained), weights_of(adapted)
    assert {key for key in old if not old[key].equal(new[key])} == {"head.weight", "head.bias"}
    assert afield.assess(adapted, site / "test", **QUIET).verdict == "familiar"


def test_adapting_again_starts_afresh(adapted, site, tmp_path):
    labels = adapted.path.parent / "labels.csv"
    again = afield.adapt(adapted, site / "brought", tmp_path, labels=labels, **QUIET)
    first, second = (run.summary["adapted"]["cross_validation"] for run in (adapted, again))
    assert first == second
    assert model_bytes(again) == model_bytes(adapted)


def test_a_half_filled_sheet_with_one_label_a_class(cli, trained, site, tmp_path):
    rows = [(site / "brought" / name / "0.png", name.upper()) for name in ("bar", "dot")]
    rows += [(site / "brought/box/0.png", ""), (site / "brought/box/1.png", "blob")]
    sheet = write_csv(tmp_path / "labels.csv", rows)
    said = cli("adapt", trained.path, sheet, "--labels", sheet, "--out", tmp_path / "run")
    assert "cannot be measured" in said.out and "No image is labelled box" in said.err
    assert "no class blob" in said.err and afield.load(tmp_path / "run").classes == trained.classes


def test_labels_that_add_nothing_are_called_so(cli, trained, shapes, tmp_path):
    red = shapes / "red"
    assert (
        "Nothing was gained"
        in cli("adapt", trained.path, red, "--labels", red, "--out", tmp_path).out
    )


@pytest.mark.parametrize("better", [True, False])
def test_a_tuned_backbone_is_kept_only_if_it_proves_better(
    better, trained, site, tmp_path, monkeypatch
):
    from afield.adaptation import adapt_labelled
    from afield.training import few_shot

    monkeypatch.setattr(few_shot, "_LEAST_STEPS", 3)
    if better:  # The head alone is made to fail every image.
        monkeypatch.setattr(
            adapt_labelled._Fitting, "out_of_fold", lambda self, _: -np.eye(3)[self.seen.labels]
        )
    else:
        monkeypatch.setattr(few_shot, "_RATE", 1.0)
    labels = write_csv(tmp_path / "labels.csv", labelled(site.glob("brought/*/[0-3].png")))
    run = afield.adapt(trained, labels, tmp_path / "run", labels=labels, tune=True, **QUIET)
    old, new = weights_of(trained), weights_of(run)
    moved = any(not old[key].equal(new[key]) for key in old if key.startswith("backbone."))
    assert moved == run.summary["adapted"]["tuned"] == better and accuracy(run, site) > 0.8


def test_a_stated_mix_is_held_to(cli, trained, site, tmp_path):
    arguments = "adapt", trained.path, site / "brought", "--out", tmp_path, "--overwrite", "--mix"
    about = cli(*arguments, "Bar=50%,box=0.2", "--json").json["adapted"]
    assert about["class_mix"] == pytest.approx({"bar": 0.5, "box": 0.2, "dot": 0.3})
    assert cli(*arguments, "even").code == 0 and accuracy(tmp_path, site) > accuracy(trained, site)
    for mix, cause in (
        ("bar", "CLASS=SHARE"),
        ("baz=.1", "mean 'bar'"),
        ("bar=90", "add up to 90"),
    ):
        assert cause in cli(*arguments, mix).err


def test_too_few_labels_are_counted_and_nothing_is_written(cli, adapted, site, tmp_path):
    arguments = "calibrate", adapted.path, site / "test", "--out", tmp_path / "new"
    assert (
        "59 independent images of 'box': label 27 more" in cli(*arguments, "--recall=box=.95").err
    )
    assert "label 203 more" in cli(*arguments, "--max-error=0.01").err
    assert "above 0 and below 1" in cli(*arguments, "--max-error=5").err
    rows = [(*row, number // 8) for number, row in enumerate(labelled(site.glob("test/*/*")))]
    grouped = write_csv(tmp_path / "grouped.csv", rows, "path,label,patient")
    said = cli("calibrate", adapted.path, grouped, "--max-error=0.1", "--out", tmp_path / "new")
    assert said.code == 2 and "label 17 more" in said.err and not (tmp_path / "new").exists()


def test_labels_that_were_adapted_on_vouch_for_nothing(adapted, tmp_path):
    labels = adapted.path.parent / "labels.csv"
    with pytest.raises(afield.AfieldError, match="adapted on all these"):
        afield.calibrate(adapted, labels, tmp_path, max_error=0.5, **QUIET)
    assert "labels of 20 of these" in afield.evaluate(adapted, labels, **QUIET).warnings[0]
    drawn = afield.assess(adapted, labels, random=True, **QUIET)
    assert drawn.images == 20 and drawn.to_label == []


def test_a_recall_rule_is_honoured_by_predict_and_evaluate(cli, trained, site, tmp_path):
    plain = afield.evaluate(trained, site, domain="test", **QUIET).class_accuracy["test"]
    missed = min(plain, key=plain.get)
    said = cli(
        "calibrate", trained.path, site / "brought", f"--recall={missed}=0.9", "--out", tmp_path
    )
    assert f"at least 90% of '{missed}'" in said.out and f"specificity of {missed}" in said.out
    scores = afield.evaluate(tmp_path, site, domain="test", **QUIET)
    assert plain[missed] < 0.1 and scores.class_accuracy["test"][missed] >= 0.9
    predicted = afield.predict(tmp_path, [row["path"] for row in scores.rows])
    assert [each.label for each in predicted] == [row["label"] for row in scores.rows]
    again = afield.adapt(tmp_path, site / "brought", tmp_path / "again", **QUIET)
    assert again.load().rule is None and "is dropped" in again.summary["adapted"]["warnings"][-1]


def test_a_max_error_rule_sends_the_doubtful_to_review(cli, trained, site, tmp_path):
    ranked = sorted(afield.predict(trained, site / "test"), key=lambda each: -each.confidence)
    rows = [(each.path, each.label) for each in ranked[:60]]
    rows += [(each.path, each.top(2)[1][0]) for each in ranked[60:90]]  # The least sure are wrong.
    data = write_csv(tmp_path / "new.csv", [(*row, "new") for row in rows], "path,label,domain")
    run = afield.calibrate(trained, data, tmp_path / "run", max_error=0.1, **QUIET)
    about, scores = run.summary["calibrated"], afield.evaluate(run, data, **QUIET)
    assert about["before"]["error"] > 0.25 and about["after"]["error"] <= 0.1
    marked = [row["review"] for row in cli("predict", run.path, data, "--json").json]
    assert np.mean(marked) == scores.review["new"]["share"] == about["after"]["review"] < 0.6
    assert "calibrated with the labels of 90" in scores.warnings[0]
    said = cli(
        "calibrate",
        trained.path,
        data,
        "--max-error=0.01",
        "--confidence=0.5",
        "--out",
        tmp_path / "no",
    )
    assert said.code == 2 and "No threshold" in said.err


def test_evaluate_writes_rows_and_train_reports_the_same(cli, trained, shapes, tmp_path):
    found = cli("evaluate", trained.path, shapes, "--out", tmp_path, "--robustness", "--json").json
    for key in ("balanced_accuracy", "macro_f1", "auroc", "interval", "by_class", "confusion"):
        assert found[key]["grey"] == trained.summary[f"holdout_{key}"]["grey"]
    with (tmp_path / "images.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 120 and all(Path(row["path"]).parent.name == row["truth"] for row in rows)
    assert found["robustness"]["clean"] == pytest.approx(np.mean([*found["accuracy"].values()]))
    assert min(each["strong"] for each in found["robustness"]["corrupted"].values()) < 0.9
    scores = afield.evaluate(trained, shapes, domain="grey", **QUIET)
    assert [len(scores.to_pandas(by)) for by in ("domain", "class", "image")] == [1, 3, 30]
    assert f"<td>{scores.accuracy['grey']:.1%} (" in scores._repr_html_()


@pytest.mark.slow
def test_the_demo_goes_on_past_a_model_too_poor_for_a_rule(cli, tmp_path):
    said = cli("demo", "--out", tmp_path, "--steps", 1, "--device", "cpu")
    assert said.code == 0 and "No threshold" in said.out and "5. afield evaluate" in said.out
