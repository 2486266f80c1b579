import json

import numpy as np
import pytest
from PIL import Image

from afield.data.open import open_data
from afield.data.regions import Region, coverage, regions_of
from afield.data.settings import DataSettings
from afield.errors import AfieldError

SIZE, BOX = (100, 40), (0.2, 0.25, 0.5, 0.75)
VOC = (
    "<annotation><size><width>100</width><height>40</height></size><object><name>pit</name><bndbox>"
    "<xmin>20</xmin><ymin>10</ymin><xmax>50</xmax><ymax>30</ymax></bndbox></object></annotation>"
)
LABELME = json.dumps(
    {
        "imageWidth": 100,
        "imageHeight": 40,
        "shapes": [{"label": "pit", "points": [[50, 30], [20, 10]], "shape_type": "rectangle"}],
    }
)
COCO = json.dumps(
    {
        "images": [
            {"id": 7, "file_name": "pit/a.jpg", "width": 100, "height": 40},
            {"id": 8, "file_name": "good/b.jpg", "width": 100, "height": 40},
        ],
        "categories": [{"id": 1, "name": "pit"}],
        "annotations": [{"image_id": 7, "category_id": 1, "bbox": [20, 10, 30, 20]}],
    }
)
YOLO = "0 0.35 0.5 0.3 0.5\n"


def write(root, files):
    """None is a photo, a number a mask of that value, and text a file."""
    for seed, (name, content) in enumerate(files.items()):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
            continue
        pixels = np.random.default_rng(seed).integers(0, 256, (40, 100), np.uint8)
        if content:
            pixels[:] = 0
            pixels[10:30, 20:50] = content
        Image.fromarray(pixels).save(path)
    return root


def found_in(data, **settings):
    catalogue = open_data(data, DataSettings(**settings))
    regions = regions_of(catalogue, range(len(catalogue)), data)
    return {catalogue.key(index): each for index, each in regions.items()}, catalogue


@pytest.mark.parametrize(
    ("files", "label"),
    [
        ({"pit/a.txt": YOLO, "classes.txt": "pit\n", "good/b.txt": "A caption."}, "pit"),
        ({"labels/a.txt": "0 .2 .25 .5 .25 .5 .75", "data.yaml": "names:\n  0: pit"}, "pit"),
        ({"Annotations/a.xml": VOC}, "pit"),
        ({"pit/a.json": LABELME}, "pit"),
        ({"annotations/instances.json": COCO}, "pit"),
        ({"masks/a.png": 1}, None),
        ({"pit/a_mask.png": 255}, None),
        ({"pit/a.png": 255}, None),
        ({"ground_truth/pit/a_mask.jpg": 255}, None),
    ],
)
def test_every_format_gives_the_same_box(tmp_path, files, label):
    write(tmp_path, {"pit/a.jpg": None, "good/b.jpg": None} | files)
    found, _ = found_in(tmp_path, blank_label="good")
    assert list(found) == ["pit/a.jpg"]
    assert [(each.label, each.box) for each in found["pit/a.jpg"]] == [(label, pytest.approx(BOX))]


def test_namesakes_get_their_own_masks_or_none(tmp_path):
    photos = dict.fromkeys(["good/0.png", "crack/0.png", "good/1.png", "crack/1.png"])
    write(tmp_path, photos | {"ground_truth/crack/0_mask.png": 255, "ground_truth/1.png": 255})
    assert list(found_in(tmp_path)[0]) == ["crack/0.png"]
    assert not found_in(tmp_path, exclude=("crack/0.png",))[0]


def test_boxes_are_the_labels_where_there_are_no_others(tmp_path):
    photos = dict.fromkeys(
        f"images/{part}/{name}.jpg" for part in ("train", "val") for name in "abc"
    )
    boxes = {"labels/train/a.txt": YOLO, "labels/train/b.txt": "", "labels/val/c.txt": YOLO}
    found, catalogue = found_in(write(tmp_path, photos | boxes | {"data.yaml": "names: [no]"}))
    assert sorted(found) == ["images/train/a.jpg", "images/val/c.jpg"]
    labels = {catalogue.key(index): catalogue.label(index) for index in range(6)}
    assert labels == {key: "no" if key in found else "background" for key in photos}
    write(tmp_path, {"labels/train/b.txt": "0 0,35 0,5 0,3 0,5"})
    with pytest.raises(AfieldError, match=r"b\.txt does not hold boxes"):
        found_in(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", YOLO + "0 20 10 30 20"),
        ("a.xml", VOC[:-9]),
        ("a.xml", VOC.replace(">100<", ">0<")),
        ("a.xml", VOC.replace(">20<", ">nan<")),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]>' + VOC),
        ("a.json", LABELME.replace("points", "other")),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content):
    write(tmp_path, {"pit/a.jpg": None, "good/b.jpg": None, f"pit/{name}": content})
    with pytest.raises(AfieldError, match=f"Cannot read the boxes in .*{name}"):
        found_in(tmp_path)


def test_coverage_counts_the_pixels_in_each_tile():
    mask = np.random.default_rng(0).random((20, 30)) > 0.7
    whole = np.zeros((40, 100))
    whole[10:30, 20:50] = mask
    boxes = [(x, y, x + 16, y + 16) for x in range(0, 84, 7) for y in (0, 13, 24)]
    found = coverage([Region(None, BOX, mask), Region(None, BOX)], boxes, SIZE)
    expected = [
        whole[top:bottom, left:right].sum() / mask.sum() for left, top, right, bottom in boxes
    ]
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-9)
    assert found[boxes.index((21, 13, 37, 29)), 1] == pytest.approx(256 / 600)
    point = Region(None, (1, 0.5, 1, 0.5))
    assert coverage([point], [(0, 0, 50, 40), (50, 0, 100, 40)], SIZE).ravel() == pytest.approx(
        [0, 1]
    )
