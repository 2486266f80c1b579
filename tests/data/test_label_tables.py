"""Folders that are not plain class folders: label tables inside, masks, and patterns."""

import json

import numpy as np
import pytest
from data.making import catalogue_of, dicom, encoded, grid, kinds_of, make_tree, rows_of, write

from afield.data.readers import groups
from afield.errors import AfieldError

PETS = ["cat", "dog"] * 2
NAMES = [f"{number}.png" for number in range(4)]


def table(names, labels=PETS, header="file_name,label"):
    return "\n".join([header, *map(",".join, zip(names, labels, strict=True))])


def coco(names, labels=PETS):
    return json.dumps(
        {
            "images": [{"id": i, "file_name": name} for i, name in enumerate(names)],
            "categories": [{"id": 7, "name": "cat"}, {"id": 9, "name": "dog"}],
            "annotations": [
                {"image_id": i, "category_id": 7 if label == "cat" else 9, "bbox": [0, 0, 1, 1]}
                for i, label in [*enumerate(labels)] * 2
            ],
        }
    )


def json_lines(names):
    return "\n".join(
        json.dumps({"file_name": n, "label": c}) for n, c in zip(names, PETS, strict=True)
    )


PER_SPLIT = {
    "{}/metadata.csv": lambda part: table(NAMES),
    "{}/metadata.jsonl": lambda part: json_lines(NAMES),
    "{}/_classes.csv": lambda part: table(NAMES, ["1, 0", "0, 1"] * 2, "filename, cat, dog"),
    "{}/_annotations.coco.json": lambda part: coco(NAMES),
    "{}/labels.json": lambda part: json.dumps(dict(zip(NAMES, PETS, strict=True))),
    "annotations/instances_{}2017.json": lambda part: coco(NAMES),
    "{}.csv": lambda part: table("0123", header="id,label"),
    "{}_labels.txt": lambda part: table([f"{part}/{n}" for n in NAMES]).replace(",", " "),
}


@pytest.mark.parametrize("place", PER_SPLIT)
def test_a_table_for_each_split(tmp_path, place):
    root = make_tree(
        tmp_path / "pets", [f"{p}/{n}" for p in ("train", "val", "test") for n in NAMES]
    )
    for part in ("train", "val"):
        write(root / place.format(part), PER_SPLIT[place](part))
    write(root / "sample_submission.csv", table(NAMES, ["cat"] * 4))
    write(root / "test.csv", "id\n0\n1\n2\n3")
    catalogue = catalogue_of(root)
    assert rows_of(catalogue) == {
        f"{part}/{name}": (label, "pets", number)
        for number, part in enumerate(("train", "val"), 1)
        for name, label in zip(NAMES, PETS, strict=True)
    }
    assert kinds_of(catalogue) == ["unlabelled"]


def test_one_table_for_the_folders_of_a_split(tmp_path):
    paths = [f"{part}/{name}" for part in ("train", "test") for name in NAMES[:2]]
    write(make_tree(tmp_path, paths) / "labels.csv", table(paths, ["1,", ",1"] * 2, "file,cat,dog"))
    assert rows_of(catalogue_of(tmp_path))["test/1.png"] == ("dog", tmp_path.name, 3)


def test_a_table_for_each_domain(tmp_path):
    for site in ("leeds", "york"):
        write(make_tree(tmp_path / site, NAMES) / "labels.csv", table(NAMES))
    assert rows_of(catalogue_of(tmp_path))["york/1.png"] == ("dog", "york", 0)


@pytest.mark.parametrize(
    "folders", [["train", "test"], ["images"], ["train/images", "valid/images"], ["train", "test1"]]
)
def test_the_names_of_an_arrangement_are_no_classes(tmp_path, folders):
    make_tree(tmp_path, [f"{folder}/{name}" for folder in folders for name in NAMES])
    with pytest.raises(AfieldError, match=r"would be read as the classes|none inside a class"):
        catalogue_of(tmp_path)
    assert len(catalogue_of(tmp_path, layout="classes")) == 4 * len(folders)


def test_unlabelled_test_images_and_numbered_sources_are_reported(tmp_path):
    root = make_tree(tmp_path / "a", [*grid(["train"], PETS[:2], 2), "test1/0.png"])
    assert (catalogue_of(root).classes, kinds_of(catalogue_of(root))) == (
        ("cat", "dog"),
        ["unlabelled"],
    )
    root = make_tree(tmp_path / "b", ["patient_1/0.png", "patient_2/0.png"])
    assert kinds_of(catalogue_of(root)) == ["layout"]


def test_class_folders_stand_unless_a_label_table_says_otherwise(tmp_path):
    paths = grid(["site"], ["a", "b"], 2)
    root = make_tree(tmp_path, paths)
    write(root / "labels.txt", "a\nb\n")
    write(root / "metadata.csv", table(paths, "0011"))
    write(root / "out.csv", table(paths, ["x,0.9", "y,0.8"] * 2, "path,label,confidence"))
    assert (catalogue_of(root).classes, kinds_of(catalogue_of(root))) == (("a", "b"), [])
    write(root / "coarse.csv", table(paths))
    assert (catalogue_of(root).classes, kinds_of(catalogue_of(root))) == (
        ("a", "b"),
        ["unused_table"],
    )
    write(root / "metadata.csv", table(paths))
    assert catalogue_of(root).classes == ("cat", "dog")
    assert catalogue_of(root, layout="domains").classes == ("a", "b")
    write(root / "metadata.csv", table(paths, header="file_name,tumor"))
    assert "data.label_column" in catalogue_of(root, exclude=("coarse.csv",)).problems[0].message
    assert catalogue_of(root, label_column="tumor").classes == ("cat", "dog")


def test_tables_that_contradict_each_other_are_refused(tmp_path):
    write(make_tree(tmp_path, NAMES) / "labels.csv", table(NAMES))
    write(tmp_path / "labels_v2.csv", table(NAMES, PETS[::-1]))
    with pytest.raises(AfieldError, match="label the same images in different ways"):
        catalogue_of(tmp_path)
    assert rows_of(catalogue_of(tmp_path, exclude=("labels.csv",)))["0.png"][0] == "dog"


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{c}/images/{i}.png", "{c}/masks/{i}.png"),
        ("images/{c}/{i}.png", "masks/{c}/{i}.png"),
        ("{c}/{i}.png", "{c}/{i}_mask.png"),
        ("{c}/a ({i}).png", "{c}/a ({i})_mask_1.png"),
        ("{c}/{i}.jpg", "{c}/{i}.png"),
        ("{c}/{i}.png", "{c}/GT/{i}.png"),
        ("{c}/{i}.png", "{c}_masks/{i}.png"),
        ("{c}/{i}.png", "ground_truth/{c}/{i}.png"),
    ],
)
def test_masks_are_left_out(tmp_path, image, mask):
    names = [{"c": label, "i": number} for number, label in enumerate(PETS)]
    make_tree(tmp_path, images := [image.format(**name) for name in names])
    for name in names:
        write(tmp_path / mask.format(**name), encoded(np.tri(16, dtype=np.uint8) * 255))
    catalogue = catalogue_of(tmp_path)
    assert {key: row[0] for key, row in rows_of(catalogue).items()} == dict(
        zip(images, PETS, strict=True)
    )
    assert kinds_of(catalogue) == ["masks"]
    assert len(catalogue_of(tmp_path, keep_masks=True, layout="classes")) == 8


def test_photos_of_masks_are_a_class(tmp_path):
    make_tree(
        tmp_path, [f"{label}/{name}" for label in ("mask", "no_mask", "seg") for name in NAMES]
    )
    assert len(catalogue_of(tmp_path)) == 12


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"exclude": ("Dog",)}, 6),
        ({"exclude": ("do",)}, 12),
        ({"exclude": ("*0.png", "a/cat")}, 6),
        ({"include": ("b/*",), "exclude": ("02.*",)}, 4),
        ({"include": ("**/01.png",)}, 4),
    ],
)
def test_patterns_choose_files_in_folders_and_manifests(tmp_path, settings, count):
    root = make_tree(tmp_path / "data", paths := grid("ab", PETS[:2], 3))
    listed = write(tmp_path / "m.csv", table([f"data/{p}" for p in paths], [p[2:5] for p in paths]))
    assert len(catalogue_of(root, **settings)) == len(catalogue_of(listed, **settings)) == count
    with pytest.raises(AfieldError, match=r"data\.include=zebra leaves no image"):
        catalogue_of(root, include=("zebra",))


def test_the_advised_pattern_takes_labels_from_names(tmp_path):
    make_tree(
        tmp_path, [f"train/{label}.{n}.png" for n, label in enumerate(PETS * 3)] + ["test/1.png"]
    )
    with pytest.raises(AfieldError, match=r"\(cat, dog\)") as raised:
        catalogue_of(tmp_path)
    catalogue = catalogue_of(tmp_path, name_pattern=str(raised.value).split("'")[-2])
    assert (catalogue.counts().tolist(), kinds_of(catalogue)) == ([[6, 6]], ["unlabelled"])
    named = catalogue_of(tmp_path, name_pattern=r"(?P<domain>\w+)/(?P<label>\w+)\.(?P<group>\d)")
    assert (named.domains, len(set(named.groups))) == (("train",), 10)


def test_dicom_files_are_grouped_by_patient(tmp_path, monkeypatch):
    values = np.eye(16, dtype=np.uint16)
    for name, patient in {
        "a/1.dcm": "p",
        "a/IM0002": "q",
        "b/1.2.840.3": "p",
        "b/x.dcm": "r",
    }.items():
        write(tmp_path / name, dicom(values, PatientID=patient))
    make_tree(tmp_path, ["b/x.png"])
    catalogue = catalogue_of(tmp_path)
    assert list(rows_of(catalogue)) == ["a/1.dcm", "a/IM0002", "b/1.2.840.3", "b/x.png"]
    assert catalogue.groups[0] == catalogue.groups[2] != catalogue.groups[1] != 0
    monkeypatch.setattr(groups, "find_spec", lambda name: None)
    with pytest.raises(AfieldError, match="pydicom, part of afield's extra 'dicom'"):
        catalogue_of(tmp_path)
