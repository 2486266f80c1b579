"""afield without the extra `train`, in a fresh environment. `make test-light` makes that."""

import json
import re
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import write_shapes

import afield

pytestmark = [pytest.mark.slow, pytest.mark.light]


@pytest.fixture(scope="module")
def environment(request):
    if not (folder := request.config.getoption("--light")):
        pytest.skip("run by `make test-light`")
    return Path(folder).absolute()


@pytest.fixture(scope="module")
def folder(environment, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("light")
    afield.export(shutil.copytree(trained.path, folder / "run"), folder / "model.onnx")
    write_shapes(folder / "images", {"pink": (240, 150, 190)}, per_class=30)
    return folder


@pytest.fixture
def light(environment, folder):
    def run(line, program="afield", code=0):
        arguments = line.split() if program == "afield" else ["-c", line]
        command = [environment / "bin" / program, *arguments]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
        return result.stderr if code else result.stdout

    return run


def test_it_has_no_torch_and_is_small(environment):
    assert not list(environment.glob("lib/*/site-packages/torch*"))
    files = (each for each in environment.rglob("*") if not each.is_symlink())
    assert sum(each.stat().st_size for each in files) < 500e6


def test_the_commands_work_on_an_onnx_file(light, folder, trained):
    assert "predict" in light("--help") and "erm" in light("list")
    found = json.loads(light("predict model.onnx images --json"))
    expected = afield.predict(trained, folder / "images")
    assert [row["label"] for row in found] == [each.label for each in expected]
    light("check images")
    light("assess model.onnx images --out assessed")
    light("adapt model.onnx images --out adapted")
    light("calibrate model.onnx images --threshold dot=0.4 --out calibrated")
    light("export calibrated --output fixed.onnx --fixed-size")
    light("evaluate fixed.onnx images --robustness --out evaluated")
    assert (folder / "evaluated/report.html").is_file()


@contextmanager
def serving(environment, folder, *arguments):
    """Yield the address that the server prints."""
    command = [environment / "bin/afield", *arguments, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as server:
        try:
            yield next(x[0] for line in server.stdout if (x := re.search(r"http://[\d.:]+", line)))
        finally:
            server.terminate()


def fetch(address, body=None, kind="application/json"):
    request = urllib.request.Request(address, body, {"Content-Type": kind})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read()


def test_the_server_works(environment, folder):
    with serving(environment, folder, "serve", "model.onnx") as address:
        image = (folder / "images/pink/box/0.png").read_bytes()
        assert json.loads(fetch(f"{address}/predict", image, "image/png"))["label"] == "box"


def test_a_site_goes_from_labels_to_a_report_and_a_model(light, environment, folder):
    light("site init model.onnx images --out site")
    program = """
import pathlib, afield
site = afield.Site("site")
for purpose in ("fit", "calibration", "test"):
    site.label({x: pathlib.Path(x).parent.name for x in site.query(30, purpose)})
"""
    light(program, "python")
    with serving(environment, folder, "site", "open", "site", "--no-browser") as address:
        assert b"<script" in fetch(address)
        fetch(f"{address}/api/update", b"{}")
        fetch(f"{address}/api/threshold", b'{"name": "dot", "threshold": 0.4}')
        assert b"<html" in fetch(f"{address}/download/report.html", b"{}")
        assert json.loads(fetch(f"{address}/download/model.onnx.json", b"{}"))["rule"]
        (folder / "site.onnx").write_bytes(fetch(f"{address}/download/model.onnx", b"{}"))
    assert afield.load(folder / "site.onnx").rule.thresholds == {"dot": 0.4}


@pytest.mark.parametrize(
    "line",
    [
        "train images --out new",
        "predict run images",
        "export run --output new.onnx",
        "check images --deep",
        "distill model.onnx images --out new",
        "demo --out new",
    ],
)
def test_a_command_that_needs_more_names_the_extra(line, light, folder):
    assert "extra 'train'" in light(line, code=2)
    assert not list(folder.glob("new*"))


def test_a_python_name_that_needs_more_names_the_extra(light):
    program = """
import afield
calls = [lambda: afield.train("images", out="new"), lambda: afield.load("run")]
for call in [*calls, *(lambda name=name: getattr(afield, name) for name in afield.__all__)]:
    try:
        call()
    except afield.AfieldError as error:
        print(isinstance(error, ImportError) and "extra 'train'" in str(error))
"""
    answers = light(program, "python").split()
    assert set(answers) == {"True"} and len(answers) > 10
