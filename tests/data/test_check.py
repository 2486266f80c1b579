import json
import os
import shutil
from pathlib import Path

import pytest
import typer
from data.making import catalogue_of, encoded, grid, kinds_of, make_tree, noise, screened, write
from typer.testing import CliRunner

from afield.audit.check import check
from afield.cli.check import check as check_command
from afield.data.checks.screening import Screener
from afield.data.settings import DataSettings
from afield.errors import AfieldError


@pytest.fixture
def root(tmp_path):
    return make_tree(tmp_path / "data", grid("ab", ["cat", "dog"], 10))


def run(*arguments):
    app = typer.Typer()
    app.command()(check_command)
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_clean_data_has_no_problems(root):
    result = run(root, "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout) == {
        "images": 40,
        "classes": ["cat", "dog"],
        "domains": {"a": {"cat": 10, "dog": 10}, "b": {"cat": 10, "dog": 10}},
        "problems": [],
        "error": None,
        "reading": f"Read {root} as folders of classes within folders of domains, so that "
        "a/cat/00.png is of the class 'cat' in the domain 'a'.",
    }
    lines = [line.split() for line in run(root).stdout.splitlines()]
    assert ["cat", "10", "10", "20"] in lines and ["all", "20", "20", "40"] in lines


def test_each_fault_is_found_and_named(root):
    write(root / "a/cat/empty.jpg", b"")
    write(root / "a/cat/cut.jpg", encoded(noise(1, 64), "JPEG")[:1500])
    write(root / "a/cat/icon.png", encoded(noise(2, 4)))
    shutil.copy(root / "a/cat/00.png", root / "a/cat/copy.png")
    shutil.copy(root / "a/cat/01.png", root / "b/cat/copy.png")
    shutil.copy(root / "a/cat/02.png", root / "a/dog/copy.png")
    make_tree(root, ["b/emu/00.png"])
    report = check(root)
    assert sorted((p.kind, p.path.removeprefix(f"{root}{os.sep}")) for p in report.problems) == [
        ("class_in_one_domain", "emu"),
        ("conflicting_labels", str(Path("a/cat/02.png"))),
        ("duplicate", str(Path("a/cat/00.png"))),
        ("duplicate_across_domains", str(Path("a/cat/01.png"))),
        ("missing_class", "a"),
        ("rare_class", "emu"),
        ("tiny", str(Path("a/cat/icon.png"))),
        ("truncated", str(Path("a/cat/cut.jpg"))),
        ("unreadable", str(Path("a/cat/empty.jpg"))),
    ]
    assert all(problem.path in problem.message for problem in report.problems)
    assert (report.images, report.domains["a"], report.error) == (46, {"cat": 13, "dog": 11}, None)
    assert screened(root).problems and set(screened(root).problems) == set(report.problems)
    result = run(root)
    assert result.exit_code == 0
    assert all(problem.message in result.stdout for problem in report.problems)


def test_only_the_full_check_decodes_every_body(root):
    content = bytearray(encoded(noise(0)))
    content[60:90] = bytes(30)
    write(root / "a/cat/rotten.png", content)
    assert (kinds_of(screened(root)), kinds_of(check(root))) == ([], ["unreadable"])


def test_a_class_that_gives_away_the_domain(root):
    make_tree(root, grid("a", ["wolf"], 30) + grid("b", ["wolf"], 1))
    assert [(p.kind, p.path) for p in check(root).problems] == [("class_reveals_domain", "wolf")]


def test_leaks_in_a_given_split(root):
    rows = [
        "a/cat/00.png,cat,a,ann,train",
        "a/cat/01.png,cat,a,ann,val",
        "a/dog/00.png,dog,a,bob,train",
        "b/dog/00.png,dog,b,bob,train",
    ]
    report = check(write(root / "m.csv", "\n".join(["path,label,site,patient,split", *rows])))
    found = {(problem.kind, Path(problem.path)) for problem in report.problems}
    assert ("split_leak", root / "a/cat/01.png") in found
    assert ("group_across_domains", root / "b/dog/00.png") in found


def test_a_class_that_the_given_split_never_trains_on(tmp_path):
    make_tree(tmp_path, grid(["train"], "xy", 5) + grid(["val"], ["x", "images"], 5))
    found = [(p.kind, p.path) for p in check(tmp_path).problems]
    assert found == [("layout", str(tmp_path)), ("untrained_class", "images")]


def test_too_many_unreadable_files_stop_a_run(root):
    for number in range(15):
        write(root / f"b/dog/bad{number:02d}.jpg", b"oops")
    with pytest.raises(AfieldError, match=r"15 of 55 images .*max_unreadable.*bad00\.jpg"):
        screened(root)
    result = run(root, "--json")
    assert isinstance(result.exception, AfieldError)
    assert len(json.loads(result.stdout)["problems"]) == 15
    assert run(root, "--set", "data.max_unreadable=0.5").exit_code == 0

    lenient = screened(root, max_unreadable=0.5)
    assert len(lenient.catalogue) == 40
    assert len(lenient.problems) == 11 and "15 in all" in lenient.problems[-1].message
    assert Screener(catalogue_of(root)).screen(DataSettings(), ["a"]).problems == ()


def test_a_domain_with_nothing_readable_stops_a_run(root):
    write(root / "c/dog/bad.jpg", b"oops")
    with pytest.raises(AfieldError, match="No image of domain 'c'"):
        screened(root)


def test_one_class_is_pointed_out(tmp_path):
    make_tree(tmp_path, grid("ab", ["cat"], 5))
    assert screened(tmp_path).catalogue.classes == ("cat",)
    assert "only the class 'cat'" in check(tmp_path).problems[-1].message


def test_wrong_settings_are_refused(root):
    with pytest.raises(AfieldError, match=r"Did you mean 'data\.layout'"):
        check(root, set={"data.layuot": "classes"})
    with pytest.raises(AfieldError, match=r"Only data\.\*"):
        check(root, set=["train.steps=3"])


def test_names_cannot_drive_the_terminal(root):
    make_tree(root, ["a/\x1b[2J[bold]/00.png"])
    output = run(root).stdout
    assert "\x1b" not in output and r"\x1b[2J[bold]" in output


def test_fingerprints_ignore_location_and_time(root, tmp_path):
    expected = screened(root).fingerprints
    moved = shutil.copytree(root, tmp_path / "moved", copy_function=shutil.copy)
    os.utime(moved / "a/cat/00.png", (0, 0))
    rows = [f"{path},{path.parent.name},{path.parts[-3]}" for path in moved.glob("*/*/*")]
    manifest = write(tmp_path / "m.csv", "\n".join(rows))
    assert screened(moved).fingerprints == screened(manifest).fingerprints == expected


@pytest.mark.parametrize(
    "row",
    [
        "a/cat/01.png,cat,a,ann,train",
        "a/cat/00.png,emu,a,ann,train",
        "a/cat/00.png,cat,a,bob,train",
        "a/cat/00.png,cat,a,ann,val",
        "content",
    ],
)
def test_fingerprints_see_each_change_in_its_own_domain(root, row):
    def fingerprints(first_row):
        rows = ["path,label,domain,group,split", first_row, "b/cat/00.png,cat,b,,"]
        return screened(write(root / "m.csv", "\n".join(rows))).fingerprints

    original = "a/cat/00.png,cat,a,ann,train"
    before = fingerprints(original)
    if row == "content":
        write(root / "a/cat/00.png", encoded(noise("other")))
    after = fingerprints(original if row == "content" else row)
    assert before["a"] != after["a"] and before["b"] == after["b"]
