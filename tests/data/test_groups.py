"""Groups from columns, DICOM headers and file names, and names that show none."""

import hashlib
import uuid

import numpy as np
import pandas
import pytest
from data.making import catalogue_of, dicom, kinds_of, make_tree, write

from afield.data.catalogue import Entry
from afield.data.open import list_data, open_images
from afield.data.readers.group_names import groups_in_names
from afield.data.settings import DataSettings


def named(template, groups=12, members=3):
    """Entries, and the number of each one's group. `g` counts groups, `m` members, `i` images."""
    entries, truth = [], []
    for g in range(groups):
        for m in range(members):
            label, i = ("cat", "dog")[g % 2], g * members + m
            digest = hashlib.md5(str(i).encode()).hexdigest()
            key = template.format(
                g=g,
                m=m,
                i=i,
                c=label,
                k=i // 6 * 3 + m,
                word="abcdefghijkl"[g] * 3,
                side=("left", "right", "left_2")[m],
                change=("", "_flipped", "_rot90_blur")[m],
                copy=("", " (1)", " - Copy")[m],
                hash=digest,
                uuid=uuid.UUID(digest),
            )
            entries.append(Entry("site", label, f"{label}/{key}.jpg"))
            truth.append(g)
    return entries, truth


@pytest.mark.parametrize(
    "template",
    [
        "clip{g:02}_frame_{m:04}",
        "{word}_frame{i}",
        "Video {g}-{i}",
        "take{g}/frame_{i:06}",
        "walk{g}_mp4-{i}_jpg.rf.{hash}",
        "S{g}_slide1_tile_{i}",
        "B{g}_x{i}_y512",
        "T{g}_{i}00_1400",
        "MVI_{g}_f{i}",
        "wsi_a{g}b2_{i}",
        "P{g}_{i}7",
        "img{g}_aug_{m}_{i}",
        "H{g} [x={i},y=0,w=256,h=256]",
        "TCGA-A1-A0{g:02}-01Z-{i}",
        "patient{g}/study{m}/view1",
        "{i:03}_Patient_{g}",
        "person{g}_virus_{i}",
        "sub-{g:02}_slice{i}",
        "{g}_{side}",
        "P{g:03}_{m}",
        "{g:08}_{m:03}",
        "IMG_{g}_jpg.rf.{hash}",
        "{c}_original_{g}.JPG_{uuid}",
        "IMG_{g}{change}",
        "photo{g}{copy}",
        "aug{m}_leaf{g}",
        "pt{g}_{i}",
        "study{g}_{i}",
    ],
)
def test_names_that_show_groups(template):
    entries, truth = named(template)
    for listed in (entries, [entry._replace(label="") for entry in entries]):
        groups = groups_in_names(listed)
        assert all(groups) and len(set(groups)) == len({*zip(groups, truth, strict=True)}) == 12


@pytest.mark.parametrize(
    "template",
    [
        "{c}_{i:03}",
        "{c} ({i})",
        "{c}.{k}",
        "IMG_{i:04}",
        "pic_{k:03}",
        "n021034{g:02}_{m}",
        "202401{g:02}_{m:03}",
        "2031_{i:06}",
        "{k:03}_{i}57",
        "case{i}",
        "frame_{i}",
        "{c}_frame_{k}",
        "train_patch_{i}",
        "video1_frame_{i}",
        "{c}_aug_{k}",
        "{c}{i}_jpg.rf.{hash}",
        "{k}_jpg.rf.{hash}",
        "{uuid}",
    ],
)
def test_names_that_show_none(template):
    assert not any(groups_in_names(named(template)[0]))


def test_rows_and_columns_of_tiles_are_one_group():
    names = [(f"t{g}", row, column) for g in range(8) for row in range(3) for column in range(3)]
    entries = [Entry("site", "", f"{name}_{row}_{column}.png") for name, row, column in names]
    assert groups_in_names(entries) == [name for name, _, _ in names]


@pytest.mark.parametrize("numbers", [range(57, 62), range(30, 180, 30)])
def test_slices_and_frames_need_not_count_from_the_start(numbers):
    names = [(f"lidc-{g:04}", number) for g in range(8) for number in numbers]
    entries = [Entry("site", "", f"{name}_{number}.png") for name, number in names]
    assert groups_in_names(entries) == [name for name, _ in names]


def test_a_class_is_no_group():
    entries = [
        Entry("site", f"person{n:02}", f"person{n:02}/person{n:02}_{m}.jpg")
        for n in range(10)
        for m in range(4)
    ]
    assert not any(groups_in_names(entries))


def test_a_group_has_one_name_wherever_it_is_listed(tmp_path):
    paths = [entry.key for entry in named("clip{g:02}_frame_{m}", groups=4)[0]]
    root = make_tree(tmp_path / "frames", paths)
    whole = catalogue_of(root)
    by_name = {whole.name(i): whole.groups[i] for i in range(len(whole))}
    rows = "".join(f"frames/{path},{path[:3]}\n" for path in paths[::3])  # A frame of each clip.
    table = write(tmp_path / "few.csv", "path,label\n" + rows)
    unlabelled = (open_images(each, DataSettings()) for each in (root, table))
    for other in (catalogue_of(table), *unlabelled):
        assert all(by_name[other.name(i)] == other.groups[i] != 0 for i in range(len(other)))
        assert other.group_kind == "names"
    assert "4 groups from the file names" in list_data(root, DataSettings()).sentence
    assert not catalogue_of(root, groups_from_names=False).groups.any()
    assert not catalogue_of(root, group_column="-").groups.any()


@pytest.fixture
def frame(tmp_path):
    paths = [str(tmp_path / f"{i}.png") for i in range(6)]
    make_tree(tmp_path, paths)
    return pandas.DataFrame({"path": paths, "label": list("ababab")})


@pytest.mark.parametrize(
    "column",
    [
        *("participant_id", "Patient No.", "patient_name", "person_id", "MRN", "clip", "study_id"),
        *("patient_key", "anon_patient_id", "mouse_id", "video_file", "scan_id", "source_image"),
        *("patient_ids", "subjects"),
    ],
)
def test_the_usual_columns(frame, column):
    frame[column] = list("xxyyzz")
    for data in (frame, frame.set_index(column), frame.set_index([column, "path"])):
        found = catalogue_of(data)
        assert [found.group(i) for i in range(6)] == list("xyzxyz")
        assert found.group_source == f"the column '{column}'"


def test_of_several_columns_the_patient_wins(frame):
    frame = frame.assign(slide=range(6), patient_name="anonymous", mrn=list("xxyyzz"))
    assert catalogue_of(frame).group_source == "the column 'mrn'"


def test_columns_that_only_sound_like_groups(frame):
    people = {"label": list("abcdee"), "person_id": [1, 2, 3, 4, 5, 5]}
    for columns in ({"study_id": "NCT01"}, {"person": [0, 0, 0, 1, 1, 1]}, people):
        assert not catalogue_of(frame.assign(**columns)).groups.any()


@pytest.mark.parametrize(
    "values", [[None] * 6, ["Anonymous"] * 6, ["x", "x", None, "n/a", "y", "y"]]
)
def test_blank_groups_are_named(frame, values):
    found = catalogue_of(frame.assign(patient=values))
    assert "blank_groups" in kinds_of(found) and (found.groups == 0).sum() in (2, 6)


@pytest.mark.parametrize("patient", ["", "ANONYMOUS"])
def test_dicom_without_a_patient_is_grouped_by_study(tmp_path, patient):
    for i in range(6):
        pixels = np.full((4, 4), i, np.uint16)
        content = dicom(pixels, PatientID=patient, StudyInstanceUID=f"1.2.{i // 2}")
        write(tmp_path / "ab"[i % 2] / f"{i}.dcm", content)
    for found in (catalogue_of(tmp_path), open_images(tmp_path, DataSettings())):
        assert [found.group(i) for i in range(6)] == ["1.2.0", "1.2.1", "1.2.2"] * 2
        assert (found.group_kind, found.group_source) == ("dicom", "DICOM's StudyInstanceUID")


def test_a_column_of_studies_gives_way_to_their_patients(tmp_path):
    for i in range(8):
        pixels = np.full((4, 4), i, np.uint16)
        write(tmp_path / f"{i}.dcm", dicom(pixels, PatientID=f"P{i // 4}"))
    named = [f"patient{i // 4}_{i}.png" for i in range(8)]
    make_tree(tmp_path, named)
    for paths, word in (([f"{i}.dcm" for i in range(8)], "p"), (named, "patient")):
        rows = "".join(f"{path},{'ab'[i // 4]},s{i // 2}\n" for i, path in enumerate(paths))
        table = write(tmp_path / "table.csv", "path,label,study_id\n" + rows)
        found = catalogue_of(table)
        assert [found.group(i) for i in range(8)] == [f"{word}{i // 4}" for i in range(8)]
        assert catalogue_of(table, group_column="study_id").group(7) == "s3"


def test_real_sets_get_no_false_groups(shared):
    folders = [shared / "data/pacs-mini", *(shared / "data/field").glob("*/")]
    assert [each.name for each in folders if catalogue_of(each).groups.any()] == []
    lists = (shared / "data/pacs-splits").glob("*_test_kfold.txt")
    for lines in (each.read_text().split()[::2] for each in lists):
        for label in (lambda path: path.split("/")[1], lambda path: ""):
            assert not any(groups_in_names([Entry("", label(path), path) for path in lines]))
