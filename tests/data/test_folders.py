import os
import tempfile
import unicodedata
from pathlib import Path

import pytest
from data.making import catalogue_of, counts_of, encoded, grid, kinds_of, make_tree, noise, write
from hypothesis import given
from hypothesis import strategies as st

from afield.data.images.read import read_image
from afield.data.names import Part, name_key
from afield.data.readers.walk import find_images
from afield.errors import AfieldError

DOMAINS, CLASSES = ("photo", "sketch"), ("car", "dog", "train")
EXPECTED = {domain: dict.fromkeys(CLASSES, 2) for domain in DOMAINS}
ONE_DOMAIN = {"data": dict.fromkeys(CLASSES, 4)}


def laid_out(tmp_path, *patterns):
    """Two images per domain and class, the first by the first pattern, the second by the last."""
    pairs = enumerate((patterns[0], patterns[-1]))
    paths = [p.format(d=d, c=c, i=i) for i, p in pairs for d in DOMAINS for c in CLASSES]
    return make_tree(tmp_path / "data", paths)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["{d}/{c}/{i}.png"], EXPECTED),
        (["{d}/{c}/{i}.JPG", "{d}/{c}/no extension"], EXPECTED),
        (["{d}/images/{c}/{i}.png"], EXPECTED),
        (["{d}/{d}/{c}/{i}.png"], EXPECTED),
        (["{d}/v2/raw/{c}/{i}.png"], EXPECTED),
        (["{d}/{c}/batch {i}/a.png"], EXPECTED),
        (["{d}/{c}/a.png", "{d}/{c}/more/deeper/a.png"], EXPECTED),
        (["{d}/{c}/images/{i}.png"], EXPECTED),
        (["{d}/train/{c}/a.png", "{d}/Val/{c}/a.png"], EXPECTED),
        (["{d}/images/train/{c}/a.png", "{d}/images/test/{c}/a.png"], EXPECTED),
        (["train/{d}/{c}/a.png", "test/{d}/{c}/a.png"], EXPECTED),
        (["unzipped/{d}/{c}/{i}.png"], EXPECTED),
        (["unzipped/images/{d}/{c}/{i}.png"], EXPECTED),
        (["unzipped/{d}/train/{c}/a.png", "unzipped/{d}/val/{c}/a.png"], EXPECTED),
        (["{c}/{d}{i}.png"], ONE_DOMAIN),
        (["{c}/{d}.png", "{c}/more/{d}.png"], ONE_DOMAIN),
        (["train/{c}/{d}.png", "val/{c}/{d}.png"], ONE_DOMAIN),
        (["train/{c}/images/{d}.png", "val/{c}/{d}.png"], ONE_DOMAIN),
        (["data/{c}/{d}{i}.png"], ONE_DOMAIN),
    ],
    ids=lambda value: " + ".join(value) if isinstance(value, list) else "",
)
def test_layouts_are_read_as_they_stand(tmp_path, patterns, expected):
    root = laid_out(tmp_path, *patterns)
    catalogue = catalogue_of(root)
    assert counts_of(catalogue) == expected
    assert catalogue.problems == ()
    names = [Path(catalogue.name(index)) for index in range(len(catalogue))]
    assert list(find_images([root])) == sorted(names)


def test_part_folders_become_given_parts(tmp_path):
    catalogue = catalogue_of(laid_out(tmp_path, "{d}/training/{c}/a.png", "{d}/valid/{c}/a.png"))
    parts = {catalogue.key(i).split("/")[1]: catalogue.parts[i] for i in range(len(catalogue))}
    assert parts == {"training": Part.TRAIN, "valid": Part.VALIDATION}


def test_the_layout_can_be_set(tmp_path):
    root = laid_out(tmp_path, "{c}/{d}/{i}.png")
    assert catalogue_of(root).domains == CLASSES
    assert counts_of(catalogue_of(root, layout="classes")) == ONE_DOMAIN


def test_a_doubtful_layout_is_reported(tmp_path):
    root = make_tree(tmp_path, ["photo/cat/a.png", "photo/dog/a.png", "samples/a.png"])
    assert kinds_of(catalogue_of(root)) == ["layout"]
    assert counts_of(catalogue_of(root, layout="domains")) == {"photo": {"cat": 1, "dog": 1}}


def test_domains_that_share_no_class_are_reported(tmp_path):
    root = make_tree(tmp_path, ["benign/ann/a.png", "benign/bob/a.png", "tumour/cy/a.png"])
    assert "data.layout=classes" in catalogue_of(root).problems[0].message


def test_a_lone_class_with_subfolders_is_no_level_in_between(tmp_path):
    paths = [*grid(["photo"], ["cat", "dog"], 1), "sketch/dog/old/a.png", "sketch/dog/new/a.png"]
    assert counts_of(catalogue_of(make_tree(tmp_path, paths)))["sketch"] == {"dog": 2}


def test_a_missing_class_shifts_no_label(tmp_path):
    paths = [*grid(["a"], ["ant", "bee", "cow"], 1), *grid(["b"], ["bee", "cow"], 1)]
    catalogue = catalogue_of(make_tree(tmp_path, paths))
    assert catalogue.label_ids.tolist() == [0, 1, 2, 1, 2]
    assert catalogue.classes_of(["b"]) == ("bee", "cow")
    assert catalogue.labels_for(["Cow", "bee"]).tolist() == [-1, 1, 0, 1, 0]


def test_spellings_of_a_class_are_merged_and_reported(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    paths = grid("ab", ["sea lion", "café"], 1) + grid("c", ["Sea_Lion", decomposed], 3)
    catalogue = catalogue_of(make_tree(tmp_path, paths))
    assert catalogue.classes == ("café", "sea lion")
    assert catalogue.classes_of(["c"]) == ("Sea_Lion", "café")
    assert [problem.kind for problem in catalogue.problems] == ["merged_class"] * 2
    assert "'Sea_Lion' in c" in catalogue.problems[1].message


def test_case_can_be_kept(tmp_path):
    root = make_tree(tmp_path, ["print/A/1.png", "hand/a/1.png"])
    catalogue = catalogue_of(root, exact_names=True)
    assert catalogue.classes == ("A", "a")
    assert catalogue.labels_for(["A", "a"]).tolist() == [1, 0]


def test_numbers_are_not_run_together():
    assert len({name_key(name) for name in ("1 12", "11 2", "112", "0112", "112.0", "_")}) == 6


def test_litter_is_passed_over_in_silence(tmp_path):
    root = laid_out(tmp_path, "{d}/{c}/{i}.png")
    make_tree(root, ["__MACOSX/photo/dog/._0.png", "photo/dog/._0.png", "photo/@eaDir/a/b.png"])
    make_tree(root, ["photo/.ipynb_checkpoints/a.png", "photo/dog/.ipynb_checkpoints/a.png"])
    for name in (".DS_Store", "photo/dog/Thumbs.db", "photo/dog/desktop.ini", "README.md"):
        write(root / name, "litter")
    catalogue = catalogue_of(root)
    assert (counts_of(catalogue), catalogue.problems) == (EXPECTED, ())


def test_whatever_is_left_out_is_reported(tmp_path):
    root = laid_out(tmp_path, "{d}/{c}/{i}.png")
    make_tree(root, ["overview.png", "photo/stray.png"])
    write(root / "photo/dog/scan.nii", bytes(200))
    (root / "sketch/horse").mkdir()
    catalogue = catalogue_of(root)
    assert counts_of(catalogue) == EXPECTED
    assert {(found.kind, Path(found.path)) for found in catalogue.problems} == {
        ("unlabelled", root),
        ("unlabelled", root / "photo"),
        ("other_files", root / "photo/dog"),
        ("empty_folder", root / "sketch/horse"),
    }


def test_links_are_followed_and_loops_are_not(tmp_path):
    root = laid_out(tmp_path, "{d}/{c}/{i}.png")
    make_tree(tmp_path, ["outside/other.png"])
    (root / "sketch").rename(tmp_path / "elsewhere")
    (root / "sketch").symlink_to(tmp_path / "elsewhere")
    for name, target in {"here": ".", "up": "..", "top": root, "above": tmp_path}.items():
        (root / "photo/dog" / name).symlink_to(target)
        (root / "sketch/dog" / name).symlink_to(target)
    (root / "photo/knot").symlink_to("knot")
    (root / "cartoon").symlink_to(tmp_path / "unmounted")
    catalogue = catalogue_of(root)
    assert counts_of(catalogue) == EXPECTED
    assert [problem.kind for problem in catalogue.problems] == ["broken_link"] * 2
    assert len(list(find_images([root]))) == 12


def test_folders_that_all_link_to_each_other_end(tmp_path):
    folders = [tmp_path / str(number) for number in range(12)]
    for folder in folders:
        write(folder / "a.png", b"")
        for other in folders:
            (folder / other.name).symlink_to(other)
    assert len(list(find_images([folders[0]]))) == 1 + 11 * 11


def test_find_images_keeps_paths_as_given(tmp_path, monkeypatch):
    make_tree(tmp_path, ["in/b.png", "in/a/z.png"])
    monkeypatch.chdir(tmp_path)
    found = find_images(["in", "notes.txt"])
    assert [path.as_posix() for path in found] == ["in/a/z.png", "in/b.png", "notes.txt"]


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems refuse such names")
def test_a_name_that_is_not_unicode(tmp_path):
    write(tmp_path / os.fsdecode(b"caf\xe9/\xff.png"), encoded(noise(0)))
    assert read_image(catalogue_of(tmp_path).source(0)).tobytes() == noise(0).tobytes()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "holds no images. Arrange"),
        (["a.png"], "1 image, but none inside a class folder"),
        (["a.png", "labels.csv"], "labels.csv lists the images"),
        (["PACS.zip"], "Cannot unpack .*PACS.zip"),
    ],
)
def test_a_folder_without_labelled_images(tmp_path, files, message):
    for name in files:
        write(tmp_path / name, b"")
    with pytest.raises(AfieldError, match=message):
        catalogue_of(tmp_path)


def test_a_wrong_path_gets_the_nearest_one(tmp_path):
    (tmp_path / "photos").mkdir()
    with pytest.raises(AfieldError, match=r"There is no .*fotos\. Did you mean .*photos\?"):
        catalogue_of(tmp_path / "fotos")
    for wrong in ("", "a\0b", "x" * 5000, 7, [tmp_path]):
        with pytest.raises(AfieldError):
            catalogue_of(wrong)


FOLDERS = st.sampled_from(["a", "b", "c d", "C_d", "train", "val", "test", "images", ".git", " "])
FILES = st.sampled_from(["x.png", "y.JPG", "notes.txt", "._x.png", "loop"])


@given(
    st.lists(st.tuples(st.lists(FOLDERS, max_size=5), FILES), max_size=14),
    st.sampled_from(["auto", "auto", "domains", "classes"]),
)
def test_any_tree_gives_a_catalogue_or_a_clear_error(files, layout):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for folders, file in files:
            path = root.joinpath(*folders, file)
            if file != "loop":
                write(path, b"")
            elif not path.is_symlink():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to("..")
        try:
            catalogue = catalogue_of(root, layout=layout)
        except AfieldError as error:
            assert name in str(error)
            return
        listed = [Path(catalogue.name(index)) for index in range(len(catalogue))]
        assert len(set(listed)) == len(listed) > 0
        for path, label in zip(listed, catalogue.label_ids, strict=True):
            assert name_key(catalogue.classes[label]) in map(name_key, path.parts[:-1])
        reported = {Path(found.path) for found in catalogue.problems if found.kind == "unlabelled"}
        everything = set(find_images([root]))
        assert everything >= set(listed)
        assert all(reported & set(path.parents) for path in everything - set(listed))
