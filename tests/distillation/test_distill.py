"""A student, from its teacher's predictions to its own deployment."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import expit, softmax
from support import model_bytes, train_tiny, write_shapes

import afield
from afield.distillation.student import divergence
from afield.errors import AfieldError

SMALL = {"distill.views": 200, "distill.blocks": 2, "train.batch_size": 16, "optim.fresh_lr": 1e-3}
SMALL |= {"augment.min_area": 1, "augment.flip": 0, "train.precision": "float32"}
FROM_SCRATCH = {"model.pretrained": False}  # With the teacher's weights, a student hardly errs.


def distill(teacher, images, out, set=None, **options):
    tiny = {"backbone": "vit_micro", "image_size": 16, "steps": 0, "progress": False}
    return afield.distill(teacher, images, out, set=SMALL | (set or {}), **tiny | options)


def labels(run, images):
    return np.array([each.label for each in afield.load(run).predict(images)])


def batches(run, role):
    seen = afield.load(run).metadata.seen
    return [each.fingerprints for each in seen.batches if each.role == role]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """New images of a source's colour, in the domains `given` and `other`."""
    colours = dict.fromkeys(["given", "other"], (220, 60, 60))
    return write_shapes(tmp_path_factory.mktemp("site"), colours, per_class=20, seed=5)


@pytest.fixture(scope="module")
def student(trained, site, tmp_path_factory):
    return distill(
        trained, site / "given", tmp_path_factory.mktemp("student") / "run", FROM_SCRATCH, steps=30
    )


@pytest.mark.parametrize("sigmoid", [False, True])
def test_the_loss_is_the_divergence(sigmoid):
    own, teacher = np.random.default_rng(0).normal(size=(2, 5, 3))
    p, q = (expit(x) if sigmoid else softmax(x, axis=1) for x in (teacher, own))
    terms = p * np.log(p / q)
    expected = (terms + (1 - p) * np.log((1 - p) / (1 - q))) if sigmoid else terms.sum(axis=1)
    found = divergence(torch.tensor(own), torch.tensor(teacher), sigmoid)
    assert found.item() == pytest.approx(expected.mean())


def test_it_predicts_new_images_as_the_teacher_does(trained, student, site):
    teacher, model = afield.load(trained), afield.load(student)
    own, taught = (
        np.array([[*each.probabilities.values()] for each in x.predict(site / "other")])
        for x in (model, teacher)
    )
    assert len(set(taught.argmax(axis=1))) == 3
    assert np.abs(own - taught).mean() < 0.03
    assert model.metadata.parent == teacher.model_id
    assert model.module.backbone.depth == 2
    assert student.summary["model_id"] == model.model_id
    about = student.summary["distilled"]
    assert (about["trained_on"], about["images"], about["views"]) == (48, 12, 200)
    assert about["source_images"] > 0


def test_the_agreement_is_that_of_predict_on_the_test_images(trained, site, tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (30, 2, 2, 3), np.uint8)
    test = [*map(Image.fromarray, noise), *sorted((site / "given/bar").iterdir())]
    run = distill(trained, site / "given", tmp_path / "run", FROM_SCRATCH, test=test)
    about, own, taught = run.summary["distilled"], labels(run, test), labels(trained, test)
    assert about["trained_on"] == 40  # The bars are left out.
    assert 0 < about["agreement"] == np.mean(own == taught) < 1
    for name, row in about["classes"].items():
        assert (row["images"], row["student_images"]) == (sum(taught == name), sum(own == name))
        assert not row["images"] or row["agreement"] == np.mean(own[taught == name] == name)
    assert any("finds bar in none" in warning for warning in about["warnings"])


def test_a_lost_class_is_named_though_the_overall_agreement_is_high(trained, site, tmp_path):
    test = [*site.glob("other/[bd]o*/*.png")] * 2 + sorted(site.glob("other/bar/*.png"))[:4]
    given = [site / "given/box", site / "given/dot"]
    run = distill(
        trained, given, tmp_path / "run", FROM_SCRATCH | {"distill.sources": 0}, test=test
    )
    about = run.summary["distilled"]
    assert about["agreement"] > 0.9
    assert about["classes"]["bar"]["agreement"] == 0
    assert any("where that finds bar" in warning for warning in about["warnings"])


def test_groups_are_held_out_whole(trained, site, tmp_path):
    files = sorted(site.glob("given/*/*.png"))

    def listed(groups):
        rows = (f"{file},part-{number % groups}\n" for number, file in enumerate(files))
        (path := tmp_path / f"{groups}.csv").write_text("path,group\n" + "".join(rows))
        return path

    assert distill(trained, listed(6), tmp_path / "a").summary["distilled"]["images"] == 10
    with pytest.raises(AfieldError, match=r"fewer than 5 independent groups.*--test"):
        distill(trained, listed(2), tmp_path / "b")


def test_no_source_image_is_used_that_the_teacher_did_not_train_on(trained, shapes, site, tmp_path):
    everything = {"distill.sources": 0.5}
    run = distill(trained, site / "given", tmp_path / "run", everything, test=shapes / "red")
    sizes = afield.load(trained).metadata.seen.batches[0]
    assert sizes.role == "training"
    assert run.summary["distilled"]["source_images"] == len(sizes.fingerprints) * 2 // 3 < 60


def test_it_knows_its_images(student, shapes, site, tmp_path):
    def warnings(data, domain):
        return " ".join(afield.evaluate(student, data, domain=domain, progress=False).warnings)

    assert "48 of the 60 images are the same as images that were used to distill" in warnings(
        site, "given"
    )
    assert "used to train" in warnings(shapes, "red")
    assert "too good" not in warnings(site, "other")
    calibrated = afield.calibrate(student, site, tmp_path / "c", domain="given", max_error=0.3)
    assert len(batches(calibrated, "calibration")[0]) == 12


def test_novelty_is_measured_from_the_given_images(student, shapes, site, tmp_path):
    assert afield.assess(student, site / "other", progress=False).verdict == "familiar"
    assert afield.assess(student, shapes / "green", progress=False).verdict == "shifted"


def test_the_rule_is_dropped_and_its_labels_serve_again(trained, site, tmp_path):
    how = {"domain": "other", "max_error": 0.2, "progress": False}
    teacher = afield.calibrate(trained, site, tmp_path / "teacher", **how)
    more = write_shapes(tmp_path / "more", {"red": (220, 60, 60)}, seed=6)
    run = distill(teacher, [site, more], tmp_path / "run", {"distill.sources": 0})
    assert afield.load(run).rule is None
    assert not batches(run, "calibration")
    assert any("dropped" in warning for warning in run.summary["distilled"]["warnings"])
    again = afield.calibrate(run, site, tmp_path / "again", **how)
    assert len(batches(again, "calibration")[0]) == 60


def test_a_site_teaches_and_its_student_adapts(trained, shapes, site, tmp_path):
    how = {"labels": shapes / "grey", "progress": False}
    adapted = afield.adapt(trained, shapes / "grey", tmp_path / "adapted", **how)
    afield.Site.create(adapted, shapes / "grey", tmp_path / "site", progress=False)
    run = distill(tmp_path / "site", shapes / "grey", tmp_path / "run")
    assert run.summary["distilled"]["parent"] == adapted.summary["model_id"]
    again = afield.adapt(run, shapes / "grey", tmp_path / "again", **how)
    assert again.summary["adapted"]["outcome"] == "unmeasured"  # The teacher knew those labels.


def test_the_student_of_a_model_without_sources_keeps_its_statistics(trained, site, tmp_path):
    from afield.adaptation.source import Source
    from afield.data.similarity.seen import SeenImages

    teacher = afield.load(trained).derive(sources=(), reference=None, seen=SeenImages())
    run = distill(teacher, site / "given", tmp_path / "run")
    assert any("unlike those" in warning for warning in run.summary["distilled"]["warnings"])
    adapted = afield.adapt(run, site / "other", tmp_path / "adapted", progress=False)
    assert len(Source.of(afield.load(adapted)).class_means) == 3


def test_several_labels(tmp_path):
    rng = np.random.default_rng(0)
    lines, marks = ["path,blue,green,red"], rng.integers(0, 2, (120, 3))
    for number, row in enumerate(marks):
        pixels = rng.integers(0, 110, (16, 16, 3)) + 120 * row[::-1]
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{number:03}.png")
        lines.append(f"{number:03}.png,{','.join(map(str, row))}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    files = sorted(tmp_path.glob("*.png"))
    teacher = train_tiny(tmp_path / "labels.csv", tmp_path / "teacher", None, steps=0)
    run = distill(teacher, files[:80], tmp_path / "run", test=files[80:], steps=5)
    own, taught = ([x.labels for x in afield.load(m).predict(files[80:])] for m in (run, teacher))
    assert {len(each) for each in own} == {0, 1, 2, 3}
    same = np.mean([a == b for a, b in zip(own, taught, strict=True)])
    assert run.summary["distilled"]["agreement"] == same > 0.9


@pytest.mark.slow
def test_its_export_teaches_too(student, site, tmp_path):
    afield.export(student, tmp_path / "student.onnx")
    run = distill(tmp_path / "student.onnx", site / "given", tmp_path / "run")
    assert run.summary["distilled"]["parent"] == student.summary["model_id"]
    assert np.mean(labels(run, site / "other") == labels(student, site / "other")) > 0.95


def test_a_seed_repeats_and_a_cnn_of_another_size_learns(trained, site, tmp_path):
    cnn = {"model.pretrained": False, "distill.blocks": None, "distill.views": 80}
    how = {"backbone": "test_resnet", "image_size": 32, "steps": 2}
    first, second, other = (
        distill(trained, site / "given", tmp_path / name, cnn, seed=seed, **how)
        for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    assert model_bytes(first) == model_bytes(second) != model_bytes(other)
    assert first.summary["distilled"]["agreement"] > 0.9


def test_an_oblong_teacher_gives_its_shape(shapes, site, tmp_path):
    teacher = train_tiny(shapes, tmp_path / "teacher", image_size="64x16", steps=0)
    runs = (
        distill(
            teacher, site / "given", tmp_path / str(size), {"distill.views": 60}, image_size=size
        )
        for size in (None, 16)
    )
    assert [run.summary["image_size"] for run in runs] == ["64x16", 16]


def test_the_command(cli, trained, site, tmp_path):
    images = shutil.copytree(site / "given", tmp_path / "images")
    (images / "broken.png").write_bytes(b"no image")
    flags = ["--backbone", "vit_micro", "--image-size", 16, "--steps", 0, "--out", tmp_path / "s"]
    flags += ["--set", "distill.views=100"]
    done = cli("distill", trained.path, images, *flags)
    assert done.code == 0
    assert "agrees with the teacher" in done.out
    assert "broken.png" in done.err
    assert "Agreement by class" in (tmp_path / "s/report.html").read_text()
    assert "--overwrite" in cli("distill", trained.path, images, *flags).err
    assert "another run" in cli("soup", tmp_path / "s", trained.path, "--out", tmp_path / "x").err


@pytest.mark.parametrize(
    ("set", "message"),
    [
        ({"distill.view": 1}, "distill.views"),
        ({"train.epochs": 1}, "does not apply"),
        ({"distill.blocks": 9}, "cannot keep 9 blocks"),
    ],
)
def test_wrong_settings(trained, site, tmp_path, set, message):
    with pytest.raises(AfieldError, match=message):
        distill(trained, site / "given", tmp_path / "run", set)
    assert not (tmp_path / "run").exists()


def test_refusals(trained, shapes, site, tmp_path):
    with pytest.raises(AfieldError, match=r"Only \d images of 10"):
        distill(trained, shapes / "grey/bar", tmp_path / "run")
    with pytest.raises(AfieldError):
        distill(trained, site / "given", trained.path, overwrite=True)
    assert "distilled" not in (trained.path / "summary.json").read_text()
    good = shutil.copytree(site / "given/bar", tmp_path / "parts/good").parent
    detector = train_tiny(good, tmp_path / "detector", None, stylize=None, steps=None)
    with pytest.raises(AfieldError, match="anomaly detector"):
        distill(detector, site / "given", tmp_path / "run")
    tiled = train_tiny(shapes, tmp_path / "tiled", tile=8, stylize=None, steps=0)
    with pytest.raises(AfieldError, match="--tile"):
        distill(tiled, site / "given", tmp_path / "run")
    by_batch = train_tiny(shapes, tmp_path / "mtl", method="mtl", steps=1)
    with pytest.raises(AfieldError, match="other images in its batch"):
        distill(by_batch, site / "given", tmp_path / "run")


def test_a_student_of_the_teachers_network_starts_from_its_weights(trained, site, tmp_path):
    def features(run):
        return afield.load(run).embed(site / "other")

    whole = {"distill.blocks": None}
    own = distill(trained, site / "given", tmp_path / "own", whole)
    np.testing.assert_allclose(features(own), features(trained), atol=1e-5)
    fresh = distill(trained, site / "given", tmp_path / "new", whole | FROM_SCRATCH)
    assert not np.allclose(features(fresh), features(trained), atol=0.1)
