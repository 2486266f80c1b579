"""A sweep whose code, place or files have changed, or whose parent has died."""

import shlex
import shutil
import signal
import time

import pytest
from studies.plans import models_in, write_faulty_method, write_plan
from support import start_afield

import afield
from afield.storage.run_folder import is_locked


def stamps(out):
    return {path.parent.name: path.stat().st_mtime_ns for path in out.glob("runs/*/summary.json")}


def test_the_redo_that_a_changed_method_asks_for_trains_just_its_row(cli, shapes, tmp_path):
    rows = f'[[rows]]\nlabel = "my own"\nmethod = "{write_faulty_method(tmp_path)}"\n'
    plan = write_plan(tmp_path, shapes, more=rows + '[[rows]]\nlabel = "plain"')
    command = "sweep", plan, "--out", tmp_path / "out"
    assert cli(*command).code == 0
    before, code = stamps(tmp_path / "out"), tmp_path / "faulty.py"
    code.write_text(code.read_text().replace("== 2", "== 20"))
    refused = cli(*command)
    cure = shlex.split(refused.err.rpartition("with: ")[2])
    assert refused.code == 2 and cure == ["--redo", "my own"]
    assert "Did you mean 'my own'" in cli(*command, "--redo", "my onw").err
    assert cli(*command, *cure).code == cli(*command).code == 0
    assert len(before.items() & stamps(tmp_path / "out").items()) == 1


def test_a_sweep_moves_with_its_plan_and_backbone(trained, shapes, tmp_path):
    afield.export(trained, timm=tmp_path / "a/backbone")
    plan = write_plan(tmp_path / "a", shapes)
    plan.write_text(plan.read_text().replace("vit_micro", "backbone"))
    afield.sweep(plan, tmp_path / "a/out", progress=False)
    before, moved = stamps(tmp_path / "a/out"), (tmp_path / "a").rename(tmp_path / "b")
    assert afield.sweep(moved / "plan.toml", moved / "out", progress=False).done == 1
    assert stamps(moved / "out") == before


def test_a_damaged_run_counts_as_failed_until_it_is_deleted(cli, shapes, tmp_path):
    command = "sweep", write_plan(tmp_path, shapes), "--out", (out := tmp_path / "out")
    cli(*command)
    models, (run,) = models_in(out), out.glob("runs/*")
    (run / "summary.json").write_text("{}")
    failed = cli(*command)
    assert failed.code == 1 and f"delete {run} instead" in failed.out
    shutil.rmtree(run)
    (out / "sweep.json").write_text('{"format')
    assert "Delete it and start the sweep again" in cli(*command).err
    (out / "sweep.json").unlink()
    assert cli(*command).code == 0 and models_in(out) == models


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_workers_die_with_their_parent(ending, shapes, tmp_path):
    plan = write_plan(tmp_path, shapes, 'holdout = ["red", "grey"]')
    plan.write_text(plan.read_text().replace("steps = 3", "steps = 1000000"))
    with start_afield("sweep", plan, "--out", tmp_path / "out", "--jobs", 2) as parent:
        while len(begun := list(tmp_path.glob("out/runs/*/results.jsonl"))) < 2:
            assert parent.poll() is None, parent.stderr.read()
            time.sleep(0.1)
        parent.send_signal(ending)
        # The workers share the parent's pipes, which close only when all have ended.
        assert "Traceback" not in parent.communicate(timeout=60)[1]
    assert not any(is_locked(path.parent) for path in begun)
    assert afield.sweep_status(tmp_path / "out").waiting == 2
