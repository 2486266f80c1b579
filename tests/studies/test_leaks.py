import csv

import numpy as np
import pandas
import pytest
from data.test_similarity import photo
from PIL import Image
from support import TINY

import afield
from afield.data.similarity import near_duplicates

QUICK = TINY | {"steps": 0, "progress": False}


@pytest.fixture(scope="module")
def thrice(tmp_path_factory):
    """Twenty photos under arbitrary labels, each saved at three JPEG qualities."""
    root = tmp_path_factory.mktemp("thrice")
    for number in range(20):
        (folder := root / "ab"[number % 2]).mkdir(exist_ok=True)
        for copy, quality in enumerate((75, 85, 95)):
            photo(number).save(folder / f"{3 * number + copy}.jpg", quality=quality)
    return root


def test_kfold_keeps_copies_together_and_decodes_them_once(thrice, tmp_path, monkeypatch):
    decoded, thumbnail = [], near_duplicates.thumbnail
    monkeypatch.setattr(near_duplicates, "thumbnail", lambda x: decoded.append(1) or thumbnail(x))
    result = afield.crossval(thrice, tmp_path, kfold=2, **QUICK)
    with (tmp_path / "images.csv").open() as file:
        rows = [(row["path"].rpartition("/")[2][:-4], row["fold"]) for row in csv.DictReader(file)]
    assert len(rows) == len(decoded) == 60
    assert len({(int(number) // 3, fold) for number, fold in rows}) == 20
    assert result.scores["groups"]["all folds"] == 20


def site(root, seeds, tint=(0, 0, 0)):
    """A table of JPEG files. Patients are numbered from 0, and have two images each."""
    root.mkdir()
    rows = []
    for row, seed in enumerate(seeds):
        pixels = np.asarray(photo(seed, 300)) // 2 + np.array(tint, np.uint8)
        Image.fromarray(pixels).save(root / f"{seed}.jpg")
        rows.append((str(root / f"{seed}.jpg"), "ab"[row // 2 % 2], row // 2))
    return pandas.DataFrame(rows, columns=["path", "label", "patient"])


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    root = tmp_path_factory.mktemp("clinic")
    table = site(root / "images", range(100, 180))
    return afield.train(table, out=root / "run", **QUICK), table


def seen(model, data):
    found = afield.evaluate(model, data, progress=False).seen or {}
    return sum(each["images"] for each in found.values())


def test_evaluate_knows_the_training_images_in_any_form(clinic, tmp_path):
    run, table = clinic
    images, labels = [Image.open(path) for path in table.path], list(table.label)
    saved = [tmp_path / f"{number}.jpg" for number in range(len(images))]
    for image, path in zip(images, saved, strict=True):
        image.resize((210, 170)).save(path, quality=60)
    for form in images, list(map(np.asarray, images)), saved:
        assert seen(run, (form, labels)) == 80
    afield.export(run, tmp_path / "model.onnx")
    assert seen(tmp_path / "model.onnx", (saved, labels)) == 80


def test_its_patients_count_but_not_those_of_another_site_with_their_numbers(clinic, tmp_path):
    more = site(tmp_path / "more", range(200, 280))
    assert seen(clinic[0], more) == 80
    assert seen(clinic[0], more.assign(patient=more.patient + 40)) == 0
    assert seen(clinic[0], site(tmp_path / "other", range(300, 380), (120, 0, 60))) == 0


def test_a_cropped_copy_in_the_held_out_domain_is_reported(tmp_path):
    for number in range(24):
        (folder := tmp_path / "data" / "st"[number // 12] / "ab"[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        photo(number).save(folder / f"{number}.png")
    for number in range(0, 12, 2):
        photo(number).crop((4, 0, 96, 90)).save(tmp_path / f"data/t/a/crop{number}.png")
    run = afield.train(tmp_path / "data", "t", tmp_path / "run", **QUICK)
    (leak,) = (each for each in run.summary["problems"] if each["kind"] == "near_duplicate_leak")
    assert "of the 18 held-out images of 't'" in leak["message"] and "crop" in leak["path"]


def test_train_and_evaluate_agree_on_a_held_out_domain_with_copies(thrice, clinic, tmp_path):
    paths = sorted(thrice.rglob("*.jpg"))
    held = {"path": map(str, paths), "label": [path.parent.name for path in paths], "domain": "t"}
    table = pandas.concat([clinic[1][["path", "label"]].assign(domain="s"), pandas.DataFrame(held)])
    run = afield.train(table, "t", tmp_path, **QUICK)
    found = afield.evaluate(run, table, domain="t", progress=False)
    assert found.accuracy == run.holdout_accuracy and not found.seen
    assert found.groups == run.summary["holdout_groups"] == {"t": 20}
    assert list(found.interval["t"]["accuracy"]) == run.summary["holdout_interval"]["t"]["accuracy"]
