"""The sample sets in the shapes of public data, and their right values."""

import numpy as np
import pytest
from data.making import catalogue_of, kinds_of

import afield
from afield.data.names import Part
from afield.errors import AfieldError

CAMELYON = {
    "path_template": "patches/patient_{patient}_node_{node}/"
    "patch_patient_{patient}_node_{node}_x_{x_coord}_y_{y_coord}.png",
    "label_column": "tumor",
    "split_names": ("0=train", "1=val"),
}
EDEMA = {"label_column": "Edema", "blank_label": "0"}
# Images, classes, domains and groups.
CASES = [
    ("masks_folder", {}, (18, 3, 1, 0)),
    ("roboflow_csv", {}, (24, 2, 1, 0)),
    ("coco_camera_traps", {}, (24, 3, 2, 12)),
    ("coco_camera_traps/traps.json", {}, (24, 3, 2, 12)),
    ("camelyon17", CAMELYON, (24, 2, 3, 6)),
    ("camelyon17/metadata.csv", CAMELYON, (24, 2, 3, 6)),
    ("hyperstack", {}, (12, 2, 1, 0)),
    ("infrared_untagged", {}, (12, 2, 1, 0)),
    ("dicom", {}, (12, 2, 1, 0)),
    ("ham10000", {}, (24, 3, 2, 12)),
    ("ham10000/HAM10000_metadata.csv", {}, (24, 3, 2, 12)),
    ("label_studio", {}, (24, 2, 1, 0)),
    ("label_studio/export.csv", {}, (24, 2, 1, 0)),
    ("label_studio/export.json", {}, (24, 2, 1, 0)),
    ("fiftyone", {}, (24, 2, 1, 0)),
    ("tiny_imagenet", {}, (27, 3, 1, 0)),
    ("covid_metadata/metadata.csv", {}, (24, 2, 1, 12)),
    ("nih", {"positive": "Effusion"}, (24, 2, 1, 12)),
    ("chexpert", EDEMA | {"drop": ("-1",)}, (18, 2, 1, 12)),
    (
        "chexpert",
        EDEMA | {"rename": ("-1=1",), "name_pattern": r"/(?P<group>patient\d+)"},
        (24, 2, 1, 12),
    ),
    ("iwildcam/metadata.csv", {}, (30, 3, 3, 10)),
    ("names_as_labels", {"name_pattern": r"(.+)_\d+"}, (24, 3, 1, 0)),
    ("video_frames/frames", {}, (60, 2, 1, 10)),
    ("cvat_xml/task", {}, (24, 3, 1, 0)),
    ("cvat_xml/project", {}, (24, 3, 1, 0)),
    ("cvat_xml/project/annotations.xml", {}, (24, 3, 1, 0)),
    ("voc_imagesets", {}, (24, 3, 1, 0)),
    ("voc_imagesets/ImageSets/Main/train.txt", {}, (18, 3, 1, 0)),
    ("voc_imagesets/ImageSets/Main/dented_val.txt", {}, (6, 2, 1, 0)),
    ("medmnist/toymnist.npz", {}, (30, 3, 1, 0)),
    ("medmnist/saved", {}, (30, 3, 1, 0)),
    ("archives/parts.zip", {}, (24, 3, 1, 0)),
    ("archives/project.tm", {}, (24, 3, 1, 0)),
    ("archives/project", {}, (24, 3, 1, 0)),
    ("archives/samples", {}, (24, 3, 1, 0)),
    ("archives/shards", {}, (24, 3, 1, 0)),
    ("archives/shards/train/*.tar", {}, (24, 3, 1, 0)),
]


@pytest.fixture(scope="module")
def found(shared):
    return shared / "data" / "as-found"


@pytest.mark.parametrize(("name", "settings", "expected"), CASES, ids=[case[0] for case in CASES])
def test_counts(found, name, settings, expected):
    catalogue = catalogue_of(found / name, **settings)
    groups = len(set(catalogue.groups) - {0})
    assert (len(catalogue), len(catalogue.classes), len(catalogue.domains), groups) == expected
    assert all(afield.read_image(catalogue.source(index)).width for index in range(len(catalogue)))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("roboflow_csv", [12, 6, 6]),
        ("tiny_imagenet", [18, 9, 0]),
        ("iwildcam", [11, 10, 9]),
        ("voc_imagesets", [18, 6, 0]),
        ("medmnist/toymnist.npz", [18, 6, 6]),
        ("medmnist/saved", [18, 6, 6]),
    ],
)
def test_given_splits(found, name, sizes):
    parts = catalogue_of(found / name).parts
    assert [(parts == part).sum() for part in (Part.TRAIN, Part.VALIDATION, Part.TEST)] == sizes


def test_what_needs_a_setting_says_which(found):
    assert "several_labels" in kinds_of(catalogue_of(found / "nih"))
    advice = {
        "camelyon17": "path_template",
        "chexpert": "label_column",
        "names_as_labels": "name_pattern",
    }
    for name, setting in advice.items():
        with pytest.raises(AfieldError, match=f"data.{setting}"):
            catalogue_of(found / name)


def test_pixels(found):
    def images(name, label):
        catalogue = catalogue_of(found / name)
        chosen = np.flatnonzero(catalogue.label_ids == catalogue.classes.index(label))
        return np.array([afield.read_image(catalogue.source(index)) for index in chosen])

    for name in ("infrared_as_alpha", "infrared_untagged"):
        assert images(name, "water").mean((0, 1, 2)) == pytest.approx([30, 60, 90], abs=1)
    for channel, label in ((1, "green"), (2, "blue")):
        assert (images("hyperstack", label).mean((1, 2)).argmax(axis=1) == channel).all()
    for label in ("normal", "opacity"):
        assert (np.median(images("dicom", label), axis=(1, 2, 3)) < 80).all()
