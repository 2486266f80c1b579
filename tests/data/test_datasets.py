import pickle
import subprocess
import sys

import numpy as np
import pytest
from data.making import catalogue_of, counts_of, grid, kinds_of, make_tree, noise, screened
from PIL import Image

import afield
from afield.errors import AfieldError


class Dataset:
    def __init__(self, labels, seed=0, convert=Image.fromarray, **attributes):
        self.labels, self.seed, self.convert, self.loads = labels, seed, convert, 0
        vars(self).update(attributes)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        self.loads += 1
        return self.convert(noise((self.seed, index))), self.labels[index]


def test_classes_are_matched_by_name():
    catalogue = catalogue_of(
        {
            "a": Dataset([0, 1, 1], classes=["cat", "dog"]),
            "b": Dataset(np.array([0, 0, 1]), classes=["dog", "emu"]),
            "c": Dataset(["Dog"]),
        }
    )
    expected = {"a": {"cat": 1, "dog": 2}, "b": {"dog": 2, "emu": 1}, "c": {"dog": 1}}
    assert counts_of(catalogue) == expected


def test_an_item_keeps_its_index_and_its_pixels():
    dataset = Dataset([1, 0], convert=lambda pixels: pixels.transpose(2, 0, 1) / 255)
    catalogue = catalogue_of({"lab": dataset})
    assert (catalogue.classes, catalogue.name(0)) == (("0", "1"), "lab[1]")
    assert np.array_equal(afield.read_image(catalogue.source(0)), noise((0, 1)))


def test_a_subset_has_the_names_of_its_data_set():
    subset = Dataset([1, 1], dataset=Dataset([0, 1], classes=["cat", "dog"]))
    assert catalogue_of({"a": subset}).classes == ("dog",)


def test_listed_targets_save_loading_but_are_not_trusted():
    labels = [0, 1] * 500
    honest, stale = Dataset(labels, targets=labels), Dataset(labels[:10], targets=[0] * 10)
    counts = counts_of(catalogue_of({"a": honest, "b": stale}))
    assert counts == {"a": {"0": 500, "1": 500}, "b": {"0": 5, "1": 5}}
    assert honest.loads < 100


def test_random_transforms_are_reported_and_leave_the_fingerprint_alone():
    generator = np.random.default_rng(0)
    data = {"a": Dataset([0, 1] * 5, convert=generator.permutation)}
    first, second = screened(data), screened(data)
    assert kinds_of(first) == ["random_transform"]
    assert first.fingerprints == second.fingerprints


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "empty"),
        ({"a": []}, "'a' is empty"),
        ({"a": iter([])}, "has a length"),
        ({"a": "folder"}, "is a str"),
        ({"a": [{"image": 0, "label": 0}]}, r"a\[0\] is a dict"),
        ({"a": Dataset([0.5])}, r"label of a\[0\] is 0.5"),
        ({"a": Dataset([np.array([0, 1])])}, "one whole number"),
        ({"a": Dataset([2], classes=["cat", "dog"])}, "has 2 names"),
        ({"a": Dataset([0], classes=["cat"]), "b": Dataset([0])}, "'b' only numbers"),
        ({"a": Dataset([0], convert=lambda x: (x / 255 - 0.45) / 0.22)}, "Normalize"),
        ({"a": Dataset([0], convert=lambda x: x / 127.5 - 1)}, "Normalize"),
    ],
)
def test_wrong_data_sets_are_explained(data, message):
    with pytest.raises(AfieldError, match=message):
        catalogue_of(data)


def test_a_catalogue_survives_pickling(tmp_path):
    catalogue = catalogue_of(make_tree(tmp_path, grid("ab", "xy", 2)))
    copy = pickle.loads(pickle.dumps(catalogue))
    assert (counts_of(copy), copy.name(7)) == (counts_of(catalogue), catalogue.name(7))


def test_the_data_layer_does_not_import_torch():
    modules = "afield.audit.check, afield.data.benchmarks.download, afield.data.splits.split"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
