"""Whole runs on a GPU, for `make gpu-check`. AFIELD_TEST_DEVICE=cpu tries the tests themselves."""

import os

import pytest
import torch
from support import model_bytes, train_tiny
from torch import nn
from torch.testing import assert_close

import afield
from afield.methods.registry import BUILT_IN
from afield.models.create import create_backbone
from afield.models.settings import ModelSettings
from afield.runtime.devices import repeatable

DEVICE = os.environ.get("AFIELD_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA device"
)


def probabilities(run, images, device):
    found = afield.load(run, device=device).predict(images)
    return torch.tensor([list(each.probabilities.values()) for each in found])


@pytest.mark.parametrize("method", BUILT_IN)
def test_every_method_trains_and_predicts_as_on_a_cpu(method, shapes, tmp_path):
    run = train_tiny(shapes, tmp_path, method=method, steps=2, device=DEVICE)
    there, here = (probabilities(run, shapes / "grey", device) for device in (DEVICE, "cpu"))
    assert_close(there, here, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("backbone", "size"), [("vit_micro", 32), ("convtran:test_resnet", 64), ("alextran", 96)]
)
def test_exact_runs_repeat_to_the_bit(backbone, size, shapes, tmp_path):
    options = {"backbone": backbone, "image_size": size, "steps": 2, "device": DEVICE}
    options |= {"source": "red", "set": {"train.exact": True, "model.pretrained": False}}
    assert len({model_bytes(train_tiny(shapes, tmp_path / name, **options)) for name in "ab"}) == 1


def test_alexnets_pooling_has_a_repeatable_gradient():
    network = afield.create_model("alexnet", 2, pretrained=False).to(DEVICE)
    with repeatable(torch.device(DEVICE), exact=True, threads=None):
        network(torch.randn(2, 3, 96, 96, device=DEVICE)).sum().backward()
    assert network.features[0].weight.grad.any()


def test_convolutions_keep_all_of_float32():
    """TF32 would be off by about 1e-3."""
    module, images = (
        nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 64, 3)),
        torch.randn(8, 3, 3, 3),
    )
    backbone = create_backbone(ModelSettings(image_size=8, pretrained=False), module=module)
    exact = module.double()(images.double()).flatten(1)
    assert (backbone.to(DEVICE)(images.to(DEVICE)).cpu() - exact).norm() < 1e-5 * exact.norm()


def test_adapting_and_explaining_work_there(trained, shapes, tmp_path):
    afield.adapt(trained, shapes / "grey", tmp_path / "adapted", device=DEVICE)
    assert afield.load(tmp_path / "adapted").adapted
    assert afield.explain(trained, shapes / "grey/bar/0.png", tmp_path / "maps", device=DEVICE)
