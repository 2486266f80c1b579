"""The feature cache saves time, and changes nothing else."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from support import TINY, TINY_CNN, model_bytes, records_text, train_tiny
from torch import nn

import afield
from afield.inference import extract
from afield.inference.cache import LIMIT_VARIABLE, FeatureCache, cache_file


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AFIELD_HOME", str(tmp_path / "home"))


@pytest.fixture
def computed(monkeypatch):
    """The images that went through a backbone outside training."""
    seen, forward = [], extract._start

    def counted(model, pixels, *more):
        seen.extend({each.tobytes() for each in pixels})
        return forward(model, pixels, *more)

    monkeypatch.setattr(extract, "_start", counted)
    return seen


def rows(count, start=0):
    return {b"%32d" % i: np.full(768, i, np.float32) for i in range(start, start + count)}


@pytest.mark.parametrize("options", [{"steps": 0}, {"steps": 2}, TINY_CNN | {"steps": 0}])
def test_a_run_is_the_same_with_the_cache_off_empty_half_full_and_full(
    options, shapes, tmp_path, monkeypatch
):
    options = options | {"stylize": "none"}
    runs = [train_tiny(shapes, tmp_path / name, **options) for name in ("empty", "full")]
    with sqlite3.connect(cache_file()) as database:
        assert database.execute("DELETE FROM features WHERE rowid % 2").rowcount > 20
    runs.append(train_tiny(shapes, tmp_path / "half", **options))
    afield.clear_cache()
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    runs.append(train_tiny(shapes, tmp_path / "off", **options))
    assert not cache_file().exists()
    findings = [(run.path / "findings.json").read_text() for run in runs]
    assert len({*zip(map(model_bytes, runs), map(records_text, runs), findings, strict=True)}) == 1


def test_folds_runs_and_commands_share_it(shapes, tmp_path, computed):
    options = TINY | {"steps": 0, "progress": False}
    first = afield.crossval(shapes, tmp_path / "first", **options)
    once = len(computed)
    second = afield.crossval(shapes, tmp_path / "second", **options)
    assert first.holdout_accuracy == second.holdout_accuracy
    moved = shutil.copytree(shapes, tmp_path / "moved")
    scores = afield.evaluate(tmp_path / "first/folds/4-red", moved, progress=False)
    assert scores.accuracy["red"] == first.holdout_accuracy["red"]
    afield.adapt(tmp_path / "first", shapes / "grey", tmp_path / "adapted", progress=False)
    assert len(computed) == once >= 120


def test_misses_are_pooled_and_keep_their_places(trained, computed):
    model = afield.load(trained).module
    pixels = list(np.random.default_rng(0).integers(0, 256, (19, 16, 16, 3), np.uint8))
    order = [[0, 1, 2, 3], [4, 5, 5, 6], [], [7, 8, 9, 10], [11, 12, 13, 14], [15, 16, 17, 0], [18]]
    batches = [(tag, [pixels[i] for i in each]) for tag, each in enumerate(order)]
    list(extract.extract(model, [(0, pixels[:8:2]), (1, pixels[8:16:2])], cached=True))
    computed.clear()
    found = list(extract.extract(model, batches, cached=True))
    assert len(computed) == 19 - 8
    for (tag, *arrays), (own_tag, *own) in zip(found, extract.extract(model, batches), strict=True):
        assert tag == own_tag and [a.tolist() for a in arrays] == [a.tolist() for a in own]


@pytest.mark.parametrize("change", ["weights", "mean", "precision", "hook"])
def test_another_model_gets_its_own_features(change, trained):
    from dataclasses import replace

    import torch

    model, batch = afield.load(trained).module, [(0, [np.full((16, 16, 3), 99, np.uint8)])]
    ((*_, before),) = extract.extract(model, batch, cached=True)
    if change == "weights":
        model.backbone.network.norm.bias.data += 1
    elif change == "mean":
        model.backbone.spec = replace(model.backbone.spec, mean=(0.0, 0.0, 0.0))
    elif change == "precision":
        model.backbone.compute_in(torch.bfloat16)
    else:
        model.backbone.register_forward_hook(lambda module, inputs, output: -output)
    ((*_, after),), ((*_, right),) = (
        extract.extract(model, batch, cached=c) for c in (True, False)
    )
    assert after.tolist() == right.tolist() != before.tolist()


def test_a_users_module_is_not_cached_since_its_code_may_change(shapes, tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
    train_tiny(shapes, tmp_path / "run", backbone=module, steps=0, stylize="none")
    assert not cache_file().exists()


def test_the_oldest_entries_go_when_it_is_full():
    cache = FeatureCache("", 400_000)
    for start in range(0, 300, 10):
        cache.put(rows(10, start))
    kept = [int(key) for key in cache.get(rows(300))]
    assert kept == list(range(kept[0], 300)) and len(kept) > 60
    assert cache_file().stat().st_size <= 400_000


@pytest.mark.parametrize("damage", ["entry", "header", "middle", "truncated", "schema"])
def test_damage_is_a_miss_and_heals(damage):
    cache, stored = FeatureCache("", 10**8), rows(50)
    cache.put(stored)
    raw = cache_file().read_bytes()
    half = len(raw) // 2
    cache_file().write_bytes(
        {
            "entry": raw.replace(np.full(8, 7, "<f4").tobytes(), bytes(32), 1),
            "header": b"junk" + raw[4:],
            "middle": raw[:half] + b"\xff" * 9000 + raw[half + 9000 :],
            "truncated": raw[:half],
            "schema": raw.replace(b"checksum", b"check\xffum"),
        }[damage]
    )
    found = cache.get(stored)
    assert len(found) < 50 and all((row == stored[key]).all() for key, row in found.items())
    cache.put(stored)
    assert [row[0] for row in cache.get(stored).values()] == list(range(50))


def test_a_home_that_cannot_be_written_costs_only_time(trained, shapes, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AFIELD_HOME", str(tmp_path / "file/home"))
    assert afield.evaluate(trained, shapes, domain="grey").accuracy == trained.holdout_accuracy


WRITER = """
import itertools, sys, numpy as np
from afield.inference.cache import FeatureCache
cache = FeatureCache("", 2_000_000)
for turn in itertools.count():
    rows = {b"%32d" % (i % 900): np.full(768, i % 900, "f4") for i in range(8 * turn, 8 * turn + 8)}
    assert all((row == rows[key]).all() for key, row in cache.get(rows).items())
    cache.put(rows)
    if turn == 120:
        print(flush=True)
"""


def test_processes_share_it_and_may_be_killed():
    command = [sys.executable, "-c", WRITER]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    lines = [writer.stdout.readline() for writer in writers]
    for writer in writers:
        writer.kill()
        writer.communicate()
    assert all(lines)
    found = FeatureCache("", 2_000_000).get(rows(900))
    assert len(found) > 300 and all((row == int(key)).all() for key, row in found.items())


def test_the_command_shows_and_clears_it(cli, monkeypatch):
    FeatureCache("", 10**8).put(rows(100))
    assert cli("cache", "--json").json["bytes"] > 100 * 768 * 4
    assert cli("cache", "--clear", "--json").json["bytes"] == 0
    monkeypatch.setenv(LIMIT_VARIABLE, "lots")
    assert f"{LIMIT_VARIABLE} must be a number" in cli("cache").err


def test_it_is_private_even_if_an_earlier_release_made_it(tmp_path, monkeypatch):
    monkeypatch.delenv("AFIELD_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for _ in ("new", "existing"):
        FeatureCache("model", 10**6).put({b"key": np.ones(3)})
        for path in (cache_file(), cache_file().parent):
            assert path.stat().st_mode & 0o77 == 0
            path.chmod(0o755)


def test_a_lock_that_is_never_lifted_is_waited_for_once(monkeypatch, caplog):
    monkeypatch.setattr("afield.inference.cache._LOCK_SECONDS", 0.01)
    monkeypatch.setattr("afield.inference.cache._paused_until", {})
    features = FeatureCache("model", 10**6)
    features.put({b"key": np.ones(3)})
    with closing(sqlite3.connect(cache_file())) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert [features.get([b"key"]) for _ in range(3)] == [{}] * 3
    assert caplog.text.count("has locked") == 1
