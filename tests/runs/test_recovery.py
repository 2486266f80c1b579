"""Each damaged or interrupted state has one message, and following it works."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import TINY_FLAGS, interrupted_at, model_bytes, train_tiny

import afield
from afield import files
from afield.cli.failures import system_failures
from afield.runs import pipeline


@pytest.fixture(scope="module")
def whole(shapes, tmp_path_factory):
    return train_tiny(shapes, tmp_path_factory.mktemp("whole") / "run")


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole.path, tmp_path / "run")


@pytest.fixture
def train(cli, shapes):
    def train(out, *flags):
        return cli("train", shapes, "--holdout", "grey", *TINY_FLAGS, "--out", out, *flags)

    return train


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 1])


def edited(change):
    def damage(path):
        change(document := json.loads(path.read_text()))
        path.write_text(json.dumps(document))

    return damage


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", truncate),
        ("config.json", truncate),
        ("config.json", Path.unlink),
        ("config.json", edited(lambda config: config.pop("afield_version"))),
        ("summary.json", truncate),
        ("summary.json", edited(lambda summary: summary["holdout_accuracy"].clear())),
        ("results.jsonl", truncate),
    ],
)
def test_a_damaged_run_is_named_and_overwrite_mends_it(name, damage, train, run, whole):
    damage(run / name)
    refused = train(run)
    assert refused.code == 2 and f"{run / name} is damaged" in refused.err
    assert "--overwrite" in refused.err and train(run, "--overwrite").code == 0
    assert (run / "model.safetensors").read_bytes() == model_bytes(whole)


@pytest.mark.parametrize("name", ["config.json", "summary.json"])
def test_no_missing_key_raises(name, train, run, monkeypatch):
    monkeypatch.setattr(pipeline, "load_model", lambda *_: None)  # It is sound, and slow to load.
    document, codes = json.loads((run / name).read_text()), set()
    for key in document:
        (run / name).write_text(json.dumps({k: v for k, v in document.items() if k != key}))
        codes.add(train(run).code)
    assert codes == {0, 2}


def test_deleting_a_damaged_checkpoint_starts_the_run_again(shapes, whole, tmp_path):
    with interrupted_at(2):
        train_tiny(shapes, tmp_path)
    truncate(tmp_path / "checkpoint.pt")
    with pytest.raises(afield.AfieldError, match="Delete it"):
        train_tiny(shapes, tmp_path)
    (tmp_path / "checkpoint.pt").unlink()
    assert model_bytes(train_tiny(shapes, tmp_path)) == model_bytes(whole)


def train_while_away(shapes, tmp_path, monkeypatch, part):
    data, calibrate = shutil.copytree(shapes, tmp_path / "data"), pipeline.calibrate

    def move_then_calibrate(*arguments):
        shutil.move(data / part, tmp_path / "away")
        return calibrate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "calibrate", move_then_calibrate)
        return train_tiny(data, tmp_path / "run", set={"data.max_unreadable": 0.5})


def test_a_run_waits_for_a_held_out_domain_that_is_away(shapes, whole, tmp_path, monkeypatch):
    with pytest.raises(afield.AfieldError, match=r"30 of the 30 of 'grey'\. Put them back"):
        train_while_away(shapes, tmp_path, monkeypatch, "grey")
    shutil.move(tmp_path / "away", tmp_path / "data/grey")
    with monkeypatch.context() as patch:
        patch.setattr("afield.training.loop.Trainer._step", None)  # The training was kept.
        run = train_tiny(tmp_path / "data", tmp_path / "run", set={"data.max_unreadable": 0.5})
    assert run.holdout_accuracy == whole.holdout_accuracy and not run.summary["unreadable"]


def test_a_partly_scored_domain_is_recorded(shapes, whole, tmp_path, monkeypatch):
    run = train_while_away(shapes, tmp_path, monkeypatch, "grey/bar")
    assert (run.summary["holdout_unscored"], whole.summary["holdout_unscored"]) == (
        {"grey": 10},
        {},
    )


def test_a_changed_backbone_folder_is_noticed_and_a_moved_one_is_the_same(
    trained, shapes, tmp_path
):
    afield.export(trained, timm=tmp_path / "a")
    with interrupted_at(1):
        train_tiny(shapes, tmp_path / "run", backbone=tmp_path / "a")
    config = shutil.copytree(tmp_path / "a", tmp_path / "b") / "config.json"
    edited(lambda each: each["pretrained_cfg"].update(mean=[0] * 3))(tmp_path / "a/config.json")
    with pytest.raises(afield.AfieldError, match="the backbone folder changed"):
        train_tiny(shapes, tmp_path / "run", backbone=tmp_path / "a")
    assert train_tiny(shapes, tmp_path / "run", backbone=config.parent).holdout_accuracy


def test_an_out_that_cannot_be_a_run_is_refused(train, tmp_path):
    (tmp_path / "sweep.json").write_text("{}")
    for out, cause in ((tmp_path, "holds a sweep"), (tmp_path / ("x" * 300), "too long")):
        refused = train(out)
        assert refused.code == 2 and cause in refused.err


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**46), lambda: bytearray(2**48)])
def test_exhausted_memory_is_one_message(allocate):
    with pytest.raises(afield.AfieldError, match="out of memory"), system_failures():
        allocate()


def test_exhausted_memory_does_not_make_a_checkpoint_damaged(shapes, tmp_path, monkeypatch):
    with interrupted_at(1):
        train_tiny(shapes, tmp_path)
    monkeypatch.setattr(torch, "load", lambda *_, **__: bytearray(2**48))
    with pytest.raises(MemoryError):
        train_tiny(shapes, tmp_path)


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("command", [["--version"], ["list", "methods"]])
def test_output_to_a_full_disk_is_one_message(command):
    with Path("/dev/full").open("w") as full:
        done = python("from afield.cli.app import main; main()", *command, stdout=full)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
    assert "No space left" in done.stderr


KILLED_WRITER = """
import os, pathlib, sys
from afield.cli.failures import system_failures
from afield.files import atomic_path
with system_failures(), atomic_path(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.mark.parametrize("name", ["out.csv", "x" * 255])
def test_a_killed_writer_leaves_nothing_after_the_next_write(name, tmp_path):
    target = tmp_path / name
    assert python(KILLED_WRITER, target, int(signal.SIGTERM)).returncode == 143
    assert not list(tmp_path.iterdir())
    python(KILLED_WRITER, target, int(signal.SIGKILL))
    (left,) = tmp_path.iterdir()
    prefix, _, _ = left.name.rpartition("-")
    living = [f"{prefix}-{os.getppid()}.partial", left.name.replace(files._HOST, "elsewhere")]
    for each in living:
        (tmp_path / each).touch()
    files.write_text(target, "whole")
    assert {path.name for path in tmp_path.iterdir()} == {name, *living}


def test_on_windows_a_write_waits_for_a_reader(tmp_path, monkeypatch):
    replace, refusals = Path.replace, [PermissionError(13, "in use")] * 2

    def replace_or_refuse(*arguments):
        if refusals:
            raise refusals.pop()
        return replace(*arguments)

    monkeypatch.setattr(files, "_ON_WINDOWS", True)
    monkeypatch.setattr(Path, "replace", replace_or_refuse)
    files.write_text(tmp_path / "results.jsonl", "new")
    assert (tmp_path / "results.jsonl").read_text() == "new" and not refusals
