import shutil

import pytest
from scipy import stats
from support import TINY, TINY_FLAGS, interrupted_at, model_bytes, train_tiny

import afield


def test_each_domain_is_held_out_and_then_all_train(cli, shapes, tmp_path):
    with interrupted_at(2):
        afield.crossval(shapes, tmp_path / "cv", **TINY)
    result = cli("crossval", shapes, "--out", tmp_path / "cv", *TINY_FLAGS, "--json").json
    accuracy = result["holdout_accuracy"]
    assert list(accuracy) == ["blue", "green", "grey", "red"]
    assert result["mean"] == pytest.approx(sum(accuracy.values()) / 4)
    assert result["worst"] == min(accuracy.values())
    wilson = stats.binomtest(round(30 * accuracy["red"]), 30).proportion_ci(method="wilson")
    assert result["holdout_interval"]["red"] == pytest.approx(list(wilson), abs=1e-6)

    alone = train_tiny(shapes, tmp_path / "alone", "blue")
    assert (tmp_path / "cv/folds/1-blue/model.safetensors").read_bytes() == model_bytes(alone)
    assert afield.load(tmp_path / "cv").sources == list(accuracy)

    again = cli("crossval", shapes, "--out", tmp_path / "cv", *TINY_FLAGS)
    assert again.err.count("is finished already") == 5 and "worst" in again.out


def test_many_domains_are_held_out_in_folds(shapes, tmp_path):
    result = afield.crossval(shapes, tmp_path, folds=2, final=False, progress=False, **TINY)
    assert result.folds == [["blue", "grey"], ["green", "red"]] and result.model is None
    assert len(result.holdout_accuracy) == 4


@pytest.mark.parametrize(
    ("folder", "options", "cause"),
    [("red", {}, "there is only red"), ("", {"folds": 5}, "from 2 to the 4 domains")],
)
def test_what_cannot_be_cross_validated_is_refused(folder, options, cause, shapes, tmp_path):
    with pytest.raises(afield.AfieldError, match=cause):
        afield.crossval(shapes / folder, tmp_path, **TINY, **options)


def test_a_folder_never_mixes_two_cross_validations(shapes, tmp_path):
    data, out = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "cv"
    small = TINY | {"steps": 1, "progress": False}
    afield.crossval(data, out, holdout="grey", **small)
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    for other in ({"holdout": "red", "seed": 1}, {"folds": 2}):
        with pytest.raises(afield.AfieldError, match="overwrite=True"):
            afield.crossval(data, out, final=False, **small | other)
    for fault in ({"backbone": "vit_mikro"}, {"weights": out}):
        with pytest.raises(afield.AfieldError, match=r"vit_micro|would be lost"):
            afield.crossval(data, out, overwrite=True, **small | fault)
    shutil.copytree(data / "red", data / "amber")
    with pytest.raises(afield.AfieldError, match="'amber' is new in the data"):
        afield.crossval(data, out, holdout="grey", **small)
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before
    assert (
        train_tiny(data, tmp_path / "next", weights=out, steps=0).summary["pretraining"] != "none"
    )

    with interrupted_at(0):
        afield.crossval(data, out, holdout="red", final=False, overwrite=True, **small)
    afield.crossval(data, out, holdout="red", final=False, **small)
    assert [path.name for path in out.glob("folds/*")] == ["5-red"]
    with pytest.raises(afield.AfieldError, match="no final model"):
        afield.load(out)
