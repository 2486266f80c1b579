"""Methods in whole runs, and in combination with the other settings."""

import json
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from methods.bench import NARROW, batch_of, flat, make, optimizers_for
from support import (
    TINY_CNN,
    TINY_FLAGS,
    model_bytes,
    train_tiny,
    weights_of,
)

import afield
from afield.methods import registry
from afield.methods.built_in import BUILT_IN
from afield.methods.milestones import milestones_of
from afield.methods.registry import find_method
from afield.models.backbone import set_precision
from afield.training.optimizers import attention_for

EXAMPLE = Path(__file__).parents[2] / "examples/spectral_decoupling.py"
# The methods that predict in their own way, and what their models hold beside backbone and head.
SAVED_PARTS = {
    "arm": {"context"},
    "mtl": set(),
    "mdsdi": {"specific"},
    "urm": set(),
    "adrmx": {"hidden"},
    "mmdaae": {"encoder", "hidden"},
    "dsam": {"branches"},
}


@pytest.mark.parametrize("method", [*SAVED_PARTS, "epifcr"])
def test_a_saved_model_has_what_it_needs_and_scores_as_the_run_did(method, shapes, tmp_path):
    settings = {"data.max_validation": 3} | NARROW.get(method, {})
    run = train_tiny(shapes, tmp_path, method=method, steps=2, batch_size=2, set=settings)
    parts = {key.partition(".")[0] for key in weights_of(run)}
    assert parts == {"backbone", "head"} | SAVED_PARTS.get(method, set())
    predictions = afield.load(run).predict(shapes / "grey")
    right = sum(Path(each.path).parent.name == each.label for each in predictions)
    assert right / 30 == run.holdout_accuracy["grey"]


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_step_in_bfloat16_moves_the_backbone(name):
    network = afield.create_model("vit_micro", num_classes=0, image_size=16)
    settings = {key.partition(".")[2]: value for key, value in NARROW.get(name, {}).items()}
    settings |= dict.fromkeys(milestones_of(find_method(name)))
    method = make(name, network, 16, **settings)
    set_precision(method, "bfloat16")
    optimizers, before = optimizers_for(method), flat(method.backbone)
    with attention_for(method):
        for step in (0, 1) if "dann" in name else (1,):
            for update in method.updates(batch_of(sizes=(2, 2, 2), step=step, size=16)):
                assert update.loss.dtype == torch.float32
                optimizers.apply(update)
    assert flat(method).isfinite().all() and not torch.equal(flat(method.backbone), before)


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
        ({**TINY_CNN, "stylize": "atfs"}, "mixstyle or none"),
        ({"stylize": "mixstyle"}, "needs a timm CNN"),
        ({"method": "dann", "source": "red"}, "at least 2 source domains"),
        ({"method": "coral", "batch_size": 1}, "--batch-size of at least 2"),
        ({"method": "irm", "recipe": "convtran"}, "pools the sources"),
        ({"method": "dadg", "source": ["red", "blue"]}, "at least 3 source domains"),
        ({"method": "miro", "backbone": torch.nn.Flatten(), "stylize": "none"}, "no stages or"),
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


def test_an_entry_point_is_listed_and_found(cli, monkeypatch, caplog):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    where = "spectral_decoupling:SpectralDecoupling", registry.ENTRY_POINT_GROUP
    entries = [EntryPoint(name, *where) for name in ("mine", "irm")]
    monkeypatch.setattr(registry, "entry_points", lambda **_: entries)
    assert "mine" in cli("list", "methods", "--json").json["methods"]
    assert find_method("mine").__module__ == "spectral_decoupling"
    assert find_method("irm").__module__ == "afield.methods.irm"
    assert "not spectral_decoupling" in caplog.text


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
