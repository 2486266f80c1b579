"""Tables that give an image any number of labels."""

import json

import pytest
from data.making import catalogue_of, counts_of, noise, write

from afield.errors import AfieldError


@pytest.fixture
def read(tmp_path):
    def read(header, *rows, **settings):
        for number in range(len(rows)):
            write(tmp_path / f"{number}.png", noise(number))
        lines = [f"path,{header}", *(f"{number}.png,{row}" for number, row in enumerate(rows))]
        (tmp_path / "m.csv").write_text("\n".join(lines))
        return catalogue_of(tmp_path / "m.csv", **settings)

    return read


def labels(catalogue):
    return [catalogue.label(i) for i in sorted(range(len(catalogue)), key=catalogue.key)]


@pytest.mark.parametrize("both", ["b|a", "a; B", '"b,a"', "a b", "a+b", "\"['a', 'b']\""])
def test_cells_in_any_order_and_blanks(read, both):
    catalogue = read("label", "a", "b", both, "a|b" if "|" in both else "b", "")
    assert catalogue.classes_of(["m"]) == ("a", "b")
    assert labels(catalogue)[2::2] == ["a|b", "(none)"]
    assert counts_of(catalogue)["m"]["b"] == 3


@pytest.mark.parametrize(
    "names",
    [
        ["baseball", "bat", "baseball bat", "hot dog", "ice cream"],
        ["cardigan", '"Cardigan, Welsh corgi"', '"tench, Tinca tinca"'],
        ["3+3", "3+4", "4+3"],
        ["?cat", "cat"],
    ],
)
def test_names_of_classes_are_no_lists(read, names):
    assert not read("label", *names).multi_label


def test_class_folders_are_one_class_each(tmp_path):
    for number, name in enumerate(["sea", "lion", "sea lion"]):
        write(tmp_path / name / "0.png", noise(number))
    assert catalogue_of(tmp_path).classes == ("lion", "sea", "sea lion")


def test_columns_with_labels_that_are_not_known(read):
    table = "a,b,c", "1,1,1", "0,-1,", "0,,", "0,0,1"
    assert labels(read(*table)) == ["a|b|c", "?b", "?b", "c"]
    assert labels(read(*table, blank_label="0")) == ["a|b|c", "?b", "(none)", "c"]
    assert labels(read(*table, positive="b")) == ["b", "not b"]
    assert labels(read(*table, rename=("b=x",), drop=("c",))) == ["a|x", "?x", "?x", "(none)"]
    assert labels(read("a,b", "1,1", "-1,1", "-1,-1")) == ["a|b", "b", "(none)"]


def test_a_label_may_be_called_person(read):
    catalogue = read("car,dog,person", "1,1,1", "0,1,1", "0,0,0", "1,0,1")
    assert catalogue.classes_of(["m"]) == ("car", "dog", "person")
    assert not catalogue.groups.any()


def test_never_keeps_a_class_for_each_combination(read):
    assert read("label", "a", "b|a", multi_label="never").classes == ("a", "b|a")
    with pytest.raises(AfieldError, match="row 4: the label is empty"):
        read("label", "a", "b|a", "", multi_label="never")


def test_a_coco_image_without_annotations_has_no_label(read, tmp_path):
    read("label", "a", "b", "a")
    document = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(3)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [{"image_id": i, "category_id": c} for i, c in ((0, 1), (0, 2), (1, 2))],
    }
    (tmp_path / "coco.json").write_text(json.dumps(document))
    assert labels(catalogue_of(tmp_path / "coco.json")) == ["cat|dog", "dog", "(none)"]


def test_two_forms_of_one_table_agree(read, tmp_path):
    read("a,b", "1,1", "1,0", "0,1")
    (tmp_path / "other.csv").write_text('path,labels\n0.png,"b,a"\n1.png,a\n2.png,b')
    assert labels(catalogue_of(tmp_path)) == ["a|b", "a", "b"]


def test_a_column_that_one_table_lacks_is_not_known_there(read, tmp_path):
    read("a,b,c", "1,1,1", "0,0,0", "1,1,0", "0,0,0")
    (tmp_path / "x.csv").write_text("path,a,b,c\n0.png,1,1,1\n1.png,0,0,0")
    (tmp_path / "y.csv").write_text("path,a,b\n2.png,1,1\n3.png,0,0")
    both = catalogue_of([tmp_path / "x.csv", tmp_path / "y.csv"])
    assert labels(both) == ["a|b|c", "(none)", "a|b|?c", "?c"]
