"""DATA as a DataFrame, a Hugging Face data set, or images with labels."""

import numpy as np
import pandas
import pytest
from data.making import catalogue_of, counts_of, grid, make_tree, noise
from PIL import Image

import afield
from afield.errors import AfieldError

PATHS = grid("ab", ["cat", "dog"], 2)
LABELS, DOMAINS = [path[2:5] for path in PATHS], [path[0] for path in PATHS]
EXPECTED = {domain: {"cat": 2, "dog": 2} for domain in "ab"}
PIXELS = np.stack([noise(path) for path in PATHS])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = make_tree(tmp_path_factory.mktemp("data"), PATHS)
    return [root / path for path in PATHS]


def frame(images, **more):
    columns = {"image": list(images), "label": pandas.Categorical(LABELS), "site": DOMAINS}
    return pandas.DataFrame(columns | more, index=range(80, 0, -10))


def hugging_face(files):
    import datasets

    table = {"image": list(map(str, files)), "label": [0, 0, 1, 1] * 2, "site": DOMAINS}
    dataset = datasets.Dataset.from_dict(table).cast_column("image", datasets.Image())
    return dataset.cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))


FORMS = {
    "frame of paths": frame,
    "frame of arrays": lambda files: frame(PIXELS, note=[None, 1.5] * 4),
    "frames by domain": lambda files: dict(list(frame(files).groupby("site"))),
    "paths and labels": lambda files: (files, LABELS),
    "columns": lambda files: (frame(map(str, files)).image, frame(files).label),
    "an array": lambda files: (PIXELS, np.array(LABELS), DOMAINS),
    "pillow": lambda files: (list(map(Image.fromarray, PIXELS)), LABELS, DOMAINS),
    "hugging face": hugging_face,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_images(files, form):
    catalogue = catalogue_of(form(files))
    assert (counts_of(catalogue), catalogue.problems) == (EXPECTED, ())
    assert np.array_equal(
        [afield.read_image(catalogue.source(index)) for index in range(8)], PIXELS
    )


def test_a_dataset_dict_gives_the_split_and_its_unlabelled_images_are_left_out(files):
    import datasets

    whole = hugging_face(files)
    hidden = whole.select([0]).map(lambda row: {"label": -1}, features=whole.features)
    parts = {"train": whole.select(range(6)), "validation": whole.select([6, 7]), "test": hidden}
    catalogue = catalogue_of(datasets.DatasetDict(parts))
    assert catalogue.parts.tolist() == [1] * 6 + [2] * 2
    assert np.array_equal(afield.read_image(catalogue.source(7)), PIXELS[7])


def test_what_is_wrong_is_named(files):
    wrong = {
        "equally many": (files, LABELS[1:]),
        "no rows": frame(files)[:0],
        r"row 1: the label is empty": frame(files, label=["cat", None] * 4),
        "no column is known to hold the label": frame(files).rename(columns={"label": "kind"}),
    }
    for message, data in wrong.items():
        with pytest.raises(AfieldError, match=message):
            catalogue_of(data)


def test_a_problem_names_a_relative_path_as_it_was_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "b.png"):
        Image.effect_noise((32, 32), 64).save(name)
    (tmp_path / "broken.png").write_bytes(b"no image")
    report = afield.check((["a.png", "b.png", "broken.png"], ["x", "y", "y"]), progress=False)
    assert [each.path for each in report.problems if each.kind == "unreadable"] == ["broken.png"]
