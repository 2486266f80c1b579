"""What is at an output's place is not lost."""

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
