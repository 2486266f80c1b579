"""Manifests and DataFrames in, and tables of predictions out."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas
import pytest
from PIL import Image

import afield
from afield.data.readers.unlabelled import list_images
from afield.views import prediction_files


@pytest.fixture
def site(shapes, tmp_path, monkeypatch):
    """A manifest in a folder of its own. Its third file is missing."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes / "red", "site")
    Path("site/list.csv").write_text(
        "File,Label,note,note,id\n"
        "dot/0.png,dot,=1+1,a,007\nbar/0.png,,#N/A,b,8\ngone.png,box,,c,9\nbox/0.png,box,é,d,10\n"
    )
    return Path("site/list.csv")


def test_a_manifests_columns_come_through_in_line(cli, trained, site):
    result = cli("predict", trained.path, site, "site/box/1.png", "--probabilities")
    rows = list(csv.DictReader(io.StringIO(result.out)))
    shares = ["probability_bar", "probability_box", "probability_dot"]
    carried = ["File", "given_Label", "note", "note_4", "id"]
    assert list(rows[0]) == ["path", "label", "confidence", *shares, *carried]
    assert [(row["label"], row["given_Label"], row["id"], row["note"]) for row in rows] == [
        ("dot", "dot", "007", "'=1+1"),
        ("bar", "", "8", "#N/A"),
        ("box", "box", "10", "é"),
        ("box", "", "", ""),
    ]
    assert all(row["confidence"] == row[f"probability_{row['label']}"] for row in rows)
    assert all(Path(row["path"]).is_file() for row in rows) and "gone.png" in result.err
    assert [each.image for each in list_images(site)][:2] == [
        Path("site/dot/0.png"),
        Path("site/bar/0.png"),
    ]


def test_settings_say_how_to_read_the_manifest(cli, trained, site):
    site.write_text("before,after\nbar/0.png,dot/0.png\n")
    assert "data.path_column" in cli("predict", trained.path, site).err
    (row,) = cli("predict", trained.path, site, "--set", "data.path_column=after", "--json").json
    assert (row["label"], row["before"]) == ("dot", "bar/0.png")


def test_a_table_that_a_wildcard_brought_in_is_no_manifest(cli, trained, site):
    result = cli("predict", trained.path, *Path("site").iterdir(), "--json")
    assert len(result.json) == 30 and "list.csv" in result.err


READERS = {
    "xlsx": lambda path: pandas.read_excel(path, dtype={"id": str}, keep_default_na=False),
    "parquet": pandas.read_parquet,
    "json": lambda path: pandas.DataFrame(json.loads(path.read_text())),
    "jsonl": lambda path: pandas.DataFrame(map(json.loads, path.read_text().splitlines())),
}


@pytest.mark.parametrize("suffix", READERS)
def test_the_output_is_of_the_format_that_it_is_named_for(suffix, cli, trained, site):
    path = Path(f"out.{suffix}")
    for _ in range(2):  # Earlier predictions may be replaced.
        expected = cli("predict", trained.path, site, "--output", path, "--novelty", "--json").json
    found = READERS[suffix](path).to_dict("records")
    assert found == [pytest.approx(row) for row in expected]
    assert (found[0]["note"], found[0]["id"], found[1]["note"]) == ("=1+1", "007", "#N/A")


def test_a_workbook_takes_odd_names_and_any_number_of_rows(cli, trained, site, monkeypatch):
    monkeypatch.setattr(prediction_files, "_SHEET_ROWS", 8)
    shutil.copy("site/dot/0.png", os.fsdecode(b"site/dot/\x01\xff.png"))
    assert cli("predict", trained.path, "site/dot", "--output", "out.xlsx").code == 0
    assert [len([*sheet.values]) for sheet in openpyxl.load_workbook("out.xlsx")] == [9, 4]
    assert cli("predict", trained.path, "site/dot", "--output", "out.parquet").code == 0
    assert len(pandas.read_parquet("out.parquet")) == 11


def test_nothing_but_earlier_predictions_is_replaced(cli, trained, site):
    labels = pandas.DataFrame({"id": ["0"], "label": ["dot"]})
    labels.to_excel("labels.xlsx")
    labels.to_parquet("labels.parquet")
    for name in ("labels.xlsx", "labels.parquet", site):
        before = Path(name).read_bytes()
        assert "was edited, or" in cli("predict", trained.path, "site/dot", "--output", name).err
        assert Path(name).read_bytes() == before
    assert "is an input" in cli("predict", trained.path, site, "--output", site).err
    assert "must end in" in cli("predict", trained.path, site, "--output", "out.xls").err


def test_an_unfinished_output_has_no_name_that_a_kill_could_leave(trained, site, tmp_path):
    (folder := tmp_path / "out").mkdir()

    def watched():
        for each in afield.load(trained).stream("site/dot"):
            yield each
            assert not list(folder.iterdir())

    output = prediction_files.predictions_file(folder / "a.csv", [], False)
    prediction_files.write_predictions(output, watched(), prediction_files.RowFormat())
    assert [each.name for each in folder.iterdir()] == ["a.csv"]


def test_a_dataframe_and_its_columns_keep_their_index(trained, site):
    paths = [f"site/{name}/0.png" for name in ("dot", "bar", "box")]
    frame = pandas.DataFrame({"file": paths, "label": ["x", "y", "z"], "age": [1, 2, 3]}, [7, 3, 5])
    model, expected = afield.load(trained), {7: "dot", 3: "bar", 5: "box"}
    whole = model.predict(frame).to_pandas()
    assert whole["label"].to_dict() == expected and whole["age"].tolist() == [1, 2, 3]
    assert whole["given_label"].tolist() == ["x", "y", "z"]
    np.testing.assert_allclose(whole.filter(like="probability_").sum(axis=1), 1)
    assert model.predict(frame["file"]).to_pandas()["label"].to_dict() == expected
    assert [each.label for each in model.predict(frame["file"].to_numpy())] == [*expected.values()]

    pictures = pandas.DataFrame({"image": frame["file"].map(Image.open)})
    assert model.predict(pictures).to_pandas()["label"].to_dict() == expected
    frame.loc[3, "file"] = None
    assert afield.predict(trained, frame["file"]).to_pandas().index.tolist() == [7, 5]
    with pytest.raises(afield.AfieldError, match="Pass that column alone"):
        model.predict(frame[["label", "age"]])


def test_a_notebook_shows_text_as_text(trained, site):
    shutil.copy("site/dot/0.png", "<b>.png")
    page = afield.load(trained).predict(["<b>.png"])._repr_html_()
    assert "<td>&lt;b&gt;.png</td><td>dot</td>" in page
