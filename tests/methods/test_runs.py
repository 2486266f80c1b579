"""Every method through the real trainer."""

import json
import math
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from support import (
    TINY_CNN,
    TINY_FLAGS,
    interrupted_at,
    model_bytes,
    records_text,
    train_tiny,
    weights_of,
)

import afield
from afield.methods import registry
from afield.methods.registry import BUILT_IN

EXAMPLE = Path(__file__).parents[2] / "examples/spectral_decoupling.py"
EARLY_SWITCH = {name: {f"method.{name}_penalty_anneal_iters": 1} for name in ("irm", "vrex")}
SAVED_PARTS = {"arm": {"context"}, "mdsdi": {"specific"}}


@pytest.mark.parametrize("network", ["vit", "cnn"])
@pytest.mark.parametrize("method", BUILT_IN)
def test_train_interrupt_resume_load_and_predict(method, network, shapes, tmp_path):
    options = {"stylize": "atfs"} if network == "vit" else {**TINY_CNN, "stylize": "mixstyle"}
    if (method, network) == ("sdvit", "cnn"):
        options["backbone"] = "convtran:test_resnet"
    settings = {"train.checkpoint_seconds": 0, "model.dropout": 0.1, "data.max_validation": 3}
    settings |= options.pop("set", {}) | EARLY_SWITCH.get(method, {})
    options |= {"method": method, "steps": 5, "eval_every": 2, "batch_size": 2, "set": settings}

    unbroken = train_tiny(shapes, tmp_path / "unbroken", **options)
    with interrupted_at(3):
        train_tiny(shapes, tmp_path / "resumed", **options)
    resumed = train_tiny(shapes, tmp_path / "resumed", **options)
    assert model_bytes(resumed) == model_bytes(unbroken)
    assert records_text(resumed) == records_text(unbroken)

    parts = {key.partition(".")[0] for key in weights_of(resumed)}
    assert parts == {"backbone", "head"} | SAVED_PARTS.get(method, set())
    predictions = afield.load(resumed).predict(shapes / "grey")
    assert predictions == afield.load(unbroken).predict(shapes / "grey")
    right = sum(Path(each.path).parent.name == each.label for each in predictions)
    assert right / 30 == resumed.holdout_accuracy["grey"]


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "vit.pth"
    torch.save(afield.create_model("vit_micro").state_dict(), path)
    return path


@pytest.mark.parametrize("method", BUILT_IN)
def test_bfloat16_with_a_fitted_head_and_some_sources_a_step(method, pretrained, shapes, tmp_path):
    settings = {"train.precision": "bfloat16", "train.max_domains": 2, "head.images": 30}
    settings |= {"data.max_validation": 3, "train.evaluations": 1}
    options = {"steps": 2, "batch_size": 2, "weights": pretrained, "set": settings}
    run = train_tiny(shapes, tmp_path, None, method=method, **options)
    last = json.loads(records_text(run).splitlines()[-1])
    assert last["metrics"] and all(map(math.isfinite, last["metrics"].values()))
    key = "blocks.0.attn.qkv.weight"
    assert not torch.equal(weights_of(run)[f"backbone.network.{key}"], torch.load(pretrained)[key])


def test_method_stylization_and_averaging_combine(shapes, tmp_path):
    def weights(name, method="coral", stylize="atfs", average="swad"):
        options = {"method": method, "stylize": stylize, "set": {"average.kind": average}}
        options |= {"steps": 6, "eval_every": 2}
        return weights_of(train_tiny(shapes, tmp_path / name, **options))["head.weight"]

    together = weights("all")
    for other in ({"method": "erm"}, {"stylize": "none"}, {"average": "none"}):
        assert not torch.equal(weights(next(iter(other)), **other), together)


def test_mixstyle_that_never_fires_is_erm_bit_for_bit(shapes, tmp_path):
    settings = TINY_CNN["set"] | {"style.probability": 0, "model.dropout": 0.3}
    runs = [
        train_tiny(shapes, tmp_path / name, **TINY_CNN | {"stylize": name, "set": settings})
        for name in ("none", "mixstyle")
    ]
    assert model_bytes(runs[0]) == model_bytes(runs[1])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({**TINY_CNN, "method": "sdvit"}, "needs a class token"),
        ({**TINY_CNN, "stylize": "atfs"}, "use --stylize mixstyle or none"),
        ({"stylize": "mixstyle"}, "needs a CNN"),
        ({"method": "dann", "source": "red"}, "at least 2 source domains"),
        ({"method": "coral", "batch_size": 1}, "--batch-size of at least 2"),
        ({"method": "irm", "recipe": "convtran"}, "pools the sources"),
        ({"method": "corel"}, "Did you mean 'coral'"),
        ({"method": "irm", "set": ["method.irm_lamda=1"]}, "Did you mean 'method.irm_lambda'"),
        ({"method": f"{EXAMPLE}:Spectral"}, "Did you mean 'SpectralDecoupling'"),
        ({"method": "nowhere.py:Mine"}, "does not exist"),
        ({"method": dict}, "subclass of afield.Method"),
    ],
)
def test_what_cannot_work_is_refused_before_an_image_is_read(
    options, reason, shapes, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "afield.data.checks.screening.Screener.screen", lambda *_: pytest.fail("read the images")
    )
    with pytest.raises(afield.AfieldError, match=reason):
        train_tiny(shapes, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_the_example_trains_and_its_model_needs_no_code(cli, shapes, tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    method = ["--method", f"{EXAMPLE}:SpectralDecoupling", "--set", "method.weight=0.5"]
    assert cli("train", shapes, "--out", tmp_path, *TINY_FLAGS, *method).code == 0
    assert json.loads((tmp_path / "results.jsonl").read_text().splitlines()[0])["metrics"][
        "penalty"
    ]
    assert len(cli("predict", tmp_path, shapes / "red", "--json").json) == 30


def test_an_entry_point_is_listed_and_found(cli, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    entry = EntryPoint("sd", "spectral_decoupling:SpectralDecoupling", registry.ENTRY_POINT_GROUP)
    monkeypatch.setattr(registry, "entry_points", lambda **_: [entry])
    assert "sd" in cli("list", "methods", "--json").json["methods"]
    assert cli("list", "sd", "--json").json["settings"]["method.weight"]["default"] == 0.1


OWN_INFERENCE = """
import pathlib
from afield.methods.erm import ERM

pathlib.Path(__file__).with_name("imported").touch()

class Doubled(ERM):
    def forward(self, images):
        return 2 * super().forward(images)
"""


def test_loading_never_imports_the_code_of_a_users_method(cli, shapes, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_INFERENCE)
    method = f"{tmp_path / 'mine.py'}:Doubled"
    run = train_tiny(shapes, tmp_path / "run", method=method)
    (tmp_path / "imported").unlink()
    refused = cli("predict", run.path, shapes / "red")
    assert refused.code == 2 and "--method FILE.py:Doubled" in refused.err
    assert not (tmp_path / "imported").exists()
    assert len(cli("predict", run.path, shapes / "red", "--method", method, "--json").json) == 30

    (tmp_path / "mine.py").write_text(OWN_INFERENCE.replace("2 *", "30 *"))
    with pytest.raises(afield.AfieldError, match="the method's code changed"):
        train_tiny(shapes, tmp_path / "run", method=method)
