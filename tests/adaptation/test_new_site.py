"""assess, label, adapt, calibrate and evaluate, at a site where the tiny model fails."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import SHAPES, TINY, TINY_FLAGS, model_bytes, train_tiny, weights_of, write_shapes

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


def filled_in(folder, label=lambda path: Path(path).parent.name):
    """to_label.csv, as a user would fill it in."""
    with (folder / "to_label.csv").open() as file:
        rows = [row | {"label": label(row["path"])} for row in csv.DictReader(file)]
    return write_csv(folder / "to_label.csv", map(dict.values, rows), ",".join(rows[0]))


def accuracy(run, site):
    return afield.evaluate(run, site, domain="test", **QUIET).accuracy["test"]


@pytest.fixture(scope="module")
def adapted(trained, site, tmp_path_factory):
    """From the model file alone, with the 20 labels that `assess` asks for."""
    folder = tmp_path_factory.mktemp("adapted")
    model = shutil.copy(trained.path / "model.safetensors", folder)
    found = afield.assess(model, site / "brought", folder / "assessed", **QUIET)
    labels = write_csv(folder / "labels.csv", labelled(found.to_label))
    return afield.adapt(model, site / "brought", folder / "run", labels=labels, **QUIET)


def test_assess_tells_a_new_site_from_fresh_source_images(cli, trained, site, tmp_path):
    fresh = write_shapes(tmp_path / "fresh", seed=5) / "red"
    said = cli("assess", trained.path, fresh, "--out", tmp_path / "out")
    assert said.out.startswith("Familiar") and "afield evaluate" not in said.out and not said.err

    said = cli("assess", trained.path, site / "brought", "--out", tmp_path / "out")
    found = json.loads((tmp_path / "out/assessment.json").read_text())
    assert (found["verdict"], found["images"], len(set(found["to_label"]))) == ("shifted", 96, 20)
    assert found["differences"]["brightness"] == "brighter" and "size" not in found["differences"]
    assert "--labels labels.csv" in said.out
    assert afield.assess(trained, fresh / "box", **QUIET).collapsed == "box"
    assert (tmp_path / "out/report.html").read_text().count("data:image/jpeg") == 12


def test_assess_skips_bad_files_and_replaces_nothing_foreign(cli, trained, site, tmp_path):
    images = shutil.copytree(site / "test/box", tmp_path / "images")
    (images / "1.png").write_text("no image")
    shutil.copy(images / "2.png", images / "copy.png")
    found = afield.assess(trained, images, count=100, **QUIET)
    assert (found.images, found.unreadable, len(found.to_label)) == (32, 1, 31)
    assert str(images / "1.png") not in found.to_label
    (images / "report.html").write_text("mine")
    for out in (images, trained.path):
        assert cli("assess", trained.path, images, "--out", out).code == 2
    assert (images / "report.html").read_text() == "mine"


def test_typed_labels_are_neither_erased_nor_asked_for_again(cli, trained, site, tmp_path):
    arguments = "assess", trained.path, site / "brought", "--json", "--out"
    first = cli(*arguments, tmp_path / "a").json["to_label"]
    typed = (sheet := filled_in(tmp_path / "a")).read_text()
    assert cli(*arguments, tmp_path / "a", "--random").code == 2 and sheet.read_text() == typed
    more = cli(*arguments, tmp_path / "b", "--labels", sheet).json
    assert len({*first, *more["to_label"]}) == 40 and f"{sheet},labels.csv" in more["command"]
    both = f"{sheet},{filled_in(tmp_path / 'b')}"
    run = afield.adapt(trained, site / "brought", tmp_path / "run", labels=both, **QUIET)
    assert run.summary["adapted"]["cross_validation"]["images"] == 40
    with pytest.raises(afield.AfieldError, match="drawn for `adapt`"):
        afield.calibrate(trained, sheet, tmp_path / "rule", max_error=0.5, **QUIET)


def test_a_few_labels_adapt_the_model_and_it_says_by_how_much(trained, adapted, site):
    before, after = accuracy(trained, site), accuracy(adapted, site)
    assert before < 0.7 and after > 0.9
    about = adapted.summary["adapted"]
    low, high = about["cross_validation"]["interval"]["gain"]
    assert about["advice"] == "use" and low < after - before < high
    old, new = weights_of(trained), weights_of(adapted)
    assert {key for key in old if not old[key].equal(new[key])} == {"head.weight", "head.bias"}
    assert afield.assess(adapted, site / "test", **QUIET).verdict == "familiar"


def test_adapting_again_is_compared_with_the_model_passed_in(adapted, site, tmp_path):
    labels = adapted.path.parent / "labels.csv"
    again = afield.adapt(adapted, site / "brought", tmp_path, labels=labels, **QUIET)
    first, second = (run.summary["adapted"]["cross_validation"] for run in (adapted, again))
    assert second["before"] == second["after"] == first["after"] > first["before"]
    assert weights_of(again)["head.weight"].allclose(weights_of(adapted)["head.weight"], atol=1e-4)


def test_new_labels_alone_do_not_erase_the_earlier_ones(adapted, site, tmp_path):
    drawn = afield.assess(adapted, site / "brought", count=2, **QUIET).to_label
    assert not any(path in (adapted.path.parent / "labels.csv").read_text() for path in drawn)
    labels = write_csv(tmp_path / "labels.csv", labelled(drawn))
    again = afield.adapt(adapted, site / "brought", tmp_path / "run", labels=labels, **QUIET)
    assert "giving all the labels" in again.summary["adapted"]["warnings"][-1]
    assert accuracy(again, site) > 0.9


def test_labels_picked_by_hand_adapt_but_measure_nothing(cli, trained, site, tmp_path):
    rows = labelled(sorted(site.glob("brought/*/[0-5].png")))
    labels = write_csv(tmp_path / "labels.csv", [*rows, (rows[0][0], "dot")])
    said = cli("adapt", trained.path, site / "brought", "--labels", labels, "--out", tmp_path / "a")
    assert "on 17 labels" in said.out and "several different labels" in said.err
    assert "Cannot tell" in said.out and "before" not in said.out
    assert accuracy(tmp_path / "a", site) > 0.9


def test_scrambled_labels_write_nothing(trained, site, tmp_path):
    paths = sorted(site.glob("brought/*/1?.png"))
    labels = write_csv(tmp_path / "labels.csv", zip(paths, list(SHAPES) * 10, strict=True))
    with pytest.raises(afield.AfieldError, match="better than guessing"):
        afield.adapt(trained, site / "brought", tmp_path / "run", labels=labels, **QUIET)
    assert not (tmp_path / "run").exists()


def test_a_half_filled_sheet_with_one_label_a_class(cli, trained, site, tmp_path):
    rows = [(site / "brought" / name / "0.png", name.upper()) for name in ("bar", "dot")]
    rows += [(site / "brought/box/0.png", "")]
    sheet = write_csv(tmp_path / "labels.csv", rows)
    said = cli("adapt", trained.path, sheet, "--labels", sheet, "--out", tmp_path / "run")
    assert "Cannot tell" in said.out and "No image is labelled box" in said.err
    assert afield.load(tmp_path / "run").classes == trained.classes


def test_labels_that_add_nothing_are_called_so(cli, trained, shapes, tmp_path):
    said = cli("adapt", trained.path, shapes, "--labels", shapes, "--out", tmp_path, "--json")
    assert said.json["adapted"]["cross_validation"]["gain"] < 0.05
    assert said.json["adapted"]["outcome"] != "gain"


def test_a_stated_mix_is_held_to(cli, trained, site, tmp_path):
    arguments = "adapt", trained.path, site / "brought", "--out", tmp_path, "--overwrite", "--mix"
    about = cli(*arguments, "Bar=50%,box=0.2", "--json").json["adapted"]
    assert about["class_mix"] == pytest.approx({"bar": 0.5, "box": 0.2, "dot": 0.3})
    assert cli(*arguments, "even").code == 0 and accuracy(tmp_path, site) > accuracy(trained, site)
    for mix, cause in (
        ("bar", "CLASS=FRACTION"),
        ("baz=.1", "mean 'bar'"),
        ("bar=90", "add up to 90"),
    ):
        assert cause in cli(*arguments, mix).err


def test_a_class_prior_that_the_labels_contradict_is_not_used(trained, site, tmp_path):
    afield.assess(trained, site / "brought", tmp_path / "drawn", count=30, **QUIET)
    how = {"labels": filled_in(tmp_path / "drawn"), "mix": {"bar": 0.95}}
    run = afield.adapt(trained, site / "brought", tmp_path / "run", **how, **QUIET)
    (warning,) = run.summary["adapted"]["warnings"]
    assert "speak against" in warning and accuracy(run, site) > 0.9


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
    with pytest.raises(afield.AfieldError, match=r"used to adapt.*held-out"):
        afield.calibrate(adapted, labels, tmp_path, max_error=0.5, **QUIET)
    drawn = afield.assess(adapted, labels, random=True, **QUIET)
    assert drawn.images == 20 and drawn.to_label == []


def test_training_images_are_no_calibration_set_under_any_name(trained, shapes, tmp_path):
    renamed = shutil.copytree(shapes / "red", tmp_path / "elsewhere")
    with pytest.raises(afield.AfieldError, match="used to train"):
        afield.calibrate(trained, renamed, tmp_path / "run", max_error=0.5, **QUIET)


def test_arrays_that_were_adapted_on_are_known_again(trained, site, tmp_path):
    paths = sorted(site.glob("brought/*/[0-4].png"))
    data = [np.asarray(Image.open(path)) for path in paths], [path.parent.name for path in paths]
    run = afield.adapt(trained, site / "brought", tmp_path / "a", labels=data, **QUIET)
    with pytest.raises(afield.AfieldError, match="used to adapt"):
        afield.calibrate(run, data, tmp_path / "b", max_error=0.5, **QUIET)


def test_groups_survive_the_sheet_and_serve_one_purpose(cli, trained, site, tmp_path):
    patient = {str(x): f"patient-{n // 4}" for n, x in enumerate(sorted(site.glob("test/*/*")))}
    manifest = write_csv(tmp_path / "site.csv", patient.items(), "path,patient")
    fitted = afield.assess(trained, manifest, tmp_path / "fit", count=12, **QUIET).to_label
    labels = write_csv(
        tmp_path / "fit.csv", [(*x, patient[x[0]]) for x in labelled(fitted)], "path,label,patient"
    )
    run = afield.adapt(trained, manifest, tmp_path / "run", labels=labels, **QUIET)
    drawn = afield.assess(run, manifest, tmp_path / "new", count=90, random=True, **QUIET).to_label
    used, groups = ({patient[path] for path in paths} for paths in (fitted, drawn))
    assert not used & groups and len(groups) == 24 - len(used)
    assert patient[drawn[0]] in (tmp_path / "new/label.html").read_text()

    arguments = "calibrate", run.path, filled_in(tmp_path / "new"), "--out", tmp_path / "rule"
    assert "59 groups" in cli(*arguments, "--max-error=0.05").err
    assert f"as the {len(groups)} labelled groups" in cli(*arguments, "--max-error=0.4").out
    rows = [(*x, patient[x[0]]) for x in labelled(patient) if patient[x[0]] in used]
    related = write_csv(
        tmp_path / "related.csv", [x for x in rows if x[0] not in fitted], "path,label,patient"
    )
    with pytest.raises(afield.AfieldError, match="in a group with"):
        afield.calibrate(run, related, tmp_path / "no", max_error=0.5, **QUIET)


def test_blank_labels_count_against_the_guarantee(cli, adapted, site, tmp_path):
    rows = labelled(sorted(site.glob("test/*/*")))
    arguments = "calibrate", adapted.path, tmp_path / "a.csv", "--max-error=0.1", "--out"
    write_csv(tmp_path / "a.csv", rows[::2])
    assert cli(*arguments, tmp_path / "yes").code == 0
    write_csv(tmp_path / "a.csv", rows[::2] + [(path, "") for path, _ in rows[1::2]])
    said = cli(*arguments, tmp_path / "no")
    assert said.code == 2 and "48 images had a blank label" in said.err


def test_a_channel_setting_stays_with_the_guarantee(trained, site, tmp_path):
    how = {"recall": {"dot": 0.7}, "set": {"data.channels": "1"}}
    run = afield.calibrate(trained, site / "test", tmp_path, **how, **QUIET)
    found = afield.evaluate(run, site, domain="test", **QUIET).class_accuracy["test"]
    promised = run.summary["calibrated"]["after"]["by_class"]
    assert found == pytest.approx({name: x["sensitivity"] for name, x in promised.items()})
    assert run.load().preprocessing.channels


def test_a_threshold_or_a_cap_on_false_alarms(cli, trained, site, tmp_path):
    arguments = "calibrate", trained.path, site / "test", "--overwrite", "--out", tmp_path
    said = cli(*arguments, "--threshold", "box=0.25")
    assert "guarantees nothing" in said.out and "threshold for box" in said.out
    assert afield.load(tmp_path).rule.thresholds == {"box": 0.25}
    commonest = afield.assess(trained, site / "test", **QUIET).answers
    name = max(commonest, key=commonest.get)
    about = cli(*arguments, f"--false-alarms={name}=0.2", "--json").json["calibrated"]
    before, after = (about[key]["by_class"][name]["specificity"] for key in ("before", "after"))
    assert before < 0.8 < after


def test_an_int8_file_goes_through_every_step_without_torch(cli, trained, site, tmp_path):
    assert cli("export", trained.path, "--output", tmp_path / "m.onnx", "--int8").code == 0
    script = """if True:
        import sys, afield
        site, out = sys.argv[1:]
        drawn = afield.assess(f"{out}/m.onnx", f"{site}/brought").to_label
        labels = drawn, [path.split("/")[-2] for path in drawn]
        run = afield.adapt(f"{out}/m.onnx", f"{site}/brought", f"{out}/a", labels=labels)
        afield.calibrate(run, f"{site}/test", f"{out}/b", recall={"box": 0.8})
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script, site, tmp_path], check=True)
    model = afield.load(tmp_path / "b")
    assert model.precision == "int8" and "box" in model.rule.thresholds
    assert np.mean([each.label == "box" for each in model.predict(site / "test/box")]) >= 0.8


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
    assert said.code == 0 and "No threshold" in said.out and "5. afield site test" in said.out


def test_only_the_bias_changes_and_no_name_is_read(cli, trained, shapes, tmp_path):
    before = {path: path.read_bytes() for path in trained.path.iterdir()}
    (flat := tmp_path / "box").mkdir()
    for number, path in enumerate(sorted((shapes / "grey").rglob("*.png"))):
        shutil.copy(path, flat / f"{number:02}.png")
    adapted = afield.adapt(trained, shapes / "grey", tmp_path / "one", progress=False)
    summary = cli("adapt", trained.path, flat, "--out", tmp_path / "two", "--json").json

    assert {path: path.read_bytes() for path in trained.path.iterdir()} == before
    assert (tmp_path / "two/model.safetensors").read_bytes() == model_bytes(adapted)
    old, new = weights_of(trained), weights_of(adapted)
    assert {key for key in old if not old[key].equal(new[key])} <= {"head.bias"}
    assert summary["adapted"]["images"] == 30 and summary["holdout_accuracy"] == {}
    assert cli("evaluate", adapted.path, shapes, "--json").json["adapted"] is True
    assert cli("explain", adapted.path, flat / "00.png", "--out", tmp_path / "maps").code == 0

    twice = afield.adapt(adapted, shapes / "grey", tmp_path / "twice", progress=False)
    assert weights_of(twice)["head.bias"].allclose(new["head.bias"], atol=1e-5)


def test_no_run_is_replaced_unasked(cli, trained, shapes, tmp_path):
    other = shutil.copytree(trained.path, tmp_path / "other")
    arguments = "adapt", trained.path, shapes / "grey", "--out"
    assert "is an input" in cli(*arguments, trained.path, "--overwrite").err
    assert "holds a run" in cli(*arguments, other).err
    assert (other / "model.safetensors").read_bytes() == model_bytes(trained)
    assert cli(*arguments, other, "--overwrite").code == 0
    assert "adapted model" in cli("train", shapes, "--out", other, *TINY_FLAGS).err


def test_a_method_that_reads_the_batch_is_refused(shapes, tmp_path):
    run = train_tiny(shapes, tmp_path / "run", method="mtl", steps=0)
    with pytest.raises(afield.AfieldError, match="adapts to each batch"):
        afield.adapt(run, shapes / "grey", tmp_path / "new")


def test_crossval_adapts_on_other_images_in_a_column_of_its_own(cli, shapes, tmp_path, monkeypatch):
    from afield.studies.crossval import held_out

    seen, recentre = [], held_out.recentre

    def spy(source, features):
        seen.append({row.tobytes() for row in features})
        return recentre(source, features)

    monkeypatch.setattr(held_out, "recentre", spy)
    plain = afield.crossval(shapes, tmp_path, holdout="grey", final=False, progress=False, **TINY)
    arguments = "crossval", shapes, "--out", tmp_path, "--holdout=grey", "--no-final", *TINY_FLAGS
    both = cli(*arguments, "--adapt", "--json").json
    assert plain.adapted_accuracy is None and list(both["adapted_accuracy"]) == ["grey"]
    assert both["holdout_accuracy"] == plain.holdout_accuracy
    assert list(map(len, seen)) == [15, 15] and not seen[0] & seen[1]
    assert "<th>adapted</th>" in (tmp_path / "report.html").read_text()
