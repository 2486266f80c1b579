"""Pin a release: store what it writes and computes, for the tests in this folder.

From the root of this repository, with a checkout of the release in RELEASE:

    PYTHONPATH=RELEASE/src:tests python tests/release/make_fixtures.py COMMIT

This writes tests/release/COMMIT/. Commit that folder; the tests find it by its expected.json.
Never generate an existing folder again to make a test pass: users hold files like these.

Everything runs in a temporary folder with relative paths, so that the files work anywhere.
"""

import contextlib
import io
import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from release import interface
from safetensors.torch import save_file
from support import COLOURS, interrupted_at, write_shapes

import afield

HERE = Path(__file__).resolve().parent
RELEASE = Path(afield.__file__).resolve().parents[2]

TINY = {"backbone": "backbone", "image_size": 16, "batch_size": 4, "device": "cpu"}
FLOAT32 = {"train.precision": "float32"}
PLAN_PATH = "plan.toml"
# A plan makes a plain folder name absolute, and that path goes into the runs' names and models.
# With the prefix the name stays as typed, and a local folder is still preferred to the Hub.
PLAN = """\
data = "data"
holdout = "grey"
seeds = 2

[settings]
backbone = "hf-hub:backbone"
image_size = 16
batch_size = 4
steps = 4
device = "cpu"
train.precision = "float32"

[compare]
stylize = ["none", "tfs"]
"""
TINY_FLAGS = "--backbone backbone --image-size 16 --batch-size 4 --device cpu"
TINY_FLAGS += " --set train.precision=float32"
# `demo` is slow, `download` needs the network, and `pretrain` prints what `train` does.
JSON_COMMANDS = [
    "check data",
    f"train data --holdout grey --out new --steps 2 {TINY_FLAGS}",
    "evaluate run data",
    "predict run data/grey/bar/0.png --top 2 --novelty",
    f"crossval data --out crossval --folds 2 --adapt --steps 4 {TINY_FLAGS}",
    f"sweep {PLAN_PATH} --out sweep --dry-run",
    "status sweep",
    "report sweep",
    "explain run data/grey/bar/0.png --out maps --point 4,4",
    "restyle run data/grey/bar/0.png --out sheets",
    "adapt run data/grey --out adapted-again",
    "adapt run data/grey --labels data/grey --out labelled-again",
    "assess run data/grey --out assessment-again",
    "calibrate run data/grey --recall bar=0.5 --out calibrated-again",
    f"crossval data --out kfold --kfold 2 --no-final --steps 4 {TINY_FLAGS}",
    "export run --output again.onnx",
    "export run --timm exported",
    "list",
    "list settings",
]


def main(commit):
    if subprocess.run(["git", "diff", "--quiet", commit, "--", "src"], cwd=RELEASE).returncode:
        sys.exit(f"The afield that is imported is not that of {commit}.")
    if (target := HERE / commit).exists():
        sys.exit(f"{target} exists already.")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["AFIELD_HOME"] = str(Path(temporary, "home"))
        work = Path(temporary).resolve() / "fixtures"
        work.mkdir()
        with contextlib.chdir(work):
            write_fixtures()
            tidy(work)
        shutil.copytree(work, target)


def write_fixtures():
    write_shapes(Path("data"), per_class=8)
    write_backbone(Path("backbone"))
    Path(PLAN_PATH).write_text(PLAN)

    options = training(steps=8)
    run = afield.train(out="run", **options)
    afield.restyle("run", "data/grey/bar/0.png", "../sheets", fit_images=8)
    afield.adapt("run", "data/grey", "adapted")
    afield.adapt("run", "data/grey", "labelled", labels="data/grey")
    afield.calibrate("labelled", write_site(), "calibrated", recall={"bar": 0.8}, max_error=0.2)
    afield.export("run", "run.onnx")
    afield.export("run", "int8.onnx", int8=True)
    afield.export("calibrated", "calibrated.onnx")
    afield.assess("run", "data/grey", "assessment")
    models = "run", "adapted", "labelled", "calibrated", "crossval"
    models += "run.onnx", "int8.onnx", "calibrated.onnx"
    expected = {
        "run": {"options": options, "summary": run.summary},
        "evaluation": afield.evaluate("run", "data", out="evaluation").to_json(),
        "interrupted": write_interrupted_run(),
        "crossval": write_crossval("crossval", folds=2, adapt=True),
        "kfold": write_crossval("kfold", kfold=2, final=False),
        "sweeps": {"sweep": write_sweep("sweep")},
        "predictions": {name: predictions(name) for name in models},
    }
    write_json("expected.json", expected)
    write_json("interface.json", describe_interface())


def write_site():
    """Images that no model has seen, enough for a decision rule."""
    return write_shapes(Path("..", "site"), {"grey": COLOURS["grey"]}, per_class=30, seed=1)


def write_backbone(folder, width=12, depth=6):
    """A random DINOv2 in the transformers format, which afield treats as pretrained."""
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 17, width),
        "embeddings.patch_embeddings.projection.weight": (width, 3, 4, 4),
        "embeddings.patch_embeddings.projection.bias": (width,),
        "layernorm.bias": (width,),
    }
    scales = ["layernorm.weight"]
    linears = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    linears += ["attention.output.dense", "mlp.fc1", "mlp.fc2"]
    for block in (f"encoder.layer.{number}" for number in range(depth)):
        shapes |= {f"{block}.{name}.weight": (width, width) for name in linears}
        shapes |= {f"{block}.{name}.bias": (width,) for name in (*linears, "norm1", "norm2")}
        scales += [f"{block}.norm{number}.weight" for number in (1, 2)]
        scales += [f"{block}.layer_scale{number}.lambda1" for number in (1, 2)]
    torch.manual_seed(0)
    tensors = {name: 0.2 * torch.randn(shape) for name, shape in shapes.items()}
    folder.mkdir()
    save_file(tensors | {name: torch.ones(width) for name in scales}, folder / "model.safetensors")
    config = {"model_type": "dinov2", "image_size": 16, "patch_size": 4, "mlp_ratio": 1}
    config |= {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": 2}
    write_json(folder / "config.json", config)


def training(settings=None, **more):
    return {"data": "data", "holdout": "grey", **TINY, "set": FLOAT32 | (settings or {}), **more}


def write_interrupted_run(step=390):
    """The default recipe at its own length, stopped shortly before its end."""
    options = training({"train.checkpoint_seconds": 0})
    with interrupted_at(step):
        afield.train(out="interrupted", **options)
    run = afield.train(out=shutil.copytree("interrupted", "../resumed"), **options)
    return {"options": options} | result_of(run.path)


def write_crossval(name, **more):
    options = {"data": "data", "steps": 4, "set": FLOAT32, **TINY, **more}
    return {"options": options, "result": afield.crossval(out=name, **options).to_json()}


def write_sweep(name):
    """A sweep with its last run missing, and what this release makes of it."""
    afield.sweep(PLAN_PATH, name)
    places = read_json(f"{name}/sweep.json")["places"]
    missing = places[-1]["run"]
    shutil.rmtree(f"{name}/runs/{missing}")
    before = afield.report(name).to_json()
    copy = shutil.copytree(name, Path("..", name))
    assert afield.sweep(PLAN_PATH, copy).done == len(places)
    return {
        "plan": PLAN_PATH,
        "missing": missing,
        "report_before": before,
        "report_after": afield.report(copy).to_json(),
    } | result_of(copy / "runs" / missing)


def result_of(run):
    return {
        "settings": read_json(Path(run, "config.json"))["settings"],
        "summary": read_json(Path(run, "summary.json")),
        "records": list(map(json.loads, Path(run, "results.jsonl").read_text().splitlines())),
    }


def predictions(run):
    images = sorted(path.as_posix() for path in Path("data").glob("*/*/0.png"))
    fields = "label", "confidence", "probabilities", "novelty", "review"
    return {
        image: {name: getattr(each, name) for name in fields}
        for image, each in zip(images, afield.predict(run, images), strict=True)
    }


def describe_interface():
    names = json.loads(run_cli("list", "--json"))
    method_settings = {
        method: json.loads(run_cli("list", method, "--json"))["settings"]
        for method in names["methods"]
    }
    commands = JSON_COMMANDS
    with contextlib.chdir(shutil.copytree(".", "../commands")):
        outputs = {each: json.loads(run_cli(*shlex.split(each), "--json")) for each in commands}
    return {
        "commands": interface.describe_commands(run_cli),
        "api": interface.describe_api(interface.public_instances("run")),
        "method_settings": {
            method: {key: each["default"] for key, each in settings.items()}
            for method, settings in method_settings.items()
        },
        "settings": sorted(json.loads(run_cli("list", "settings", "--json"))["settings"]),
        "json_keys": {each: sorted(interface.key_paths(outputs[each])) for each in commands},
    }


def tidy(work):
    """Delete the files that afield never reads back, and take out this machine's paths."""
    reports = ("assessment", "evaluation")  # Whole, since a later release may replace them.
    pages = [path for path in work.rglob("report.html") if path.parent.name not in reports]
    for path in [*pages, *work.rglob(".lock")]:
        path.unlink()
    for path in (path for kind in ("json", "csv", "html") for path in work.rglob(f"*.{kind}")):
        content = path.read_bytes().replace(os.fsencode(f"{work}/"), b"")
        content = content.replace(os.fsencode(work.parent), b"..")
        path.write_bytes(content.replace(b"../fixtures", b"."))
    for path in filter(Path.is_file, work.rglob("*")):
        for folder in (work.parent, RELEASE, Path.home(), sys.prefix):
            assert os.fsencode(folder) not in path.read_bytes(), f"{path} names {folder}"


def run_cli(*arguments):
    sys.argv = ["afield", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module("afield", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, arguments
    return output.getvalue()


def read_json(path):
    return json.loads(Path(path).read_text())


def write_json(path, document):
    Path(path).write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
