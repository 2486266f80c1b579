"""What is at an output's place is not lost."""

import csv
import os
import shutil
from pathlib import Path

import pytest
from studies.plans import write_plan
from support import TINY_FLAGS


@pytest.mark.parametrize(
    "command",
    [
        "predict run {data} --output labels.csv",
        "report run --output run/model.safetensors --format csv",
        "predict run {data} --output run/config.json --overwrite",
        "predict run {data} --output plan.toml",
        "predict run labels.csv --output labels.csv --overwrite",
        "check labels.csv --manifest labels.csv --overwrite",
        "report run --output labels.csv",
        "report run --output table.xlsx",
        "train {data} --weights run --out run --overwrite",
        "train {data} --weights run/model.safetensors --out run --overwrite",
        "export run --timm alone --overwrite",
        "crossval {data} --out mine",
        "sweep plan.toml --out run",
    ],
)
def test_a_command_that_would_destroy_a_file_is_refused(
    command, cli, trained, shapes, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained.path, "run")
    for folder, name in (("alone", "model.safetensors"), ("mine", "report.html")):
        Path(folder).mkdir()
        shutil.copy(trained.path / name, folder)
    Path("labels.csv").write_text("path,label\na.PNG,dog\n", encoding="utf-16")
    write_plan(tmp_path, shapes)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    words = [word.format(data=shapes) for word in command.split()]
    result = cli(*words, *(TINY_FLAGS if words[0] in ("train", "crossval") else ()))
    assert result.code == 2 and result.err.startswith("Error: ")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_links_and_pipes_are_written_through(cli, trained, shapes, tmp_path):
    (tmp_path / "link.csv").symlink_to(tmp_path / "target.csv")
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("link.csv", "link.csv", "pipe"):
        assert cli("predict", trained.path, shapes / "red", "--output", tmp_path / name).code == 0
    assert (tmp_path / "link.csv").is_symlink() and (tmp_path / "pipe").is_fifo()
    assert os.read(reader, 2**16) == (tmp_path / "target.csv").read_bytes() != b""
    os.close(reader)


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("predict {run} {image} --output out.xlsx", "out.xlsx"),
        ("check {data} --manifest out.csv", "out.csv"),
        ("report {run} --output out.md", "out.md"),
        ("explain {run} {image} --out out", "out/*.png"),
    ],
)
def test_an_output_is_replaced_until_it_is_edited(
    command, written, cli, trained, shapes, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    image = next(shapes.glob("red/*/*"))
    words = [word.format(run=trained.path, data=shapes, image=image) for word in command.split()]
    assert [cli(*words).code for _ in range(2)] == [0, 0]
    (file,) = Path().glob(written)
    file.write_bytes(edited := file.read_bytes() + b"mine")
    refused = cli(*words)
    assert refused.code == 2 and "was edited" in refused.err and file.read_bytes() == edited
    assert cli(*words, "--overwrite").code == 0 and file.read_bytes() != edited


def test_a_carriage_return_stays_in_its_cell(cli, trained, shapes, tmp_path):
    image, manifest = next(shapes.glob("red/*/*")), tmp_path / "in.csv"
    manifest.write_text(f'path,note\n{image},"ok\r=1+1"\n', newline="")
    assert cli("predict", trained.path, manifest, "--output", tmp_path / "out.csv").code == 0
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [row["note"] for row in csv.DictReader(file)] == ["ok\r=1+1"]
