"""The stages of a run, called alone."""

import json
import subprocess
import sys

import pytest
import torch
from studies.plans import write_plan
from support import TINY, train_tiny, weights_of

import afield
from afield.data.checks import inspection
from afield.runs.fit import fit
from afield.runs.inputs import RunInputs
from afield.runs.prepare import prepare, start_runtime
from afield.runs.settings import resolve_settings
from afield.views.findings import Findings
from afield.views.run_report import RunView, write_run_report


def test_fit_gives_the_model_of_train_and_writes_nothing(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = resolve_settings(TINY | {"holdout": "grey", "device": "cpu"})
    with start_runtime(settings.train) as runtime:
        fitted = fit(prepare(RunInputs.open(shapes, settings.data), settings, runtime))
    assert not any(tmp_path.iterdir())
    run = train_tiny(shapes, tmp_path / "run")
    torch.testing.assert_close(dict(fitted.method.state_dict()), weights_of(run), rtol=0, atol=0)
    assert fitted.validation.accuracy == run.validation_accuracy


@pytest.mark.parametrize("study", ["crossval", "sweep"])
def test_a_study_hashes_each_file_once(study, shapes, tmp_path, monkeypatch):
    hashed, inspect = [], inspection._inspect
    monkeypatch.setattr(inspection, "_inspect", lambda *a: hashed.append(a[0]) or inspect(*a))
    if study == "sweep":
        plan = write_plan(tmp_path, shapes, 'holdout = ["red", "grey"]')
        afield.sweep(plan, tmp_path / "out", device="cpu")
    else:
        afield.crossval(shapes, tmp_path / "out", holdout=["red", "grey"], adapt=True, **TINY)
    assert len(list(tmp_path.rglob("summary.json"))) >= 2
    assert len(hashed) == len(set(hashed)) == 120


def test_predicting_imports_nothing_of_training(trained, shapes):
    code = (
        "import afield, sys; afield.load(sys.argv[1]).predict(sys.argv[2]); "
        "print([name for name in sys.modules if name.startswith('afield.training')])"
    )
    command = [sys.executable, "-c", code, trained.path, shapes / "grey/bar"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


def test_a_report_takes_any_summary_key(trained, tmp_path):
    config = json.loads((trained.path / "config.json").read_text())
    summary = trained.summary | {"holdout_seconds": 3.5, "mean_holdout_accuracy": 0.5}
    view = RunView(summary, config, [], Findings.read(trained.path / "findings.json"))
    write_run_report(tmp_path / "report.html", view)
    assert f"{trained.holdout_accuracy['grey']:.1%}" in (tmp_path / "report.html").read_text()
