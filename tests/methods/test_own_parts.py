"""Methods with a head of their own, or with second derivatives."""

import pytest
import torch
import torch.nn.functional as F
from support import train_tiny
from torch import nn

import afield
from afield.runs import pipeline


class Plain(afield.Method):
    def updates(self, batch):
        yield afield.Update(F.cross_entropy(self(batch.images), batch.labels))


class CosineHead(nn.Linear):
    def forward(self, features):
        return 10 * F.linear(F.normalize(features), F.normalize(self.weight))


class Cosine(Plain):
    def setup(self):
        self.head = CosineHead(self.feature_width(), self.task.num_classes)


class Hooked(Plain):
    def setup(self):
        self.head.register_forward_pre_hook(lambda module, inputs: F.normalize(inputs[0]))


class NoBias(Plain):
    def setup(self):
        self.head = nn.Linear(self.feature_width(), self.task.num_classes, bias=False)


@pytest.mark.parametrize("method", [Cosine, Hooked, NoBias])
def test_a_replaced_head_is_saved_as_it_is(method, shapes, tmp_path, monkeypatch):
    live, save = [], pipeline.save_model
    monkeypatch.setattr(pipeline, "save_model", lambda *a: (live.append(a[1]), save(*a)))
    run, images = train_tiny(shapes, tmp_path, method=method), torch.randn(2, 3, 16, 16)
    with torch.no_grad():
        assert torch.equal(afield.load(run, method=method).module(images), live[0].eval()(images))
    with pytest.raises(afield.AfieldError, match=f"own method, {method.__name__}"):
        afield.load(run)


class GradientPenalty(afield.Method):
    def updates(self, batch):
        loss = F.cross_entropy(self(batch.images), batch.labels)
        weights = self.backbone.network.blocks[0].attn.qkv.weight
        (gradient,) = torch.autograd.grad(loss, weights, create_graph=True)
        penalty = gradient.square().sum()
        yield afield.Update(loss + penalty, {"loss": loss, "penalty": penalty})


class Declared(GradientPenalty):
    needs = afield.Needs(second_order=True)


def test_second_derivatives_work_on_a_vit_in_float32_once_declared(shapes, tmp_path):
    options = {"stylize": "none", "set": {"train.precision": "float32"}}
    with pytest.raises(afield.AfieldError, match=r"Needs\(second_order=True\)"):
        train_tiny(shapes, tmp_path / "undeclared", method=GradientPenalty, **options)
    run = train_tiny(shapes, tmp_path / "declared", method=Declared, **options)
    assert '"penalty"' in (run.path / "results.jsonl").read_text()
