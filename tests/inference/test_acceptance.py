"""`evaluate` as an acceptance test, and as a comparison of models."""

import csv
import datetime
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from support import train_tiny

import afield
from afield.heads import Head


@pytest.fixture
def site(shapes, tmp_path):
    """The held-out domain, with two dots that are labelled as bars."""
    folder = shutil.copytree(shapes / "grey", tmp_path / "site")
    for number in range(2):
        (folder / f"dot/{number}.png").rename(folder / f"bar/dot-{number}.png")
    return folder


@pytest.mark.parametrize(
    ("criterion", "verdict", "status"),
    [
        ("accuracy>=0.5", "pass", 0),
        ("recall:box>=0.95", "too few images", 3),
        ("recall:bar<=0.1", "fail", 1),
    ],
)
def test_the_exit_status_is_the_verdict(criterion, verdict, status, cli, trained, site):
    command = "evaluate", trained.path, site, "--require", "error<=0.9", "--require", criterion
    plain, as_json = cli(*command), cli(*command, "--json")
    assert (plain.code, as_json.code) == (status, status) and f"Result: {verdict}." in plain.out
    assert [each["verdict"] for each in json.loads(as_json.out)["criteria"]] == ["pass", verdict]


def test_the_report_can_be_signed_and_shows_each_cells_mistakes(cli, trained, site, tmp_path):
    out, model_id = tmp_path / "out", afield.load(trained).model_id
    options = "--require", "accuracy>=0.5", "--note", "<b>Leeds", "--out", out
    found = cli("evaluate", trained.path, site, *options, "--json").json
    assert found["model_id"] == model_id == trained.summary.get("model_id", model_id)
    page = (out / "report.html").read_text()
    for text in (model_id, found["data_fingerprint"], str(datetime.date.today()), "float32"):
        assert text in page
    assert "Signature" in page and "&lt;b&gt;Leeds" in page
    (anchor,) = re.findall(r'href="#(\S+)">2</a>', page)
    cell = page[page.index(f'id="{anchor}"') :]
    assert "bar, predicted as dot: 2" in cell and cell.count("data:image/jpeg") == 2
    with (out / "images.csv").open() as file:
        assert {row["model_id"] for row in csv.DictReader(file)} == {model_id}


def test_the_fingerprint_follows_images_and_labels_but_not_names(trained, site):
    def fingerprint(folder):
        return afield.evaluate(trained, folder, progress=False).data_fingerprint

    first, moved = fingerprint(site), site.rename(site.with_name("moved"))
    (moved / "box/0.png").rename(moved / "box/z.png")
    assert fingerprint(moved) == first
    (moved / "box/z.png").rename(moved / "dot/z.png")
    assert fingerprint(moved) != first


def test_training_images_cannot_pass_and_are_not_shown(cli, trained, shapes, tmp_path):
    for file in (shapes / "red").glob("*/*"):
        label = "bar" if file.stem == "0" else file.parent.name
        (target := tmp_path / "new" / label / f"{file.parent.name}{file.stem}.bmp").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.open(file).save(target)
    options = "--require", "accuracy>=0.1", "--out", tmp_path / "out"
    result = cli("evaluate", trained.path, tmp_path / "new", *options)
    assert result.code == 3 and "used to train the model" in result.out
    page = (tmp_path / "out/report.html").read_text()
    assert "predicted as" in page and "data:image/jpeg" not in page


def test_models_are_compared_image_by_image(cli, trained, site, tmp_path):
    model = afield.load(trained)
    # The same classes in another order, and never a dot.
    weight, bias = model.head.weight[::-1], model.head.bias[::-1] - np.array([1e3, 0, 0])
    other = model.derive(Head(weight.copy(), bias), classes=tuple(model.classes[::-1]))
    other.save(file := tmp_path / "other.safetensors")
    found = cli("evaluate", trained.path, file, trained.path, site, "--json").json
    worse, same = (each["domains"].popitem()[1] for each in found["comparison"])
    assert found["comparison"][0]["model_id"] == other.model_id != found["model_id"]

    paths = sorted(site.glob("*/*"))
    ours, theirs = (
        np.array([x.label == path.parent.name for x, path in zip(each.predict(paths), paths)])  # noqa: B905
        for each in (model, other)
    )
    assert (worse["fixed"], worse["broken"]) == (sum(ours & ~theirs), sum(theirs & ~ours))
    assert worse["accuracy"]["gain"] == pytest.approx(ours.mean() - theirs.mean())
    assert worse["by_class"]["dot"]["sensitivity"]["gain"] == 1
    assert same["accuracy"]["gain"] == same["fixed"] == same["broken"] == 0
    assert same["accuracy"]["interval"][0] < 0 < same["accuracy"]["interval"][1]
    said = cli("evaluate", trained.path, file, site, "--out", tmp_path / "out").out
    for text in (said, (tmp_path / "out/report.html").read_text()):
        assert "Compared with other.safetensors" in text and "recall of dot" in text


def test_a_baseline_is_not_compared_on_its_own_training_images(trained, shapes, tmp_path):
    other = train_tiny(shapes, tmp_path, "red", steps=0)
    found = afield.evaluate([trained, other], shapes, domain="grey", progress=False)
    assert found.comparison[0]["domains"] == {}
