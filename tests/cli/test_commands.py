import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import TINY_FLAGS

import afield
from afield.methods.built_in import BUILT_IN


def test_help_and_import_leave_torch_alone():
    code = (
        "import sys, afield, afield.cli.app\n"
        "try: afield.cli.app.main(['--help'])\n"
        "finally: print({'torch', 'numpy', 'PIL'} & set(sys.modules))"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "predict" in result.stdout and result.stdout.endswith("set()\n")


def test_every_exported_name_resolves():
    assert all(getattr(afield, name) for name in afield.__all__)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train nowhere", "nowhere"),
        ("train empty", "empty"),
        ("train {data} --holdout gray", "Unknown domain 'gray'. Did you mean 'grey'?"),
        ("train {data} --holdout red --source red", "both a --source and a --holdout"),
        ("train {data}/red --holdout red", "none is left"),
        ("train {data} --set optim.lrr=1", "Did you mean 'optim.lr'?"),
        ("train {data} --config nowhere.toml", "nowhere.toml"),
        ("train {data} --config bad.toml", "bad.toml is not valid TOML"),
        ("train {data} --stylize atsf", "Did you mean 'atfs'?"),
        ("train {data} --steps -1", "at least 0"),
        ("train {data} --device gpu", "Unknown device 'gpu'"),
        ("train {data} --backbone vit_micro --weights nowhere.pth", "nowhere.pth"),
        ("train {data} --backbone vit_micro --out bad.toml", "bad.toml is a file"),
        ("evaluate nowhere {data}", "no model at nowhere"),
        ("evaluate {run} {data} --domain gray", "Did you mean 'grey'?"),
        ("predict {run} nowhere", "no file or folder nowhere"),
        ("predict {run} empty", "no readable image in empty"),
        ("predict {run} {data} --output bad.toml/x.csv", "is a file"),
        ("list methds", "Did you mean 'methods'?"),
    ],
)
def test_bad_input_exits_2_with_one_message(
    arguments, cause, cli, shapes, trained, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("bad.toml").write_text("steps: 3")
    result = cli(*(word.format(data=shapes, run=trained.path) for word in arguments.split()))
    assert (result.code, result.out) == (2, "")
    assert result.err.count("Error: ") == 1 and cause in result.err.splitlines()[-1]
    assert not Path("runs").exists()


def test_a_run_ends_with_a_table_and_a_command_that_works(cli, shapes, trained, tmp_path):
    flags = [*TINY_FLAGS, "--weights", trained.path]  # A run at chance suggests nothing.
    result = cli("train", shapes, "--holdout", "grey", "--out", tmp_path / "my run", *flags)
    assert "Step 4/4: loss" in result.err and "\x1b" not in result.err
    assert re.search(r"^ *held out +images .*\n(.*\n)? *grey +30 ", result.out, re.MULTILINE)
    _, _, *command, run, _, flag, _ = shlex.split(result.out.splitlines()[-1])
    assert cli(*command, run, shapes / "grey", flag, tmp_path / "next").code == 0
    assert "balanced" in cli("evaluate", run, shapes).out


def test_a_terminal_gets_a_bar(cli, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda stream: True)
    result = cli("train", shapes, "--out", tmp_path, *TINY_FLAGS, "--json")
    assert result.json["steps"] == 4 and "\x1b[" in result.err and "━" in result.err


def test_the_demo_runs_in_any_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = cli("demo", "--steps", 2, "--json").json
    assert [run["stylize"] for run in runs.values()] == ["none", "atfs"]
    assert len(list(Path("afield-demo/data").rglob("*.png"))) == 1797
    assert f"{runs['atfs']['holdout_accuracy']['pencil']:.1%}" in cli("demo", "--steps", 2).out


def test_list(cli):
    everything = cli("list", "--json").json
    assert list(everything["methods"]) == list(BUILT_IN)
    assert "restran18" in everything["backbones"] and "tfs-vit" in everything["recipes"]
    assert len(everything["benchmarks"]) == 5
    assert cli("list", "irm", "--json").json["settings"]["method.irm_lambda"]["default"] == 100
    assert cli("list", "tfs-vit", "--json").json["settings"]["train.steps"]["default"] == 5000
    assert "optim.lr" in cli("list", "settings").out
