"""Tools' exports, archives and arrays, in the shapes that the tools write them."""

import io
import json
import tarfile
import zipfile

import numpy as np
import openpyxl
import pandas
import pyarrow
import pytest
from data.making import catalogue_of, encoded, grid, kinds_of, make_tree, noise, rows_of, write
from pyarrow import parquet

import afield
from afield.data.names import Part
from afield.data.open import list_data, open_images
from afield.data.readers import archives, npz
from afield.data.settings import DataSettings
from afield.errors import AfieldError

FILES = ["0.png", "1.png", "2.png"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("AFIELD_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture
def root(tmp_path):
    return make_tree(tmp_path, FILES)


def labels_of(data, **settings):
    return [row[0] for _, row in sorted(rows_of(catalogue_of(data, **settings)).items())]


def exported(root, document):
    return write(root / "export.json", json.dumps(document))


def test_a_json_number_is_an_index_into_fiftyones_classes(root):
    document = {"classes": ["1", "2", "3"], "labels": {"0": 0, "1": 1, "2": {"label": 2}}}
    assert labels_of(exported(root, document)) == ["1", "2", "3"]


@pytest.mark.parametrize("kind", ["classifications", "detections"])
def test_fiftyones_ground_truth_beats_its_predictions(root, kind):
    samples = [
        {"filepath": f, "truth": {kind: [{"label": c}]}, "predictions": {"label": "wrong"}}
        for f, c in zip(FILES, "abc", strict=True)
    ]
    path = exported(root, {"samples": samples})
    assert labels_of(path) == list("abc")
    assert "classes from 'truth'" in list_data(path, DataSettings()).sentence


def test_fiftyones_folder_of_unlabelled_images_is_no_class(tmp_path):
    found = catalogue_of(make_tree(tmp_path, ["a/0.png", "b/1.png", "_unlabeled/2.png"]))
    assert (found.classes, kinds_of(found)) == (("a", "b"), ["unlabelled"])
    assert found.skipped == (str(tmp_path / "_unlabeled/2.png"),)


def task(file, **questions):
    results = [
        {"from_name": name, "type": kind, "value": {kind: [value]}}
        for name, value in questions.items()
        for kind in ["taxonomy" if isinstance(value, list) else "choices"]
    ]
    return {"data": {"image": file, "label": "imported"}, "annotations": [{"result": results}]}


def test_label_studios_annotations_beat_an_imported_label(root):
    assert labels_of(exported(root, [task("0.png", kind="a")])) == ["a"]
    path = exported(root, [task("0.png", kind="a", quality="b")])
    with pytest.raises(AfieldError, match=r"'kind', 'quality' could each be the label"):
        labels_of(path)
    assert labels_of(path, label_column="quality") == ["b"]


def flat(question, **imported):
    """Two annotations of each of two tasks, the newest first, and a task without any."""
    given = [(0, "a"), (0, "old"), (1, "b"), (1, "old"), (2, None)]
    return [
        {"image": FILES[n], **imported, "id": n, **({question: label} if label else {})}
        | {"annotator": 1, "annotation_id": row, "lead_time": 2.5}
        for row, (n, label) in enumerate(given)
    ]


def test_label_studios_flat_exports_give_each_tasks_newest_annotation(root):
    assert labels_of(exported(root, flat("kind", label="imported"))) == ["a", "b"]
    pandas.DataFrame(flat("choice")).to_csv(root / "e.csv", index=False)
    assert labels_of(root / "e.csv") == ["a", "b"]
    pandas.DataFrame(flat("choice")).rename(columns=str.title).to_csv(root / "e.csv", index=False)
    assert labels_of(root / "e.csv") == ["a", "b"]
    assert catalogue_of(root / "e.csv").skipped == (str(root / "2.png"),)
    pandas.DataFrame(flat("choice", label="imported")).to_csv(root / "e.csv", index=False)
    with pytest.raises(AfieldError, match="could each be the label"):
        labels_of(root / "e.csv")


def test_classes_of_one_name_stay_apart(root):
    paths = [["Bird", "Other"], ["Mammal", "Other"], ["Bird", "Owl"]]
    tasks = [task(file, kind=path) for file, path in zip(FILES, paths, strict=True)]
    assert labels_of(exported(root, tasks)) == ["Bird/Other", "Mammal/Other", "Owl"]
    names = [("crane", "bird"), ("crane", "machine"), ("owl", "bird"), ("owl", "unused")]
    coco = {
        "images": [{"id": n, "file_name": file} for n, file in enumerate(FILES)],
        "annotations": [{"image_id": n, "category_id": n} for n in range(3)],
        "categories": [{"id": n, "name": a, "supercategory": b} for n, (a, b) in enumerate(names)],
    }
    assert labels_of(exported(root, coco)) == ["bird/crane", "machine/crane", "owl"]
    coco["categories"][1]["supercategory"] = "bird"
    assert labels_of(exported(root, coco)) == ["crane (0)", "crane (1)", "owl"]


@pytest.mark.parametrize(
    ("name", "classes"),
    [("_classes.csv", "W X Y"), ("_classes.csv", "image label set"), ("m.csv", "W X target")],
)
def test_a_one_hot_class_may_have_any_name(root, name, classes):
    header = ", ".join(["filename", *classes.split()])
    path = write(root / name, f"{header}\n0.png, 1, 0, 0\n1.png, 0, 1, 0\n2.png, 0, 0, 1")
    assert labels_of(path) == classes.split()


def test_a_workbooks_cells_are_read_as_they_show(root):
    book = openpyxl.Workbook()
    rows = [("0.png", "cat_x000D_", "p0"), ("1.png", "#N/A", None), ("2.png", "=B2", "=C2")]
    for row in [("path", "label", "patient"), *rows, (None, "#N/A")]:
        book.active.append(row)
    book.active.merge_cells("C2:C3")
    book.save(path := root / "m.xlsx")
    assert labels_of(path, blank_label="healthy") == ["cat", "#N/A", "#FORMULA!"]
    found = catalogue_of(path, domain_column="-")
    assert {found.key(i): found.group(i) for i in range(3)} == dict(
        zip(FILES, ["p0", "p0", ""], strict=True)
    )
    assert kinds_of(found) == ["blank_groups", "placeholder"]


def test_parquet_has_hugging_faces_class_names(root):
    features = {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table({"path": FILES, "label": [1, 0, -1]}, metadata=metadata)
    parquet.write_table(table, root / "m.parquet")
    assert labels_of(root / "m.parquet") == ["dog", "cat"]


def test_hugging_face_images_inside_a_zip(tmp_path):
    datasets = pytest.importorskip("datasets")
    path = packed(tmp_path / "x.zip", {"a.png": encoded(noise(0))})
    data = datasets.Dataset.from_dict({"image": [f"zip://a.png::{path}"], "label": ["a"]})
    source = catalogue_of(data.cast_column("image", datasets.Image())).source(0)
    assert afield.read_image(source).tobytes() == noise(0).tobytes()


def test_eval_is_a_test_split(tmp_path):
    found = catalogue_of(make_tree(tmp_path, grid(["train", "eval"], "ab", 1)))
    assert (len(found.domains), sorted(found.parts)) == (1, [Part.TRAIN] * 2 + [Part.TEST] * 2)


def test_cvats_subsets_may_repeat_a_name(tmp_path):
    make_tree(tmp_path, ["images/Train/0.png", "images/Test/0.png", "images/Test/1.png"])
    text = """<?xml version="1.0" encoding="utf-8"?><annotations><version>1.1</version>
      <meta><project><labels><label><name>é</name></label></labels></project></meta>
      <image name="0.png" subset="Train"><box label="x"/><tag label="é"/></image>
      <image name="0.png" subset="Test"><tag label="b"/></image>
      <image name="1.png" subset="Test"></image></annotations>"""
    write(tmp_path / "annotations.xml", text)
    rows = {key: (row[0], row[2]) for key, row in rows_of(catalogue_of(tmp_path)).items()}
    assert rows == {"images/Train/0.png": ("é", Part.TRAIN), "images/Test/0.png": ("b", Part.TEST)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", "<annotations><track/></annotations>", "CVAT's XML for video"),
        ("a.xml", "<annotation><object/></annotation>", "Pascal VOC's XML"),
        ("a.xml", "<annotations><image", "not valid XML"),
        ("a.xml", '<?xml version="1.0"?><!DOCTYPE a [<!ENTITY b "c">]><a/>', "entities"),
        ("a.nii.gz", "x", "NIfTI"),
        ("a.pkl", "x", "pickles"),
        ("a.npz", "x", "Cannot read"),
    ],
)
def test_a_refusal_names_the_format(tmp_path, name, content, message):
    with pytest.raises(AfieldError, match=message):
        catalogue_of(write(tmp_path / name, content))


def test_a_folder_of_another_format_is_refused_by_name(tmp_path, caplog):
    write(tmp_path / "a/0.nii.gz", "x")
    with pytest.raises(AfieldError, match=r"a/0.nii.gz, but afield does not read NIfTI"):
        catalogue_of(tmp_path)
    assert not len(open_images(tmp_path, DataSettings())) and "NIfTI" in caplog.text


@pytest.mark.parametrize(
    "files", [["labels.mat"], ["list.xls"], ["annotations.xml"], ["boxes/0.xml", "boxes/1.xml"]]
)
def test_a_label_file_that_is_not_read_is_named(tmp_path, files):
    make_tree(tmp_path, ["morning/0.png", "evening/1.png"])
    for file in files:
        write(tmp_path / file, "<?xml version='1.0'?><other/>")
    messages = [problem.message for problem in catalogue_of(tmp_path).problems]
    assert any(files[0] in each and "are taken for the classes" in each for each in messages)


@pytest.mark.parametrize(
    "name,content",
    [
        ("via.json", '{"_via_img_metadata": {"x": {"filename": "shot0.png"}}}'),
        ("dataset.xml", "<dataset><image file='morning/shot0.png'/></dataset>"),
        ("output.manifest", '{"source-ref": "shot1.png", "job": 1}'),
        ("gt.yaml", "shot0: cat"),
        ("y.npy", ""),
    ],
)
def test_a_label_file_of_any_name_is_named(tmp_path, name, content):
    make_tree(tmp_path, ["morning/shot0.png", "evening/shot1.png"])
    write(tmp_path / "files.md5", "0f shot0.png")
    write(tmp_path / "settings.yaml", "size: 1")
    assert not catalogue_of(tmp_path).problems
    write(tmp_path / name, content)
    (problem,) = catalogue_of(tmp_path).problems
    assert name in problem.message and "are taken for the classes" in problem.message


def test_a_zip_from_macos_keeps_its_accents(tmp_path):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for seed, name in enumerate(["cafXX/0.png", "tea/1.png"]):
            archive.writestr(name, encoded(noise(seed)))
    content = file.getvalue().replace(b"cafXX", "café".encode())
    assert catalogue_of(write(tmp_path / "a.zip", content)).classes == ("café", "tea")


def test_vocs_lists_in_a_devkit(tmp_path):
    top = make_tree(tmp_path / "VOCdevkit/VOC2007", [f"JPEGImages/{file}" for file in FILES])
    lists = {
        "train_train": "0  1\n1 -1",
        "red_fox_train": "0  0\r\n1  1\r\n",
        "red_fox_val": "2  1",
    }
    for name, text in (lists | {"red_fox_trainval": "0 0\n1 1\n2 1", "train": "0\n1"}).items():
        write(top / f"ImageSets/Main/{name}.txt", text)
    for data in (tmp_path, top):
        rows = [(row[0], row[2]) for _, row in sorted(rows_of(catalogue_of(data)).items())]
        assert rows == [
            ("train", Part.TRAIN),
            ("red_fox", Part.TRAIN),
            ("red_fox", Part.VALIDATION),
        ]


def packed(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["parts.zip", "parts.tar.gz"])
def test_an_archive_reads_as_its_folder(tmp_path, name):
    paths = grid(["x", "y"], "ab", 2)
    archive = packed(tmp_path / name, {path: encoded(noise(path)) for path in paths})
    found = catalogue_of(archive)
    assert rows_of(found) == rows_of(catalogue_of(make_tree(tmp_path / "plain", paths)))
    assert afield.read_image(found.source(0)).tobytes() == noise(paths[0]).tobytes()
    assert open_images(archive, DataSettings()).name(0) == found.name(0)
    packed(archive, {path: encoded(noise(path)) for path in paths[:4]})
    assert len(catalogue_of(archive)) == 4


def test_a_zip_for_each_class(tmp_path):
    for label in ("cat", "dog"):
        packed(tmp_path / f"{label}.zip", {"0.png": encoded(noise(label))})
    assert labels_of(tmp_path) == ["cat", "dog"]


def test_webdataset_shards_may_each_count_from_zero(tmp_path):
    shards = {"x-train-000.tar": "7", "x-train-001.tar": "8", "x-val-000.tar": "9"}
    for name, label in shards.items():
        packed(tmp_path / name, {"0.cls": label.encode(), "0.rgb.png": encoded(noise(label))})
    found = catalogue_of(tmp_path)
    assert (found.classes, found.parts.tolist()) == (tuple("789"), [1, 1, 2])
    for index, label in enumerate("789"):
        assert afield.read_image(found.source(index)).tobytes() == noise(label).tobytes()


def test_an_archive_stays_inside_its_folder_and_the_limits(tmp_path, monkeypatch):
    with pytest.raises(AfieldError, match="points outside"):
        catalogue_of(packed(tmp_path / "a.zip", {"../0.png": b"x"}))
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 10)
    with pytest.raises(AfieldError, match="more than the limit"):
        catalogue_of(packed(tmp_path / "b.zip", {"a/0.png": bytes(11)}))


IMAGES = np.stack([noise(n) for n in range(3)])


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": [[1], [0], [1]]},
        {"arr_0": IMAGES, "arr_1": [1.0, 0.0, 1.0]},
        {"X": IMAGES, "y": [[0, 1], [1, 0], [0, 1]], "patient": [5, 5, 6]},
        {"data": IMAGES.transpose(0, 3, 1, 2), "target": [0, 1, 0], "classes": ["1", "0"]},
        {"x_train": IMAGES[:2], "y_train": [1, 0], "x_test": IMAGES[2:], "y_test": [1]},
    ],
)
def test_arrays(tmp_path, arrays):
    np.savez(path := tmp_path / "a.npz", **arrays)
    assert labels_of(path) == list("101")
    assert afield.read_image(catalogue_of(path).source(0)).tobytes() == IMAGES[1].tobytes()
    unlabelled = open_images(path, DataSettings())
    assert unlabelled.name(2) == "a[2]" and {*map(type, unlabelled.row(2).values())} == {str}


def test_arrays_that_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "a.npz"
    wrong = {"pickled": np.array([{}]), "volumes": np.zeros((1, 8, 8, 8)), "no array": np.zeros(3)}
    for message, images in wrong.items():
        np.savez(path, images=images, labels=[0])
        with pytest.raises(AfieldError, match=message):
            catalogue_of(path)
    monkeypatch.setattr(npz, "MAX_GIB", 0)
    with pytest.raises(AfieldError, match="limit"):
        catalogue_of(path)
