"""`check --deep` and the files that `check` writes."""

import io
import shutil

import numpy as np
import pytest
from data.making import catalogue_of, grid, make_tree, rows_of, split_of, write
from PIL import Image

from afield.audit import labels as probe
from afield.audit.check import check
from afield.audit.shortcuts import find_shortcut
from afield.data.similarity import near_duplicates
from afield.errors import AfieldError

TINY = ["--backbone", "vit_micro", "--image-size", "16"]


def scene(seed):
    """A smooth random picture."""
    coarse = np.random.default_rng(seed).integers(0, 256, (10, 10, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((96, 96), Image.Resampling.BICUBIC)


def recompressed(image):
    image.save(buffer := io.BytesIO(), "JPEG", quality=40)
    return Image.open(buffer)


ALTERED = [lambda x: x.resize((50, 60)), recompressed, lambda x: x.crop((6, 0, 94, 89))]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The first three images of domain a have copies in b. Class `<i>` is always larger."""
    root = tmp_path_factory.mktemp("planted")
    for number, path in enumerate(grid("ab", ["cat", "<i>"], 12)):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        scene(number).resize((128, 128) if "<i>" in path else (96, 96)).save(root / path)
    for number, alter in enumerate(ALTERED):
        alter(scene(number)).save(root / f"b/cat/copy{number}.png")
    return root


def test_copies_and_a_shortcut_are_found_and_shown(planted, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    problems = cli("check", planted, "--deep", "--json", *TINY).json["problems"]
    copies = {
        p["path"]: (p["other"], p["across"]) for p in problems if p["kind"] == "near_duplicate"
    }
    assert copies == {
        str(planted / f"b/cat/copy{i}.png"): (str(planted / f"a/cat/0{i}.png"), ["domain"])
        for i in range(3)
    }
    assert [p["cue"] for p in problems if p["kind"] == "shortcut"] == ["size"]
    page = (tmp_path / "afield-check.html").read_text()
    assert page.count("<img") >= 14 and "&lt;i&gt;" in page and "<i>" not in page
    assert cli("check", planted, "--deep", *TINY).code == 0  # Its own page may be replaced.


def test_identical_files_under_two_labels_are_shown(planted, cli, tmp_path):
    data = shutil.copytree(planted / "a", tmp_path / "data")
    shutil.copy(data / "cat/05.png", data / "<i>/twin.png")
    assert cli("check", data, "--deep", "--page", tmp_path / "page.html", *TINY).code == 0
    section = (tmp_path / "page.html").read_text().split("<h2>")[1]
    assert section.startswith("Identical files under different labels: 1")
    assert section.count("<img") == 2 and "cat/05.png" in section and "twin.png" in section


def test_data_that_cannot_be_used_is_not_called_free_of_problems(planted, cli, tmp_path):
    shutil.copytree(planted / "a/cat", tmp_path / "site/cat")
    (tmp_path / "site/cat/00.png").write_text("broken")
    outcome = cli("check", tmp_path / "site")
    assert outcome.code == 2 and "cannot be trained on" in outcome.out


def test_a_split_keeps_copies_together(planted):
    def parted(**settings):
        splits = (split_of(planted, seed=seed, validation=0.5, **settings) for seed in range(3))
        return sum(
            (f"a/cat/0{i}.png" in split["train"]["a"])
            != (f"b/cat/copy{i}.png" in split["train"]["b"])
            for split in splits
            for i in range(3)
        )

    assert parted() == 0 < parted(group_near_duplicates=False)


def test_clustered_search_finds_the_neighbours_that_all_pairs_would(monkeypatch):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(600, 16))
    rows = np.vstack([rows, rows + 0.05 * rng.normal(size=rows.shape)])
    twins = [[i, i + 600] for i in range(600)]
    assert near_duplicates.neighbour_pairs(rows, 1).tolist() == twins
    monkeypatch.setattr(near_duplicates, "_EXACT_UP_TO", 100)
    assert near_duplicates.neighbour_pairs(rows, 1).tolist() == twins


def clusters(count=300):
    rng, labels = np.random.default_rng(0), np.arange(count) % 3
    return (3 * np.eye(12)[labels] + 0.5 * rng.normal(size=(count, 12))).astype(np.float32), labels


def test_wrong_labels_are_found_with_their_class():
    features, truth = clusters()
    labels, everyone = truth.copy(), np.arange(300)
    assert probe.suspect_labels(features, labels, 0 * labels, everyone) == []
    labels[:10] = (truth[:10] + 1) % 3
    found = probe.suspect_labels(features, labels, 0 * labels, everyone)
    assert {s.position: s.suggested for s in found} == dict(enumerate(truth[:10]))
    assert [s.probability for s in found] == sorted((s.probability for s in found), reverse=True)
    assert probe.suspect_labels(features, truth, truth, everyone) == []  # A class per domain.


def test_copies_do_not_vouch_for_each_other():
    rng, truth = np.random.default_rng(0), np.arange(60) % 2
    features = rng.normal(size=(60, 200)) + 12 * np.eye(200)[truth]
    rows = np.r_[np.arange(60), [0] * 4]
    labels = np.where(rows == 0, 1, truth[rows])
    found = probe.suspect_labels(features[rows], labels, 0 * rows, rows)
    assert sorted(each.position for each in found) == [0, 60, 61, 62, 63]


def test_a_shortcut_names_the_class_that_it_gives_away():
    labels, cue = np.arange(200) % 4, np.random.default_rng(0).normal(size=(200, 1))
    assert find_shortcut(cue, labels, np.arange(200)) is None
    assert find_shortcut(cue + 9 * (labels == 2)[:, None], labels, np.arange(200)).classes == [2]


def test_the_reading_is_written_as_a_manifest_and_a_sheet(tmp_path):
    root = make_tree(tmp_path / "data", [f"images/{number}.png" for number in range(4)])
    rows = "id,dx,patient,split\n0,a,p,train\n1,b,p,train\n2,c,q,val\n3,d,,"
    write(root / "labels.csv", rows)
    outputs = {"manifest": root / "read.csv", "sheet": tmp_path / "sheet.png"}
    report = check(root, set={"data.rename": {"a": "x, y"}, "data.drop": "d"}, **outputs)
    assert "classes from 'dx'" in report.reading and "dropped" in report.reading
    again = catalogue_of(outputs["manifest"])
    assert rows_of(again) == {
        "images/0.png": ("x, y", "data", 1),
        "images/1.png": ("b", "data", 1),
        "images/2.png": ("c", "data", 2),
    }
    assert len(set(again.groups)) == 2 and Image.open(outputs["sheet"]).height > 3 * 112
    for flag, taken in (("manifest", root / "labels.csv"), ("sheet", root / "images/0.png")):
        with pytest.raises(AfieldError, match="was edited"):
            check(root, **{flag: taken})
    assert (root / "labels.csv").read_text() == rows


def test_the_report_converts_to_pandas_and_html(planted):
    report = check(planted)
    assert report.to_pandas().groupby("domain").images.sum().to_dict() == {"a": 24, "b": 27}
    assert list(report.to_pandas(problems=True)) == ["kind", "path", "message"]
    assert "<td>&lt;i&gt;</td>" in report._repr_html_()
