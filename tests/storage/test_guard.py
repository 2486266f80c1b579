"""The guard on outputs, apart from any command."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from afield.errors import AfieldError
from afield.storage.outputs import OutputFile, OutputFolder

NAMES = ("result.json", "images.csv", "report.html")


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AFIELD_HOME", str(tmp_path / "home"))


def write_report(folder, text, names=NAMES, kind="evaluation", **options):
    with OutputFolder(folder, kind, NAMES, **options).writing() as staging:
        for name in names:
            (staging / name).write_text(text)


def contents(folder):
    return {file.name: file.read_text() for file in Path(folder).glob("[!.]*")}


def test_a_file_is_replaced_until_someone_edits_it():
    for text in ("first", "second"):
        OutputFile("a.csv", "predictions").write(text)
    shutil.copyfile("a.csv", "copy.csv")
    OutputFile("copy.csv", "predictions").write("third")
    with pytest.raises(AfieldError, match="as a manifest"):
        OutputFile("a.csv", "a manifest")
    early = OutputFile("a.csv", "predictions")
    Path("a.csv").write_text("edited")
    for attempt in (lambda: OutputFile("a.csv", "predictions"), lambda: early.write("late")):
        with pytest.raises(AfieldError, match="was edited"):
            attempt()
    assert Path("a.csv").read_text() == "edited"
    Path("a.csv").chmod(0o600)
    OutputFile("a.csv", "predictions", overwrite=True).write("asked for")
    assert Path("a.csv").read_text() == "asked for" and Path("a.csv").stat().st_mode & 0o77 == 0


def test_a_file_is_known_without_a_cache():
    Path("home").touch()
    try:
        os.setxattr("home", "user.test", b"")
    except (OSError, AttributeError):
        pytest.skip("no extended attributes here")
    OutputFile("a.csv", "predictions").write("first")
    OutputFile(Path("a.csv").rename("b.csv"), "predictions").write("second")
    assert Path("b.csv").read_text() == "second"


def test_an_input_is_never_replaced_under_any_name():
    write_report("out", "first")
    Path("link.csv").symlink_to("out/images.csv")
    with pytest.raises(AfieldError, match="is an input"):
        write_report("out", "second", inputs=[None, ["link.csv"]], overwrite=True)
    with pytest.raises(AfieldError, match="is an input"):
        OutputFile("link.csv", "predictions", inputs=["out/images.csv"], overwrite=True)


@pytest.mark.parametrize("name", ["site.sqlite", "final/model.safetensors", "model.onnx"])
def test_a_folder_given_as_the_model_stands_for_its_files(name):
    (file := Path("model", name)).parent.mkdir(parents=True)
    file.write_text("needed")
    with pytest.raises(AfieldError, match="is an input"):
        OutputFile(file, "predictions", inputs=["model"], overwrite=True)


def test_a_copied_folder_is_replaced_whole_and_the_users_files_stay():
    write_report("first", "old")
    shutil.copytree("first", "out", copy_function=shutil.copyfile)
    Path("out/notes.txt").write_text("mine")
    write_report("out", "new", NAMES[::2])
    assert contents("out") == {"result.json": "new", "report.html": "new", "notes.txt": "mine"}
    Path("out/report.html").write_text("signed")
    with pytest.raises(AfieldError, match=r"report\.html exists, and was edited"):
        write_report("out", "newer")
    with pytest.raises(AfieldError, match="holds an evaluation"):
        write_report("out", "newer", kind="assessment", overwrite=True)
    write_report("out", "newer", overwrite=True)
    kept = {"notes.txt": "mine", "report.kept-1.html": "signed"}
    assert contents("out") == dict.fromkeys(NAMES, "newer") | kept


def test_clearing_leaves_only_the_users_files():
    write_report("out", "old")
    Path("out/notes.txt").write_text("mine")
    OutputFolder("out", "evaluation", NAMES).clear()
    assert contents("out") == {"notes.txt": "mine"}


def test_a_failed_write_changes_nothing():
    write_report("out", "old")
    with pytest.raises(AfieldError, match="Cannot write"):
        write_report("out", "new", [NAMES[0], "missing/file"])
    assert contents("out") == dict.fromkeys(NAMES, "old")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("renames", range(7))
def test_a_kill_at_any_rename_leaves_files_of_one_report(renames):
    write_report("out", "old")
    if (child := os.fork()) == 0:
        real, left = os.replace, iter(range(renames))
        os.replace = lambda *paths: os._exit(9) if next(left, None) is None else real(*paths)
        try:
            write_report("out", "new")
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] != 0
    assert len(set(contents("out").values())) == 1 and NAMES[0] in contents("out")
    write_report("out", "again")
    assert contents("out") == dict.fromkeys(NAMES, "again") and not Path("out/.staging").exists()


def test_writers_at_once_leave_one_report():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write_report("out", str(number)), range(24)))
    assert len(contents("out")) == 3 and len(set(contents("out").values())) == 1
