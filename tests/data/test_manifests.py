import csv
import io
import json
import os
import tempfile
import unicodedata
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from data.making import catalogue_of, counts_of, grid, kinds_of, make_tree, write
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from afield.audit.check import check
from afield.data.names import Part
from afield.data.readers.manifests import table
from afield.errors import AfieldError

HEADER = ["path", "label", "domain"]
LABELS = ["007", "1.0", "NA", "crème brûlée"]
PATHS = grid(["Real World", "art"], LABELS, 2)
EXPECTED = {domain: dict.fromkeys(LABELS, 2) for domain in ("Real World", "art")}


def rows_of(paths):
    return [[path, *path.split("/")[1::-1]] for path in paths]


def text(rows, delimiter=",", newline="\n"):
    return "".join(delimiter.join(row) + newline for row in rows)


def workbook(*sheets, formats=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet(f"sheet {len(book.worksheets) + 1}")
        for row in rows:
            sheet.append(row)
    for cell, format in formats:
        sheet[cell].number_format = format
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def parquet_of(records):
    buffer = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(records), buffer)
    return buffer.getvalue()


def records(rows):
    return [dict(zip(HEADER, row, strict=True)) for row in rows]


FORMS = {
    "csv": lambda rows: text([HEADER, *rows]),
    "tsv": lambda rows: text([HEADER, *rows], "\t"),
    "semicolons and cp1252": lambda rows: text([HEADER, *rows], ";", "\r\n").encode("cp1252"),
    "bom": lambda rows: text([HEADER, *rows]).encode("utf-8-sig"),
    "utf-16": lambda rows: text([HEADER, *rows], "\t", "\r\n").encode("utf-16"),
    "old mac": lambda rows: text([HEADER, *rows], newline="\r"),
    "title": lambda rows: text([["Images, by site", "", ""], [], HEADER, *rows], ";"),
    "sep line": lambda rows: "sep=;\n" + text([HEADER, *rows], ";"),
    "empty rows": lambda rows: text([HEADER, *rows], newline="\n\n,,\n"),
    "padded": lambda rows: text([HEADER, *rows], " \xa0,  ", " \n"),
    "quoted": lambda rows: text([[f'"{cell}"' for cell in row] for row in [HEADER, *rows]], ", "),
    "other names": lambda rows: text([["File Name", "CLASS", "Site"], *rows]),
    "other order": lambda rows: text(r[::-1] for r in [["filepath", "label", "hospital"], *rows]),
    "pandas index": lambda rows: text([["", *HEADER], *([str(i), *r] for i, r in enumerate(rows))]),
    "notes": lambda rows: text([[*HEADER, "note"], *([*r, '"two\nlines, ""ok"""'] for r in rows)]),
    "joined files": lambda rows: text([HEADER, *rows[:5], HEADER, *rows[5:]]),
    "backslashes": lambda rows: text(
        [HEADER, *([".\\" + p.replace("/", "\\"), *r] for p, *r in rows)]
    ),
    "decomposed": lambda rows: unicodedata.normalize("NFD", text([HEADER, *rows])),
    "no header": text,
    "no header, domain first": lambda rows: text([p, d, label] for p, label, d in rows),
    "no header, a split": lambda rows: text([*row[:2], "train"] for row in rows),
    "code fence": lambda rows: f"```csv\r\n{text([HEADER, *rows])}```\r\n",
    "json with a comment": lambda rows: "// {1}\n" + "\n".join(map(json.dumps, records(rows))),
    "no domain column": lambda rows: text(row[:2] for row in [HEADER, *rows]),
    "xlsx": lambda rows: workbook([["About"]], [["My images"], [], HEADER, *rows, [None]]),
    "parquet": lambda rows: parquet_of([{**record, "blob": b"\xff"} for record in records(rows)]),
    "json lines": lambda rows: "\n\n".join(map(json.dumps, records(rows))),
    "json array": lambda rows: json.dumps(records(rows), indent=2),
    "json with scores": lambda rows: json.dumps([r | {"labels": {"a": 1}} for r in records(rows)]),
    "json on one line": lambda rows: json.dumps(records(rows)),
    "list": lambda rows: text((row[:2] for row in rows), " "),
    "list with header": lambda rows: "# mine\n" + text((r[:2] for r in [HEADER, *rows]), "  "),
    "list with tabs": lambda rows: text((row[:2] for row in rows), "\t"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_tree(tmp_path_factory.mktemp("data"), PATHS)


def read(root, content, /, **settings):
    return catalogue_of(write(root / "manifest.txt", content), **settings)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_folders_catalogue(root, form):
    catalogue = read(root, form(rows_of(PATHS[::-1])))
    notes = ["encoding"] if form is FORMS["semicolons and cp1252"] else []
    assert (counts_of(catalogue), kinds_of(catalogue)) == (EXPECTED, notes)
    assert [catalogue.key(index) for index in range(len(catalogue))] == PATHS


def test_pacs_mini_is_the_same_in_every_form(shared, tmp_path):
    folder = shared / "data" / "pacs-mini"
    expected = check(folder).domains
    assert [sum(counts.values()) for counts in expected.values()] == [210] * 4
    rows = rows_of(path.relative_to(folder).as_posix() for path in folder.glob("*/*/*"))
    for name, form in FORMS.items():
        assert counts_of(read(tmp_path, form(rows), root=str(folder))) == expected, name


def test_numbers_stay_as_typed(root):
    lines = [f'{{"path": "{PATHS[0]}", "label": {label}}}' for label in ("1.0", "1", "1.50")]
    assert read(root, "\n".join(lines)).classes == ("1", "1.0", "1.50")
    for label in (7, 1.0):
        assert read(root, parquet_of([{"path": PATHS[0], "label": label}])).classes == (str(label),)
    rows = [HEADER[:2], [PATHS[0], 7], [PATHS[1], 1], [PATHS[2], 1], [PATHS[3], 2.5]]
    shown = workbook(rows, formats=[("B2", "000"), ("B3", "0.0")])
    assert read(root, shown).classes == ("007", "1", "1.0", "2.5")


def test_a_list_may_have_numbers_and_domains(root):
    numbered = [[path, str(LABELS.index(label)), domain] for path, label, domain in rows_of(PATHS)]
    expected = {domain: dict.fromkeys("0123", 2) for domain in EXPECTED}
    assert counts_of(read(root, text(numbered, " "))) == expected
    assert counts_of(read(root, text((row[:2] for row in numbered), " "))) == expected
    assert read(root, text((row[:2] for row in numbered[8:]), " ")).domains == ("art",)


def test_folders_that_say_nothing_of_the_labels_are_no_domains(root):
    catalogue = read(root, text([path, "xy"[i % 2]] for i, path in enumerate(PATHS)))
    assert (catalogue.domains, kinds_of(catalogue)) == (("manifest",), ["one_domain"])


def test_absolute_paths(root, tmp_path):
    rows = [[str(root / path), label] for path, label, _ in rows_of(PATHS)]
    assert counts_of(read(tmp_path, text(rows))) == EXPECTED


def test_groups_and_splits(root):
    rows = [[PATHS[0], "a", "7", "Train"], [PATHS[1], "a", "7.0", "valid"], [PATHS[2], "a", "", ""]]
    content = text([["image", "dx", "Patient ID", "split"], *rows])
    catalogue = read(root, content)
    assert catalogue.parts.tolist() == [Part.TRAIN, Part.VALIDATION, Part.NONE]
    assert catalogue.groups[0] == catalogue.groups[1] != catalogue.groups[2] == 0
    ignoring = read(root, content, group_column="-", split_column="-")
    assert not ignoring.groups.any() and not ignoring.parts.any()


def test_columns_and_sheets_can_be_named(root):
    rows = [["Bild", "Art", "label"], *rows_of(PATHS)]
    names = {"path_column": "bild", "label_column": "Art", "domain_column": "label"}
    assert counts_of(read(root, text(rows, ";"), **names)) == EXPECTED
    assert counts_of(read(root, workbook(rows[:2], rows), sheet="sheet 2", **names)) == EXPECTED
    with pytest.raises(AfieldError, match="Did you mean 'Bild'"):
        read(root, text(rows), **names | {"path_column": "Bilt"})


def test_spellings_of_a_domain_are_merged(root):
    catalogue = read(root, text([HEADER, *([PATHS[0], "x", d] for d in ("A b", "A b", "a_B."))]))
    assert (catalogue.domains, kinds_of(catalogue)) == (("A b",), ["merged_domain"])


def labelled(labels, ascii_rows=0):
    """A manifest that ends in these labels, with no final newline."""
    rows = [[PATHS[0], label] for label in ["dog"] * ascii_rows + labels]
    return text([HEADER[:2], *rows]).rstrip()


WESTERN = [
    "café",
    "año",
    "Äpfel",
    "à",
    "Öl",
    "éléphant",
    "maçã",
    "Þór",
    "20\xa0°C",
    "10×10",
    "l’eau",
]
ENCODED = [
    *(("cp1252", [label]) for label in WESTERN),
    ("cp1252", ["„groß“", "“A”", "Århus"]),
    *(
        (encoding, ["crème", "猫", "кошка"])
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
    ),
    ("utf-16-le", ["cat"]),
    ("shift_jis", ["良品", "キズ", "汚れ"]),
    ("gbk", ["正常", "划痕", "不合格"]),
    ("cp1251", ["кошка", "собака"]),
    ("cp1251", ["кот", "пёс"]),
]


@pytest.mark.parametrize(("encoding", "labels"), ENCODED)
def test_the_encoding_is_detected(root, encoding, labels):
    assert set(read(root, labelled(labels).encode(encoding)).classes) == set(labels)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_non_ascii_byte_may_come_late(root, encoding):
    content = labelled(["café"], ascii_rows=15_000).encode(encoding)
    assert len(content) > 300_000 and read(root, content).classes == ("café", "dog")


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [("cp1250", ["żółw", "koń"]), ("shift_jis", ["猫", "犬"]), ("gbk", ["猫", "狗"])],
)
def test_a_guess_is_shown_with_the_classes_that_it_gives(root, encoding, labels):
    content = labelled(labels).encode(encoding)
    guessed = read(root, content)
    (note,) = (problem.message for problem in guessed.problems if problem.kind == "encoding")
    assert all(name in note for name in guessed.classes) and "data.encoding" in note
    taken = note.split("is read as ")[1].split(".")[0]
    assert read(root, content, encoding=taken).classes == guessed.classes
    named = read(root, content, encoding=encoding)
    assert set(named.classes) == set(labels) and "encoding" not in kinds_of(named)
    assert "encoding" not in kinds_of(read(root, labelled(labels).encode("utf-16")))


def test_the_encoding_can_be_named(root):
    content = labelled(["żółw", "koń"]).encode("cp1250")
    assert read(root, content, encoding="cp1250").classes == ("koń", "żółw")
    with pytest.raises(AfieldError, match=r"manifest.txt, row 2: the label .* undecodable"):
        read(root, content, encoding="utf-8")
    with pytest.raises(AfieldError, match=r"manifest.txt is not valid utf-16: .*truncated"):
        read(root, labelled(["dog"]).encode("utf-16") + b"\n", encoding="utf-16")
    for unknown in ("klingon", "base64"):
        with pytest.raises(AfieldError, match=f"Unknown data.encoding '{unknown}'"):
            read(root, content, encoding=unknown)


GOOD = f"{PATHS[0]},x,a\n"
WRONG = [
    ("", "is empty"),
    ("path,label\n", "lists no images"),
    ("foto,tier,ort\n7,x,a", r"row 1: no column .* path.*foto, tier, ort.*data\.path_column"),
    (f"path,tier,ort\n{GOOD}", r"row 1: no column .* label"),
    (f"path,class,category\n{GOOD}", r"row 1: 'class' .* 'category' .* data\.label_column"),
    (f"path,label,label\n{GOOD}", "row 1: .*column 2.*column 3"),
    (f"x,{GOOD}", "row 1: there is no header"),
    (f"path,label,domain\n{GOOD}\nb.png,,a\n", "row 4: the label is empty"),
    (f"path,label,domain\n{GOOD}b.png,x\n", "row 3: the domain is empty"),
    (f"path,label,domain\n{GOOD}b,c.png,x,a\n", "row 3: there are more cells"),
    (f'path,label,note\n{GOOD}b.png,x,"5 inch\n{GOOD}{GOOD}', "row 3: a quote is not closed"),
    (f"path,label,split\n{GOOD}", "row 2: the split 'a' is not train"),
    ("path,label\nhttps://example.org/a.png,x\n", "row 2: .* is a URL"),
    ("path,label\nnowhere/a.png,x\n", r"None of the files .* data\.root"),
    (f"path,label\n{'a' * 5000},x\n", "row 2: .* over the limit"),
    ("a.png big dog\nb.png small cat\n", "row 1: 'big dog' may be one label, or"),
    ("a.png dog\nb.png\n", "row 2: the label is empty"),
    ('{"path": "a.png", "label": "x"}\n{"path": oops}\n', "row 2: this is not valid JSON"),
    ('{"path": "a.png", "label": [{"x": 1}]}', "row 1: the label is a list"),
    ('{"path": "a.png", "label": null}', "row 1: the label is empty"),
    ('{"a":' * 100_000, "row 1: .*nested too deeply"),
    (b"\xd0\xcf\x11\xe0" + bytes(100), "xls"),
    (b"PK\x03\x04 cut short", "Save it again"),
    (f"path,label,domain\n{GOOD}\0\0{GOOD}", "row 3: there is a NUL"),
    ("path,label\n" + "a" * 2**21, "row 2: the line is over the limit"),
    (parquet_of([{"path": "a.png", "label": label} for label in ("x", None)]), "row 2: .* empty"),
    (parquet_of([{"path": "a.png", "label": {"x": 1}}]), "row 1: the label is a list"),
    (b"PAR1 cut short", "as Parquet"),
    (parquet_of([{"image": {"bytes": b""}, "label": 0}]), "holds images, not their paths"),
    (workbook([HEADER], [HEADER]), r"'sheet 1', 'sheet 2' .* data\.sheet"),
    (workbook([["Title"], HEADER, ["a.png", None, "a"]]), "row 3: the label is empty"),
]


@pytest.mark.parametrize(("content", "message"), WRONG, ids=[message for _, message in WRONG])
def test_a_wrong_file_gets_its_row_and_cause(root, content, message):
    with pytest.raises(AfieldError, match=message) as raised:
        read(root, content)
    assert "manifest.txt" in str(raised.value)


@pytest.mark.parametrize(
    "form", ["csv", "xlsx", "parquet", "json lines", "list", "json on one line"]
)
def test_too_many_rows_are_refused(root, monkeypatch, form):
    monkeypatch.setattr(table, "MAX_ROWS", 10)
    with pytest.raises(AfieldError, match="limit of 10 rows"):
        read(root, FORMS[form](rows_of(PATHS)))


def test_too_many_bytes_are_refused_unread(tmp_path, monkeypatch):
    path = write(tmp_path / "large.csv", "path,label\n")
    os.truncate(path, table.MAX_BYTES + 1)
    with pytest.raises(AfieldError, match="limit of 256 MiB"):
        catalogue_of(path)
    monkeypatch.setattr(table, "MAX_BYTES", 2**20)
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(3 * 2**20))
    with pytest.raises(AfieldError, match="limit of 1 MiB"):
        catalogue_of(tmp_path / "bomb.xlsx")


PIECES = [*HEADER, "split", "train", "art/NA/00.png", "a.png", "NA", "..", "~", "é", "\0", "#"]
PIECES += [*",;\t|\"'\n\r {}[]:\\/", '{"path":', '"label":', "path,label\n", "art/NA/00.png,x\n"]


@given(st.binary(max_size=60) | st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_file_gives_a_catalogue_or_a_clear_error(root, content):
    try:
        catalogue = read(root, content)
    except AfieldError as error:
        assert "manifest.txt" in str(error)
    else:
        assert catalogue.counts().sum() == len(catalogue) > 0


@given(st.sampled_from(sorted(FORMS)), st.data())
def test_any_damaged_manifest_gives_a_catalogue_or_a_clear_error(root, name, data):
    content = FORMS[name](rows_of(PATHS))
    content = bytearray(content.encode() if isinstance(content, str) else content)
    content[data.draw(st.integers(0, 9999)) % len(content)] = data.draw(st.integers(0, 255))
    try:
        assert len(read(root, bytes(content))) >= len(PATHS) - 1
    except AfieldError as error:
        assert "manifest.txt" in str(error)


LABEL_CHARACTERS = st.characters(categories=["L", "N", "P", "S"], exclude_characters="|")


@given(st.lists(st.text(LABEL_CHARACTERS, min_size=1), min_size=1))
def test_any_label_survives_a_csv_writer(labels):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "a.png"), b"")
        with Path(folder, "m.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([HEADER[:2], *(["a.png", label] for label in labels)])
        catalogue = catalogue_of(Path(folder, "m.csv"), exact_names=True, multi_label="never")
    assert set(catalogue.classes) == {unicodedata.normalize("NFC", label) for label in labels}


def test_a_stray_byte_in_utf_8_is_shown_and_can_be_overruled(tmp_path):
    make_tree(tmp_path, ["0.png", "1.png"])
    text = "path,label,note\n0.png,café,\n1.png,tea,@\n"
    table = write(tmp_path / "stray.csv", text.encode().replace(b"@", b"\x92"))
    found = catalogue_of(table)
    (note,) = (each.message for each in found.problems if "not Unicode" in each.message)
    assert all(name in note for name in found.classes) and "data.encoding=utf-8" in note
    assert catalogue_of(table, encoding="utf-8").classes == ("café", "tea")
    assert catalogue_of(write(table, text.encode("utf-32"))).classes == ("café", "tea")
