"""Sweeps on several processes and on Ray, and one run under torchrun."""

import json
import subprocess
import sys

import pytest
import torch
from studies.plans import models_in, write_faulty_method, write_plan
from support import TINY_FLAGS, model_bytes, start_afield, train_tiny, weights_of

import afield
from afield.methods.built_in import BUILT_IN
from afield.studies.sweep.workers import start_local_ray

pytestmark = pytest.mark.slow


@pytest.fixture
def serial(shapes, tmp_path):
    """A plan whose method can be made to kill its process, and its serial sweep."""
    more = f'method = "{write_faulty_method(tmp_path)}"\n[compare]\nstylize = ["none", "tfs"]'
    plan = write_plan(tmp_path, shapes, 'holdout = "grey"\nseeds = 2', more)
    afield.sweep(plan, tmp_path / "serial", progress=False)
    return plan, tmp_path / "serial"


def assert_same_sweep(one, other):
    assert len(models_in(one)) == 4 and models_in(one) == models_in(other)
    assert afield.report(one).cells == afield.report(other).cells


def finished(process):
    out, err = process.communicate(timeout=1800)
    assert process.returncode == 0, err
    return out


def test_ray_gives_the_serial_result_though_a_worker_is_killed(serial, tmp_path):
    plan, expected = serial
    (tmp_path / "fault").write_text("die")
    finished(start_afield("sweep", plan, "--out", tmp_path / "ray", "--ray", "--jobs", 2))
    assert (tmp_path / "killed").exists()
    assert_same_sweep(tmp_path / "ray", expected)


def test_a_sweep_joins_a_running_ray_and_leaves_it_running(serial, tmp_path):
    plan, expected = serial
    address = start_local_ray(num_cpus=2)
    ray = sys.modules["ray"]
    try:
        finished(start_afield("sweep", plan, "--out", tmp_path / "ray", "--ray-address", address))
        assert ray.cluster_resources()["CPU"] == 2
        logs = ray._private.worker.global_worker.node.get_logs_dir_path()
    finally:
        ray.shutdown()
    assert_same_sweep(tmp_path / "ray", expected)
    # The server that would look up cloud metadata addresses never started.
    assert (tmp_path / logs / "raylet.out").exists()
    assert not (tmp_path / logs / "dashboard.log").exists()


def test_a_process_that_dies_takes_only_its_own_run_along(serial, tmp_path):
    plan, expected = serial
    (tmp_path / "fault").write_text("die")
    status = afield.sweep(plan, tmp_path / "jobs", jobs=2, progress=False)
    assert (status.done, status.failed) == (3, 1)
    afield.sweep(plan, tmp_path / "jobs", progress=False)
    assert_same_sweep(tmp_path / "jobs", expected)


def torchrun(*arguments):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launch, "--nproc-per-node", "2", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return finished(subprocess.Popen(command, text=True, **pipes))


EVERY_METHOD = """
import sys
from pathlib import Path
import torch, torch.distributed as dist
sys.path.insert(0, sys.argv[3])
from methods.bench import NARROW
from support import TINY_CNN, interrupted_at, train_tiny
from afield.methods.built_in import BUILT_IN
from afield.training.loop import Trainer

data, out = sys.argv[1], Path(sys.argv[2])
dist.init_process_group("gloo")
settle = Trainer._load_selected

def record_then_settle(trainer):
    torch.save(trainer.method.state_dict(), trainer.checkpoint.with_name(f"{dist.get_rank()}.pt"))
    return settle(trainer)

Trainer._load_selected = record_then_settle
cases = {name: {"method": name} for name in BUILT_IN} | {"cnn": {**TINY_CNN, "stylize": "mixstyle"}}
for name, options in cases.items():
    settings = options.pop("set", {}) | {"data.max_validation": 3} | NARROW.get(name, {})
    options |= {"steps": 3, "eval_every": 2, "set": settings}
    train_tiny(data, out / name, **options)
    with interrupted_at(2):
        train_tiny(data, out / f"{name}-resumed", **options)
    train_tiny(data, out / f"{name}-resumed", **options)
dist.destroy_process_group()
"""


def test_two_processes_keep_equal_weights_and_resume(shapes, tmp_path, pytestconfig):
    (tmp_path / "script.py").write_text(EVERY_METHOD)
    torchrun(tmp_path / "script.py", shapes, tmp_path, pytestconfig.rootpath / "tests")
    for name in (*BUILT_IN, "cnn"):
        first, second = (torch.load(tmp_path / name / f"{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0, msg=name)
        unbroken, resumed = (
            tmp_path / each / "model.safetensors" for each in (name, f"{name}-resumed")
        )
        assert unbroken.read_bytes() == resumed.read_bytes(), name


def test_two_processes_match_one_on_the_joined_batch(shapes, tmp_path):
    settings = ["optim.name=sgd", "optim.fresh_lr=0.05", "model.drop_patches=0"]
    settings.append("train.precision=float32")
    flags = [*TINY_FLAGS, "--stylize=none", "--json", *(f"--set={each}" for each in settings)]
    out = torchrun(
        "-m", "afield", "train", shapes, "--holdout=grey", f"--out={tmp_path}/two", *flags
    )
    one = train_tiny(shapes, tmp_path / "one", stylize="none", set=settings)
    assert json.loads(out)["holdout_accuracy"] == one.holdout_accuracy
    torch.testing.assert_close(weights_of(tmp_path / "two"), weights_of(one))
    assert model_bytes(one) != model_bytes(train_tiny(shapes, tmp_path / "start", steps=0))
