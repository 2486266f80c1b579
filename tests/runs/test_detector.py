import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score
from support import TINY_CNN

import afield
from afield.models.detector import greedy_coreset

TINY = {"backbone": "vit_micro", "image_size": 16, "device": "cpu", "progress": False}
DEFECTS = {"good": None, "stain": (200, 30, 30), "hole": (10, 10, 160)}


def write_parts(folder, kind, count, seed):
    """Noisy grey tiles. A defect is a small square at the top right."""
    (folder / kind).mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels = rng.integers(120, 200, (16, 16, 3), np.uint8)
        if DEFECTS[kind]:
            pixels[:4, 12:] = DEFECTS[kind]
        Image.fromarray(pixels).save(folder / kind / f"{seed}-{number}.png")
    return folder


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    write_parts(root / "train", "good", 60, 0)
    for seed, (kind, count) in enumerate({"good": 20, "stain": 6, "hole": 4}.items(), 1):
        write_parts(root / "test", kind, count, seed)
    return root


@pytest.fixture(scope="module")
def run(parts, tmp_path_factory):
    return afield.train(parts, out=tmp_path_factory.mktemp("detector") / "run", **TINY)


@pytest.fixture(scope="module")
def new_good(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("new"), "good", 200, 9)


def novelties(model, images):
    return np.array([each.novelty for each in afield.load(model).predict(images)])


def test_each_row_of_the_coreset_is_the_farthest_from_those_before():
    points = np.random.default_rng(0).normal(size=(200, 5))
    expected = [0]
    while len(expected) < 20:
        expected.append(int(cdist(points, points[expected]).min(axis=1).argmax()))
    assert greedy_coreset(torch.tensor(points), 20).tolist() == expected


def test_novelty_is_the_distance_of_the_worst_patches(run, parts):
    model, path = run.load(), parts / "test/stain/2-0.png"
    backbone, spec = model.module.backbone, model.module.backbone.spec
    pixels = (np.asarray(Image.open(path)) / 255 - spec.mean) / spec.std
    block = -(-3 * backbone.depth // 4) - 1
    with torch.no_grad():
        image = torch.tensor(pixels).float().permute(2, 0, 1)[None]
        (tokens,) = backbone.network.forward_intermediates(
            image, [block], norm=True, output_fmt="NLC", intermediates_only=True
        )
    worst = cdist(tokens[0], backbone.coreset, "cosine").min(axis=1).max()  # Of so few, one.
    expected = worst / backbone.usual_distance.item()
    assert model.predict(path)[0].novelty == pytest.approx(expected, rel=1e-3)


def test_train_and_evaluate_give_the_auroc_of_the_novelty(run, parts, tmp_path):
    found = run.load().predict(parts / "test")
    is_bad = ["good" not in each.path.split("/")[-2] for each in found]
    assert all((each.label == "anomaly") == (each.novelty > 1) for each in found)
    auroc = roc_auc_score(is_bad, [each.novelty for each in found])
    assert auroc > 0.9
    assert (run.classes, run.validation_accuracy) == (["good", "anomaly"], None)
    scores = afield.evaluate(run, parts / "test", out=tmp_path / "report", progress=False)
    for document, prefix in ((run.summary, "holdout_"), (scores.to_json(), "")):
        (value,), (interval,), (recalls,) = (
            document[prefix + key].values() for key in ("auroc", "interval", "class_accuracy")
        )
        assert value == pytest.approx(auroc) and interval["auroc"][0] < auroc
        assert list(recalls) == ["good", "anomaly"]
    assert "untrained_class" not in [each["kind"] for each in run.summary["problems"]]
    assert afield.train(parts, out=run.path, **TINY).summary == run.summary


def test_few_new_good_images_are_anomalies(run, new_good):
    assert 0 < np.mean(novelties(run, new_good) > 1) < 0.12


def test_good_images_alone_give_no_accuracy(cli, parts, tmp_path):
    flags = "--backbone", "vit_micro", "--image-size", 16, "--out", tmp_path / "run"
    outcome = cli("train", parts / "train", *flags)
    assert outcome.code == 0 and "anomaly detector" in outcome.out and "%" not in outcome.out
    outcome = cli("evaluate", tmp_path / "run", parts / "train")
    assert outcome.code == 2 and "no accuracy" in outcome.err
    assert cli("predict", tmp_path / "run", parts / "test/hole", "--json").json[0]["novelty"] > 1
    assert cli("check", parts / "train", "--json").json["problems"][0]["kind"] == "one_class"


def test_a_cnn_detects_in_a_held_out_domain(parts, tmp_path):
    for name, domain in (("train", "line1"), ("test", "line2")):
        shutil.copytree(parts / name, tmp_path / "data" / domain)
    run = afield.train(tmp_path / "data", "line2", tmp_path / "run", **TINY | TINY_CNN)
    assert run.summary["holdout_auroc"]["line2"] > 0.9
    scores = afield.evaluate(run, tmp_path / "data", progress=False)
    assert list(scores.accuracy) == ["line2"] and "no accuracy" in " ".join(scores.warnings)


def test_good_images_calibrate_it(run, parts, new_good, tmp_path):
    limit = {"anomaly": 0.02}
    ruled = afield.calibrate(run, new_good, tmp_path / "run", false_alarms=limit, progress=False)
    assert np.mean([x.label == "anomaly" for x in ruled.load().predict(new_good)]) <= 0.02
    assert {x.label for x in ruled.load().predict(parts / "test/stain")} == {"anomaly"}


def test_unknown_and_the_label_agree_when_served(run, parts, new_good, tmp_path):
    testclient = pytest.importorskip("fastapi.testclient")
    from afield.serving.app import create_app

    model = afield.calibrate(run, new_good, tmp_path / "run", unknown=0.03, progress=False).load()
    found = model.predict(new_good)
    assert 0 < np.mean([each.unknown for each in found]) <= 0.03
    assert all(each.unknown == (each.label == "anomaly") for each in found)
    path = parts / "test/stain/2-0.png"
    with testclient.TestClient(create_app(model)) as client:
        row = client.post("/predict", files={"file": path.read_bytes()}).json()
    assert (row["label"], row["unknown"]) == ("anomaly", True)
    assert row["novelty"] == pytest.approx(novelties(run, path)[0], rel=1e-4)


def test_the_map_peaks_at_the_defect(run, parts, tmp_path):
    (found,) = afield.explain(run, parts / "test/hole/3-0.png", tmp_path / "maps", progress=False)
    assert (found.kind, found.peak) == ("anomaly", (12, 4))


def test_onnx_gives_the_same_novelty(run, parts, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    afield.export(run, file := tmp_path / "model.onnx")
    expected = novelties(run, paths := sorted(parts.glob("test/*/*.png")))
    np.testing.assert_allclose(novelties(file, paths), expected, rtol=1e-3)
    pixels = np.stack([Image.open(path) for path in paths])
    (alone,) = onnxruntime.InferenceSession(file).run(["novelty"], {"image": pixels})
    np.testing.assert_allclose(alone, expected, rtol=1e-3)


def test_labels_refit_its_head_and_leave_its_novelty(run, parts, new_good, tmp_path):
    images = [parts / "test", new_good]
    site = afield.Site.create(run, images, tmp_path / "site", progress=False)
    paths = map(str, site.query(30, purpose="fit"))
    site.label({path: "good" if "/good/" in path else "anomaly" for path in paths})
    found = site.update()
    assert found.after.value > 0.8
    np.testing.assert_allclose(*(novelties(x, parts / "test") for x in (run, found.model)), 1e-4)


def test_what_cannot_work_is_refused(cli, run, parts, tmp_path):
    few, tiny = write_parts(tmp_path / "few", "good", 3, 0), ("--backbone", "vit_micro")
    out = "--out", tmp_path / "out"
    calls = {
        "5 different images": ("train", few, *tiny, *out),
        "no --method": ("train", parts, "--method", "sd", *tiny, *out),
        "a study needs two": ("crossval", parts / "train", "--kfold", 2, *tiny, *out),
        "only with --labels": ("adapt", run.path, parts / "test", *out),
        "in int8": ("export", run.path, "--output", tmp_path / "m.onnx", "--int8"),
        "no trained weights": ("soup", run.path, shutil.copytree(run.path, tmp_path / "b"), *out),
    }
    for cause, call in calls.items():
        outcome = cli(*call)
        assert outcome.code == 2 and cause in outcome.err, outcome.err
