import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support import train_tiny, weights_of

from afield.heads import within_class_whitening
from afield.training.head import is_clearly_worse


@pytest.mark.parametrize("images", [6, 60])
def test_the_whitening_is_that_of_shrunk_discriminant_analysis(images):
    rng = np.random.default_rng(0)
    labels = np.arange(images) % 3
    features = rng.normal(size=(images, 9)) * np.arange(1, 10) + labels[:, None]
    lda = LinearDiscriminantAnalysis(store_covariance=True).fit(features, labels)
    shrunk = np.eye(9) + 300 * lda.covariance_ / np.trace(lda.covariance_)
    expected = fractional_matrix_power(shrunk, -0.5)
    np.testing.assert_allclose(within_class_whitening(features, labels, 300), expected, atol=1e-9)


def test_features_that_never_vary_are_left_alone():
    whiten = within_class_whitening(np.ones((4, 3)), np.array([0, 0, 1, 1]), 300)
    np.testing.assert_array_equal(whiten, np.eye(3))


def test_one_mistake_is_no_reason_to_drop_the_refit():
    assert not is_clearly_worse(59 / 60, 1, 60)
    assert is_clearly_worse(55 / 60, 1, 60)
    assert is_clearly_worse(0.93, 0.96, 450)


def test_the_refit_moves_the_head_alone_unless_validation_objects(
    trained, shapes, tmp_path, monkeypatch
):
    def run(name, worse):
        monkeypatch.setattr("afield.training.loop.is_clearly_worse", lambda *_: worse)
        return weights_of(train_tiny(shapes, tmp_path / name, weights=trained.path, steps=2).path)

    def differing(a, b):
        return {name for name in a if not a[name].equal(b[name])}

    assert differing(run("refused", True), run("refit", False)) == {"head.weight", "head.bias"}
