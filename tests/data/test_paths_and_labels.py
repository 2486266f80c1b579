"""Manifests whose paths or labels need work: ids, prefixes, exports, one-hot, renaming."""

import json
from pathlib import Path

import pandas
import pytest
from data.making import catalogue_of, counts_of, kinds_of, make_tree, noise, rows_of, write

from afield.data.names import match_domains
from afield.data.open import absolute_location, open_images
from afield.data.settings import DataSettings
from afield.errors import AfieldError
from afield.runs.inputs import choose_domains
from afield.runs.settings import DomainSettings

FILES = ["media/up/1/a b.png", "media/up/2/007.JPG"]


@pytest.fixture
def root(tmp_path):
    return make_tree(tmp_path, [*FILES, "masks/007.png"])


def read(root, *lines, name="m.csv", **settings):
    return catalogue_of(write(root / name, "\n".join(lines)), **settings)


def labels_of(catalogue):
    return {key: row[0] for key, row in rows_of(catalogue).items()}


@pytest.mark.parametrize(
    "typed",
    [
        ("a b", "007"),
        ("a b.png", "007.jpg"),
        ("1/a b", "up/2/007"),
        ("/srv/x/media/up/1/a b.png", "C:\\Users\\me\\up\\2\\007.JPG"),
        ("https://example.org/1/a%20b.png?token=1", "s3://bucket/007.JPG"),
        ("/data/local-files/?d=up/1/a%20b.png", "/data/upload/5/0badcafe-007.JPG"),
    ],
)
def test_a_path_is_the_one_file_that_fits(root, typed):
    catalogue = read(root, "image_id,label", f"{typed[0]},x", f"{typed[1]},y", domain_column="-")
    assert labels_of(catalogue) == dict(zip(FILES, "xy", strict=True))
    assert kinds_of(catalogue) == ["relocated"] * typed[0].startswith("/srv")


def test_a_file_is_never_guessed(root):
    make_tree(root, ["old/007.png"])
    lines = "id,label", "a b,x", "007,y"
    with pytest.raises(AfieldError, match=r"row 3: '007' fits several files.*data\.exclude"):
        read(root, *lines)
    assert list(rows_of(read(root, *lines, exclude=("old",)))) == FILES
    # A missing file does not become its namesake in another folder.
    kept = read(root, "path,label", f"{FILES[0]},x", "media/up/3/007.JPG,y")
    assert list(rows_of(kept)) == [FILES[0], "media/up/3/007.JPG"]


@pytest.mark.parametrize("namesake", ["B/1.png", "1.png", "B/A/1.png"])
def test_another_folders_file_is_not_taken_for_a_missing_one(tmp_path, namesake):
    root = make_tree(tmp_path / "p", [namesake])
    siblings = ["A/1.png", "/elsewhere/p/A/1.png"] * (namesake == "B/1.png")
    for typed in (f"{root}/A/1.png", *siblings):
        table = write(root / "m.csv", f"path,label\n{typed},x")
        for opened in (catalogue_of, lambda data: open_images(data, DataSettings())):
            with pytest.raises(
                AfieldError, match=r"row 2: there is no .*another folder.*data.root"
            ):
                opened(table)
        assert "relocated" in kinds_of(catalogue_of(table, root=str(root)))


def test_a_folder_that_moved_whole_is_found(tmp_path, caplog):
    root = make_tree(tmp_path / "p", ["A/1.png"])
    found = read(root, "path,label", "/elsewhere/p/A/1.png,x", domain_column="-")
    assert (found.key(0), found.problems) == ("A/1.png", ())
    open_images(write(root / "m.csv", "path\n/elsewhere/q/A/1.png"), DataSettings())
    assert "is read in its place" in caplog.text


@pytest.mark.parametrize("name", ["a\nb.png", "a\\b.png", "a\rb.png"])
def test_a_listed_name_may_have_any_character(tmp_path, name):
    make_tree(tmp_path, [name])
    assert read(tmp_path, "path,label", f'"{name}",x').key(0) == name


@pytest.mark.parametrize(
    ("lines", "settings"),
    [
        ([",Site No,n,dx", "0,2,7.0,y"], {"path_template": "media/up/{site no}/{n:03}.JPG"}),
        (["q,y,2,007"], {"path_template": "media/up/{3}/{4}", "label_column": "2"}),
        (["5,y,007"], {"path_column": "3", "label_column": "2"}),
        (["5 y 007.JPG"], {"path_column": "3", "label_column": "2"}),
        (["id,breed", "007,y"], {"path_column": "1", "label_column": "2"}),
        (["007.JPG,5,y"], {"label_column": "3"}),
        (["007.JPG\ty\t0\t0\t31\t31"], {}),
        (["Bild,label", "007.JPG,y"], {}),
    ],
)
def test_templates_and_positions(root, lines, settings):
    assert labels_of(read(root, *lines, **settings)) == {FILES[1]: "y"}


def test_several_manifests_are_domains_or_parts(root, monkeypatch):
    for name in ("site_a", "site_b", "lists/york_train", "lists/york_val", "lists/bath_train"):
        write(root / f"{name}.csv", f"path,label\n{FILES[0]},x")
    monkeypatch.chdir(root)
    for data in ("site_a.csv,site_b.csv", "site*.csv", [Path("site_a.csv"), "site_b.csv"]):
        assert catalogue_of(data).domains == ("site_a", "site_b")
    catalogue = catalogue_of(absolute_location("lists/*.csv"))
    assert (catalogue.domains, catalogue.parts.tolist()) == (("bath", "york"), [1, 1, 2])
    assert Path(catalogue.name(0)).samefile(FILES[0])
    assert len(catalogue_of("lists/york*").domains) == 1


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "json"])
def test_one_hot_columns(root, suffix):
    frame = pandas.DataFrame(
        {"image": ["a b", "007"], "age": [3, 1], "camera": [1.0, 0.0], "NV": [0, 1], "UNK": False}
    )
    write_as = getattr(frame, f"to_{'excel' if suffix == 'xlsx' else suffix}")
    write_as(root / f"m.{suffix}", **({"orient": "records"} if suffix == "json" else {}))
    assert labels_of(catalogue_of(root / f"m.{suffix}")) == dict(
        zip(FILES, ["camera", "NV"], strict=True)
    )


def test_a_wrong_cell_among_one_hot_columns_is_named(root):
    with pytest.raises(AfieldError, match="row 14: 'b' is '#N/A'"):
        read(root, "path,a,b,c", *["007,1,0,0", "007,0,1,0", "007,0,0,1"] * 4, "007,1,#N/A,0")


def test_unrelated_flags_are_not_one_hot(root):
    flags = "1,1,i", "0,0,ii", "1,0,iii", "0,1,i"
    lines = "path,male,smoker,stage", *(f"007,{each}" for each in flags)
    with pytest.raises(AfieldError, match=r"It could be 'male' \(0, 1\), 'smoker'"):
        read(root, *lines)
    catalogue = read(root, *lines, label_column="male,smoker", blank_label="none")
    assert catalogue.classes == ("male", "none", "smoker")


def task(image, *annotations):
    def result(labels):
        return [{"from_name": "kind", "type": "choices", "value": {"choices": labels}}]

    done = [{"result": result(labels), **more} for labels, more in annotations]
    return {"data": {"image": image}, "annotations": done}


EXPORTS = {
    "label studio": [
        task("a b.png", (["z"], {}), (["x"], {}), (["z"], {"was_cancelled": True})),
        task("007.JPG", (["y"], {"ground_truth": True}), (["z"], {})),
        task("new.png"),
    ],
    "fiftyone": {"classes": ["y", "x"], "labels": {"a b": 1, "007": {"label": 0}, "new": None}},
    "fiftyone samples": {
        "samples": [
            {"filepath": "/home/a b.png", "ground_truth": {"label": "x"}},
            {"filepath": "/home/007.JPG", "ground_truth": {"label": "y"}},
            {"filepath": "/home/new.png"},
        ]
    },
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_exports_leave_out_what_is_not_labelled(root, export):
    catalogue = catalogue_of(write(root / "e.json", json.dumps(export, indent=1).encode("utf-16")))
    assert labels_of(catalogue) == dict(zip(FILES, "xy", strict=True))
    assert kinds_of(catalogue) == ["relocated"] * ("samples" in export) + ["unlabelled"]


def test_an_incomplete_export_is_named(root):
    export = {
        "images": [{"id": 1}],
        "categories": [],
        "annotations": [{"image_id": 1, "category_id": 4}],
    }
    with pytest.raises(AfieldError, match=r"e\.json looks like a COCO file, but is incomplete"):
        read(root, json.dumps(export), name="e.json")


def classes(root, labels, **settings):
    lines = (f'{FILES[0]},"{label}"' for label in labels)
    catalogue = read(root, "path,label", *lines, domain_column="-", **settings)
    return counts_of(catalogue)["m"], kinds_of(catalogue)


def test_classes_are_filled_renamed_merged_and_dropped(root):
    labels = ["1.0", "0.0", "-1.0", "", "Mel"]
    with pytest.raises(AfieldError, match=r"row 5: the label is empty.*data\.blank_label=skip"):
        classes(root, labels)
    assert classes(root, labels, blank_label="skip", drop=("-1", "mel")) == (
        {"0.0": 1, "1.0": 1},
        [],
    )
    assert classes(root, labels[:4], blank_label="0", rename=("-1=1",)) == (
        {"0.0": 2, "1.0": 2},
        [],
    )
    renames = ("1=ill", "mel=ill", "0=well", "nv=well")
    counts, kinds = classes(root, labels, blank_label="0", rename=renames, drop=("-1",))
    assert (counts, kinds) == ({"ill": 2, "well": 2}, ["unknown_class"])


@pytest.mark.parametrize(
    "both", ["a|b", "a; b", "b,a", "a b", "['a', 'b']", '{""choices"":[""a"",""b""]}']
)
def test_several_labels_in_a_cell(root, both):
    assert classes(root, ["a", "b", "c", both])[1] == ["several_labels"]
    assert classes(root, ["a", "b", "c", both], positive="A") == ({"a": 2, "not a": 2}, [])
    with pytest.raises(AfieldError, match="Unknown class 'd'"):
        classes(root, ["a", both], positive="d")


def test_commas_and_spaces_in_names_are_no_lists(root):
    assert classes(root, ["tench, Tinca tinca", "red fox", "fox", "NA"])[1] == []


@pytest.mark.parametrize("value", ["#N/A", "#REF!", "#DIV/0!", "#NV", "nan"])
def test_a_spreadsheets_error_value_is_reported(root, value):
    assert classes(root, ["a", value])[1] == ["placeholder"]
    assert classes(root, ["a", value], drop=(value,)) == ({"a": 1}, [])


def test_domains_1_and_1_0_are_one(root):
    catalogue = read(
        root, "path,label,site", *(f"007,x,{d}" for d in ("1.0", "1.0", "1", "1.5", "10"))
    )
    assert counts_of(catalogue) == {"1": {"x": 3}, "1.5": {"x": 1}, "10": {"x": 1}}
    assert match_domains(["1.0"], catalogue.domains) == ["1"]


def test_blank_domains(root):
    lines = "path,label,location", "007,x,", "007,x,a", "007,x,b"
    assert (read(root, *lines).domains, kinds_of(read(root, *lines))) == (
        ("m",),
        ["ignored_column"],
    )
    assert read(root, *lines, blank_domain="skip").domains == ("a", "b")
    assert read(root, *lines, blank_domain="other").domains == ("a", "b", "other")


def test_dataset_names_the_domains_only_in_a_table_of_ids(root):
    assert read(root, "id,label,dataset", "007,x,a", "007,x,b").domains == ("a", "b")
    assert read(root, "id,label,dataset", "007,x,train", "007,x,test").domains == ("m",)
    assert read(root, "path,label,dataset", f"{FILES[0]},x,a", f"{FILES[0]},x,b").domains == ("m",)


def test_a_domain_that_the_split_never_trains_on_is_held_out(root):
    rows = "007,x,a,train", "007,y,a,id_val", "007,x,b,val", "007,x,c,test"
    catalogue = read(root, "path,label,domain,split", *rows)
    assert choose_domains(catalogue, DomainSettings()) == (["a"], ["b", "c"])
    assert choose_domains(catalogue, DomainSettings(holdout=("c",))) == (["a"], ["c"])


@pytest.mark.parametrize(
    "content", ["a b.png\n007.JPG", "path\na b.png\n007.JPG", "id;note\na b;\n007;", "id\n007\n007"]
)
def test_rows_need_no_labels(root, content):
    found = open_images(write(root / "m.csv", content), DataSettings())
    assert (found.label_ids.tolist(), found.name(1)) == ([-1, -1], str(root / FILES[1]))
    assert list(found.row(1)) == list(found.row(0)) and "007" in next(iter(found.row(1).values()))


def test_unlabelled_images_keep_their_order_groups_and_columns(root):
    lines = f"file,label,site,split,patient\n{FILES[1]},,,odd,P2\n{FILES[0]},x,a,,p1"
    table, pixels = write(root / "m.csv", lines), noise(0)
    found = open_images([table, pixels, root / "masks"], DataSettings())
    names = [str(root / FILES[1]), str(root / FILES[0]), "data[2]", str(root / "masks/007.png")]
    assert [found.name(i) for i in range(4)] == names and found.source(2) is pixels
    assert [found.group(i) for i in range(4)] == ["p2", "p1", "", ""]
    assert (found.row(0)["split"], found.row(3)) == ("odd", None)
    assert (found.group_kind, found.group_source) == ("column", "the column 'patient'")
    frame = pandas.read_csv(table).set_axis([7, 3])
    from_frame = open_images(frame, DataSettings(root=str(root)))
    assert from_frame.groups.tolist() == found.groups[:2].tolist() and from_frame.row(1).index == 3


def test_rows_with_a_blank_label_are_known_as_skipped(root):
    skipped = (str(root / FILES[1]),)
    assert read(root, "id,label", "a b,x", "007,", blank_label="skip").skipped == skipped
    assert read(root, "id,label", "a b,x", "007,", blank_label="y").skipped == ()
    export = write(root / "e.json", json.dumps({"labels": {"a b": "x", "007": None}}))
    assert catalogue_of(export).skipped == skipped


@pytest.mark.parametrize(
    "wrong",
    [
        {"rename": ("a",)},
        {"split_names": ("0=fit",)},
        {"path_template": "{a"},
        {"path_template": "{a:>999999999}"},
        {"name_pattern": "("},
        {"name_pattern": "cat"},
    ],
)
def test_wrong_settings_are_named(wrong):
    with pytest.raises(AfieldError, match=f"data.{next(iter(wrong))}"):
        DataSettings(**wrong)
