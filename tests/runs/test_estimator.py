"""Training from Python's own data, and the scikit-learn estimator."""

import inspect
import pickle

import numpy as np
import pandas
import pytest
import tifffile
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score

import afield
from afield.inference.embed import embed
from afield.runs.estimator import ImageClassifier

PROBE = {"backbone": "vit_micro", "image_size": 16, "steps": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def frame(shapes):
    paths = sorted(shapes.glob("[rg][er][de]*/*/[0-5].png"))
    rows = [(str(path), path.parent.name, path.parent.parent.name) for path in paths]
    return pandas.DataFrame(rows, columns=["path", "label", "domain"]).sample(
        frac=1, random_state=0
    )


def test_its_keywords_are_those_of_train():
    assert set(ImageClassifier().get_params()) == set(
        inspect.signature(afield.train).parameters
    ) - {"data"}


def test_labels_keep_their_type_and_order(frame):
    images = np.stack([np.asarray(Image.open(path)) for path in frame.path])
    numbers = frame.label.map({"bar": 10, "box": 9, "dot": -1})
    with pytest.raises(NotFittedError):
        ImageClassifier().predict(images)
    fitted = ImageClassifier(**PROBE).fit(images, numbers, domains=frame.domain)
    assert fitted.classes_.tolist() == [-1, 9, 10] and fitted.score(images, numbers) > 0.9
    shares = fitted.predict_proba(frame[["path"]])
    assert shares.sum(axis=1) == pytest.approx(1) and len(fitted.model_.sources) == 3
    assert np.array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(images), shares)


def test_model_selection(frame):
    estimator = ImageClassifier(**PROBE)
    assert cross_val_score(estimator, frame.path, frame.label, cv=2).min() > 0.8
    grid = {"set__head__penalty": [0.01]}
    search = GridSearchCV(clone(estimator), grid, cv=2, scoring="neg_log_loss", error_score="raise")
    assert search.fit(list(frame.path), frame.label).best_estimator_.set == {"head.penalty": 0.01}


def test_clones_do_not_share_a_folder(frame, tmp_path):
    estimator = ImageClassifier(**PROBE, out=tmp_path / "run")
    search = GridSearchCV(estimator, {"seed": [0]}, cv=2, error_score="raise")
    best = search.fit(frame.path, frame.label).best_estimator_
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "run-2", "run-3"]
    assert best.out_.name == "run-3" and afield.load(best.out_).model_id == best.model_.model_id


def test_single_settings_are_parameters():
    estimator = ImageClassifier(set=["optim.lr=0.1"]).set_params(set__data__validation=0.3)
    params = estimator.get_params()
    assert (params["set__optim__lr"], params["set__data__validation"]) == ("0.1", 0.3)
    assert ImageClassifier().set_params(**params).get_params() == clone(estimator).get_params()


def test_labels_that_differ_only_in_spaces_are_refused(frame):
    with pytest.raises(afield.AfieldError, match="'a', 'a ' differ only in spaces"):
        ImageClassifier(**PROBE).fit(frame.path[:6], ["a", "a ", "b"] * 2)


def test_a_run_on_a_data_frame_converts_to_one(frame, tmp_path):
    run = afield.train(frame, "grey", tmp_path, progress=False, **PROBE)
    table = run.to_pandas().set_index("domain")
    assert table.role.to_dict() == {"green": "source", "red": "source", "grey": "holdout"}
    assert table.accuracy["grey"] == run.holdout_accuracy["grey"]
    assert table.notna().sum().sum() == 7 and "<td>holdout</td>" in run._repr_html_()
    assert afield.evaluate(run, frame, progress=False).accuracy["grey"] == table.accuracy["grey"]


def test_features_need_no_training(frame):
    options = {"backbone": "vit_micro", "image_size": 16}
    features = embed(frame.path[:3], **options)
    assert features.shape[0] == 3 and not np.allclose(features[0], features[1])
    assert embed(Image.open(frame.path.iloc[1]), **options)[0] == pytest.approx(
        features[1], abs=1e-4
    )


def test_the_model_keeps_its_channels(frame, tmp_path):
    rng, paths = np.random.default_rng(0), [tmp_path / f"{n}.tif" for n in range(len(frame))]
    for source, path in zip(frame.path, paths, strict=True):
        bands = rng.integers(0, 256, (5, 16, 16), dtype=np.uint8)
        bands[4] = Image.open(source).convert("L")
        tifffile.imwrite(path, bands, imagej=True, metadata={"axes": "CYX"})
    fitted = ImageClassifier(**PROBE, out=tmp_path / "run", set={"data.channels": 5})
    fitted.fit(paths, frame.label)
    answers = [each.label for each in afield.load(tmp_path / "run").predict(paths)]
    assert (frame.label == answers).mean() > 0.9
