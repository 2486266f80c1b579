import csv

import pytest
from data.test_similarity import photo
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
