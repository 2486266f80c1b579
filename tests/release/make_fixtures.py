"""Pin a release: store what it writes and computes, for the tests in this folder.

From the root of a checkout whose src/ is that of the release:

    PYTHONPATH=src:tests python tests/release/make_fixtures.py COMMIT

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
import tarfile
import tempfile
from pathlib import Path

import torch
from release import interface
from safetensors.torch import save_file
from support import interrupted_at, write_shapes

import afield

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SWEEP_VERSION_1_COMMIT = "23ffdf2"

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
    f"train data --holdout grey --out new --steps 2 {TINY_FLAGS} --set edition=EDITION",
    "evaluate run data",
    "predict run data/grey/bar/0.png --top 2 --novelty",
    f"crossval data --out crossval --folds 2 --adapt --steps 4 {TINY_FLAGS}",
    f"sweep {PLAN_PATH} --out sweep-2 --dry-run",
    "status sweep-2",
    "report sweep-2",
    "explain run data/grey/bar/0.png --out maps --point 4,4",
    "restyle run data/grey/bar/0.png --out sheets",
    "adapt run data/grey --out adapted-again",
    "export run --timm exported",
    "list",
    "list settings",
]


def main(commit):
    if git("diff", commit, "--", "src") or not Path(afield.__file__).is_relative_to(ROOT / "src"):
        sys.exit(f"The afield that is imported is not that of {commit}.")
    if (target := HERE / commit).exists():
        sys.exit(f"{target} exists already.")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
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
    Path("weights").mkdir()

    options = training("default", steps=8)
    run = afield.train(out="run", **options)
    edition = read_json("run/config.json")["edition"]
    afield.restyle("run", "data/grey/bar/0.png", "../sheets", fit_images=8)
    afield.adapt("run", "data/grey", "adapted")
    expected = {
        "edition": edition,
        "run": {"options": options, "summary": run.summary},
        "evaluation": afield.evaluate("run", "data").to_json(),
        "interrupted": write_interrupted_run(),
        "crossval": write_crossval(),
        "sweeps": {"sweep-1": write_sweep(1), "sweep-2": write_sweep(2)},
        "training": write_training_results(edition),
        "predictions": {name: predictions(name) for name in ("run", "adapted", "crossval")},
    }
    write_json("expected.json", expected)
    write_json("recipes.json", resolved_recipes(edition))
    write_json("interface.json", describe_interface(edition))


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


def training(recipe, settings=None, **more):
    options = {"data": "data", "holdout": "grey", "recipe": recipe, **TINY}
    return options | {"set": FLOAT32 | (settings or {})} | more


def write_interrupted_run():
    # With so few validation images, the recipe's own values would never rewind.
    settings = {"rewind.few_images": 0, "rewind.full_gain": 1.0, "train.checkpoint_seconds": 0}
    options = training("default", settings, steps=20, stylize="atfs")
    with interrupted_at(12):
        afield.train(out="interrupted", **options)
    shutil.copytree("interrupted", "../resumed")
    run = afield.train(out="../resumed", **options)
    assert run.summary["kept_share"] < 1
    return {"options": options} | keep_result(run.path, "resumed")


def write_crossval():
    options = {"data": "data", "folds": 2, "adapt": True, "steps": 4, "set": FLOAT32, **TINY}
    return {"options": options, "result": afield.crossval(out="crossval", **options).to_json()}


def write_sweep(version):
    """A sweep with its last run missing, and what this release makes of it."""
    name = f"sweep-{version}"
    if version == 1:
        archive = git("archive", SWEEP_VERSION_1_COMMIT, "src")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall("../earlier", filter="data")
        command = [sys.executable, "-m", "afield", "sweep", PLAN_PATH, "--out", name]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": "../earlier/src"}, check=True)
    else:
        afield.sweep(PLAN_PATH, name)
    index = read_json(f"{name}/sweep.json")
    assert index["format_version"] == version
    missing = index["places"][-1]["run"]
    shutil.rmtree(f"{name}/runs/{missing}")
    before = afield.report(name).to_json()
    copy = shutil.copytree(name, Path("..", name))
    assert afield.sweep(PLAN_PATH, copy).done == len(index["places"])
    return {
        "plan": PLAN_PATH,
        "missing": missing,
        "report_before": before,
        "report_after": afield.report(copy).to_json(),
    } | keep_result(copy / "runs" / missing, name)


def write_training_results(newest):
    cases = {
        f"default-{edition}": training("default", {"edition": edition}, steps=20)
        for edition in range(1, newest + 1)
    }
    cases["quick"] = training("quick", {"edition": newest})
    cases["tfs-vit"] = training("tfs-vit", {"edition": newest}, steps=20)
    return {
        name: {"options": options} | keep_result(afield.train(out=f"../{name}", **options), name)
        for name, options in cases.items()
    }


def keep_result(run, name):
    shutil.copy(Path(run, "model.safetensors"), f"weights/{name}.safetensors")
    return {
        "weights": f"weights/{name}.safetensors",
        "settings": read_json(Path(run, "config.json"))["settings"],
        "summary": read_json(Path(run, "summary.json")),
        "records": list(map(json.loads, Path(run, "results.jsonl").read_text().splitlines())),
    }


def predictions(run):
    images = sorted(path.as_posix() for path in Path("data").glob("*/*/0.png"))
    fields = "label", "confidence", "probabilities", "novelty"
    return {
        image: {name: getattr(each, name) for name in fields}
        for image, each in zip(images, afield.predict(run, images), strict=True)
    }


def resolved_recipes(newest):
    """The settings in config.json, for each recipe and edition."""
    found = {}
    for recipe in json.loads(run_cli("list", "recipes", "--json"))["recipes"]:
        listed = json.loads(run_cli("list", recipe, "--json"))["settings"]
        for edition in range(1, newest + 1):
            out = Path(f"../recipes/{recipe}-{edition}")
            options = {"backbone": "backbone", "image_size": 16, "recipe": recipe}
            trains = listed["train.steps"]["default"] != 0
            with interrupted_at(0) if trains else contextlib.nullcontext():
                afield.train("data", "grey", out, set={"edition": edition}, **options)
            settings = read_json(out / "config.json")["settings"]
            for key in ("backbone", "image_size"):  # Overridden above, to need no download.
                settings["model"][key] = listed[f"model.{key}"]["default"]
            found.setdefault(recipe, {})[edition] = settings
    return found


def describe_interface(edition):
    names = json.loads(run_cli("list", "--json"))
    method_settings = {
        method: json.loads(run_cli("list", method, "--json"))["settings"]
        for method in names["methods"]
    }
    commands = [command.replace("EDITION", str(edition)) for command in JSON_COMMANDS]
    with contextlib.chdir(shutil.copytree(".", "../commands")):
        outputs = {each: json.loads(run_cli(*shlex.split(each), "--json")) for each in commands}
    return {
        "commands": interface.describe_commands(run_cli),
        "api": interface.describe_api(interface.public_instances("run")),
        "method_settings": {
            method: {key: each["default"] for key, each in settings.items()}
            for method, settings in method_settings.items()
        },
        "json_keys": {each: sorted(interface.key_paths(outputs[each])) for each in commands},
    }


def tidy(work):
    """Delete the files that afield never reads back, and take out this machine's paths."""
    for path in [*work.rglob("report.html"), *work.rglob(".lock")]:
        path.unlink()
    for path in work.rglob("*.json"):
        path.write_text(path.read_text().replace(f"{work}/", ""))
    for path in filter(Path.is_file, work.rglob("*")):
        for folder in (work.parent, ROOT, Path.home(), sys.prefix):
            assert os.fsencode(folder) not in path.read_bytes(), f"{path} names {folder}"


def run_cli(*arguments):
    sys.argv = ["afield", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module("afield", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, arguments
    return output.getvalue()


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def read_json(path):
    return json.loads(Path(path).read_text())


def write_json(path, document):
    Path(path).write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
