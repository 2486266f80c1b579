import json
import shutil
import signal
import time

import pytest
from support import (
    TINY_FLAGS,
    interrupted_at,
    model_bytes,
    records_text,
    start_afield,
    train_tiny,
)

import afield
from afield.storage.run_folder import locked


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


@pytest.fixture
def data(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


def test_a_finished_run_is_only_read(cli, shapes, tmp_path):
    command = "train", shapes, "--holdout", "grey", "--out", tmp_path, *TINY_FLAGS, "--json"
    first, files = cli(*command).json, snapshot(tmp_path)
    assert cli(*command, "--set", "train.workers=1").json == first
    assert snapshot(tmp_path) == files
    assert first == json.loads((tmp_path / "summary.json").read_text())


@pytest.mark.parametrize("finished", [True, False])
def test_other_settings_or_data_are_refused_by_name(finished, data, tmp_path):
    out = tmp_path / "run"
    if finished:
        train_tiny(data, out)
    else:
        with interrupted_at(2):
            train_tiny(data, out)
    files = snapshot(out)
    with pytest.raises(afield.AfieldError, match=r"train.seed was 0 and is now 1"):
        train_tiny(data, out, seed=1)
    with pytest.raises(afield.AfieldError, match=r'holdout was \["grey"\] and is now \["red"\]'):
        train_tiny(data, out, "red")
    shutil.copy(data / "blue/bar/0.png", data / "red/bar/0.png")
    with pytest.raises(afield.AfieldError, match="the data of domain 'red' has changed"):
        train_tiny(data, out)
    assert {name: files[name] for name in files if name != ".lock"}.items() <= snapshot(out).items()


def test_overwrite_replaces_a_run_and_spares_other_files(shapes, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    old = model_bytes(train_tiny(shapes, tmp_path))
    assert model_bytes(train_tiny(shapes, tmp_path, seed=1, overwrite=True)) != old
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_run_stays_until_its_replacement_has_finished(shapes, tmp_path):
    old = model_bytes(first := train_tiny(shapes, out := tmp_path / "run"))
    (out / "report.html").write_text("signed")
    with interrupted_at(2):
        train_tiny(shapes, out, seed=1, overwrite=True)
    assert train_tiny(shapes, out) == first and model_bytes(first) == old
    second = train_tiny(shapes, out, seed=1)  # It resumes.
    assert second.path == out and model_bytes(second) != old
    assert second.summary["model_id"] == afield.load(out).model_id
    assert second.summary["model_id"] in (out / "report.html").read_text()
    assert (out / "report.kept-1.html").read_text() == "signed"
    assert all(path.is_file() for path in out.iterdir())


def test_a_run_holds_no_picture_of_a_source(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    for number in range(5):  # Wrong labels, so that validation has mistakes to show.
        for domain in ("red", "blue", "green", "grey"):
            (data / domain / f"dot/{number}.png").rename(data / domain / f"bar/x{number}.png")
    out = train_tiny(data, tmp_path / "run", None, steps=0).path
    assert json.loads((out / "findings.json").read_text())["mistakes"]
    assert not any(b"image/jpeg" in path.read_bytes() for path in out.iterdir())


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_someone_elses_files_are_never_replaced(name, shapes, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(afield.AfieldError, match="Choose another --out"):
        train_tiny(shapes, tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == "{}"


def test_a_folder_in_use_is_refused(shapes, tmp_path):
    with locked(tmp_path), pytest.raises(afield.AfieldError, match="in use by another process"):
        train_tiny(shapes, tmp_path)


def test_a_damaged_checkpoint_is_named(shapes, tmp_path):
    with interrupted_at(2):
        train_tiny(shapes, tmp_path)
    content = bytearray((tmp_path / "checkpoint.pt").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "checkpoint.pt").write_bytes(content)
    with pytest.raises(afield.AfieldError, match=r"checkpoint\.pt is damaged"):
        train_tiny(shapes, tmp_path)


def test_a_stop_before_any_of_its_writes_loses_nothing(shapes, tmp_path, monkeypatch):
    unbroken, replace, allowed = (
        train_tiny(shapes, tmp_path / "unbroken"),
        type(tmp_path).replace,
        0,
    )

    def replace_or_stop(source, target):
        if next(budget) == 0:
            raise KeyboardInterrupt
        return replace(source, target)

    while True:
        out, budget = tmp_path / str(allowed), iter(range(allowed, -99, -1))
        monkeypatch.setattr(type(tmp_path), "replace", replace_or_stop)
        try:
            train_tiny(shapes, out)
            break
        except KeyboardInterrupt:
            resumed = train_tiny(shapes, out)
        assert model_bytes(resumed) == model_bytes(unbroken)
        assert records_text(resumed) == records_text(unbroken)
        allowed += 1
    assert allowed >= 8


def test_a_killed_process_resumes_to_the_same_weights(shapes, tmp_path):
    options = {"steps": 60, "eval_every": 7, "set": {"train.checkpoint_seconds": 0}}
    out, results = tmp_path / "killed", tmp_path / "killed/results.jsonl"
    flags = "--steps", 60, "--eval-every", 7, "--set", "train.checkpoint_seconds=0"
    with start_afield(
        "train", shapes, "--holdout", "grey", "--out", out, *TINY_FLAGS, *flags
    ) as child:
        while not (results.exists() and results.read_text()):
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.02)
        child.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(afield.AfieldError, match="in use by another process"):
                train_tiny(shapes, out, **options)
        finally:
            child.kill()
    assert not (out / "summary.json").exists()
    resumed, unbroken = (train_tiny(shapes, path, **options) for path in (out, tmp_path / "whole"))
    assert model_bytes(resumed) == model_bytes(unbroken)
    assert records_text(resumed) == records_text(unbroken)
    assert not list(out.glob("*.partial"))
