import csv
import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import mahalanobis
from scipy.special import softmax

import afield
from afield.inference.novelty import FeatureStatistics, Gaussians
from afield.metrics.calibration import binned_error, fit_temperature, reliability


@pytest.mark.parametrize("truth", [0.3, 1, 4])
def test_the_temperature_that_made_the_labels_is_found(truth):
    rng = np.random.default_rng(0)
    logits = truth * rng.normal(0, 2, (5000, 5))
    labels = [rng.choice(5, p=row) for row in softmax(logits / truth, axis=1)]
    assert fit_temperature(logits, np.array(labels)) == pytest.approx(truth, rel=0.06)


def test_a_validation_without_a_mistake_leaves_room_for_doubt():
    logits = np.tile([1.0, 0.0], (8, 1))
    confidence = softmax(logits[0] / fit_temperature(logits, np.zeros(8, int)))[0]
    assert confidence == pytest.approx(9 / 10, abs=1e-3)


def test_calibration_error_by_hand():
    confidence, right = np.array([1.0, 0.9, 0.92, 0.55]), np.array([True, True, False, True])
    expected = 3 / 4 * abs(0.94 - 2 / 3) + 1 / 4 * 0.45
    assert binned_error(reliability(confidence, right)) == pytest.approx(expected)


def test_the_stored_temperature_scales_every_confidence(cli, trained, shapes):
    model = afield.load(trained)
    assert model.temperature == trained.summary["temperature"] != 1
    features = torch.from_numpy(model.embed(shapes / "grey"))
    expected = (model.module.head(features) / model.temperature).softmax(dim=1).detach()
    found = [list(each.probabilities.values()) for each in model.predict(shapes / "grey")]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    evaluated = cli("evaluate", trained.path, shapes, "--json").json["calibration_error"]
    assert evaluated["grey"] == pytest.approx(trained.summary["holdout_calibration_error"]["grey"])


def test_distances_are_mahalanobis():
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    points = rng.normal(size=(400, 4)) @ rng.normal(size=(4, 4)) + 5 * labels[:, None]
    means = np.stack([points[labels == each].mean(axis=0) for each in (0, 1)])
    precision = np.linalg.inv(np.cov((points - means[labels]).T, ddof=2))
    expected = [min(mahalanobis(point, mean, precision) for mean in means) for point in points]
    found = Gaussians.fit(points, labels, classes=2, rank=3).distance(points)
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_one_in_twenty_new_source_images_is_above_1():
    rng, labels = np.random.default_rng(0), np.arange(4400) % 3
    features = rng.normal(size=(3, 64))[labels] + rng.normal(0, 0.3, (4400, 64))
    reference = FeatureStatistics.fit(features[:400], labels[:400], classes=3)
    assert 0.01 < np.mean(reference.novelty(features[400:]) > 1) < 0.08
    assert (reference.novelty(rng.normal(size=(50, 64))) > 1).all()


def test_predict_gives_the_top_classes_and_novelty(cli, trained, shapes, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.png")
    arguments = "predict", trained.path, shapes / "red", tmp_path, "--top", 2, "--novelty"
    *familiar, strange = cli(*arguments, "--json").json
    assert strange["novelty"] > max(1, *(each["novelty"] for each in familiar))
    first, second = strange["top"]
    assert first == {key: strange[key] for key in first} and second["label"] != first["label"]
    row = next(csv.DictReader(io.StringIO(cli(*arguments).out)))
    assert list(row) == ["path", "label", "confidence", "label_2", "confidence_2", "novelty"]
