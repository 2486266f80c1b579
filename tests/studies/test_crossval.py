import csv
import json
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
    exact = stats.binomtest(round(30 * accuracy["red"]), 30).proportion_ci()
    assert result["holdout_interval"]["red"] == pytest.approx(list(exact), abs=0.02)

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
    [("red", {}, "only red.*kfold"), ("", {"folds": 5}, "from 2 to the 4 domains")],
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
        with pytest.raises(afield.AfieldError, match="--overwrite"):
            afield.crossval(data, out, final=False, **small | other)
    for fault in ({"backbone": "vit_mikro"}, {"weights": out}):
        with pytest.raises(afield.AfieldError, match=r"vit_micro|is an input"):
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
    assert all(path.read_bytes() == content for path, content in before.items())
    assert not any(b"image/jpeg" in content for content in before.values())
    afield.crossval(data, out, holdout="red", final=False, **small)
    assert [path.name for path in out.glob("folds/*")] == ["5-red"]
    with pytest.raises(afield.AfieldError, match="no final model"):
        afield.load(out)


def test_kfold_holds_out_whole_groups_of_one_site(cli, shapes, tmp_path, monkeypatch):
    from afield.runs import pipeline

    paths = sorted((shapes / "red").rglob("*.png"))
    lines = [f"{path},{path.parent.name},{int(path.stem) // 2}\n" for path in paths]
    (data := tmp_path / "one.csv").write_text("path,label,patient\n" + "".join(lines))
    seen, fit = [], pipeline.fit

    def spy(prepared, *arguments):
        parts = [*prepared.split.train.values(), *prepared.split.validation.values()]
        seen.append({prepared.screening.catalogue.name(i) for part in parts for i in part})
        return fit(prepared, *arguments)

    monkeypatch.setattr(pipeline, "fit", spy)
    result = afield.crossval(data, tmp_path / "cv", kfold=2, progress=False, **TINY)
    with (tmp_path / "cv/images.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["path"] for row in rows) == list(map(str, paths)) and len(seen[2]) == 30
    assert all(row["path"] not in seen[int(row["fold"]) - 1] for row in rows)
    assert len({(int(row["path"][-5]) // 2, row["fold"]) for row in rows}) == 5
    assert result.scores["groups"]["all folds"] == 5 and len(result.to_pandas()) == 2
    assert list(result.robustness["corrupted"]) == ["blur", "noise", "colour", "scale"]

    arguments = "crossval", data, "--out", tmp_path / "cv", *TINY_FLAGS
    again = cli(*arguments, "--kfold=2")
    assert len(seen) == 3 and "30 in 5 group" in again.out and "blur" in again.out
    for flags, cause in (
        (["--kfold=3"], "other folds"),
        (["--kfold=6"], "the 5 groups"),
        (["--kfold=2", "--adapt"], "Choose one"),
    ):
        assert cause in cli(*arguments, *flags).err


def test_a_collapse_is_told_everywhere_and_two_domains_get_no_interval(cli, shapes, tmp_path):
    data = tmp_path / "data"
    for name in ("red", "grey"):
        shutil.copytree(shapes / name, data / name)
    for number, path in enumerate((data / "grey").rglob("*.png")):  # All alike, to the eye.
        path.write_bytes((shapes / "grey/box/0.png").read_bytes() + bytes(number))
    arguments = "crossval", data, "--out", tmp_path / "cv", "--no-final", *TINY_FLAGS
    said, stored = cli(*arguments, "--robustness").out, tmp_path / "cv/crossval.json"
    for text in (said, stored.read_text(), (tmp_path / "cv/report.html").read_text()):
        assert "On grey its predictions collapse" in text and "blur" in text
    assert json.loads(stored.read_text())["mean_interval"] is None
    stored.write_text('{"format_version": 99}')
    assert "newer afield" in cli(*arguments, "--overwrite").err and "99" in stored.read_text()
