"""Every built-in method passes `check_method`, and methods with faults do not."""

import random

import pytest
import torch
import torch.nn.functional as F
from methods.bench import NARROW

import afield
from afield.methods.built_in import BUILT_IN
from afield.methods.erm import ERM
from afield.testing import check_method


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_method(name):
    check_method(name, set=NARROW.get(name))


class Detached(afield.Method):
    def updates(self, batch):
        logits = self.head(self.features(batch.images).detach())
        yield afield.Update(F.cross_entropy(logits, batch.labels))


class CountsInPython(afield.Method):
    count = 0

    def updates(self, batch):
        self.count += 1
        yield afield.Update(F.cross_entropy(self(batch.images) / self.count, batch.labels))


class DrawsFromPython(afield.Method):
    def updates(self, batch):
        yield afield.Update(F.cross_entropy(self(batch.images) * random.random(), batch.labels))


class DropsWhatItNeeds(ERM):
    training_only = ("scale",)

    def setup(self):
        self.scale = torch.nn.Parameter(torch.ones(()))

    def features(self, images):
        return self.scale * self.backbone(images)


class AlwaysDropsOut(ERM):
    def features(self, images):
        return F.dropout(self.backbone(images))


class Centres(ERM):
    def features(self, images):
        features = self.backbone(images)
        return features - features.mean(dim=0)


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (Detached, "did not change the backbone"),
        (CountsInPython, "a resumed run differs"),
        (DrawsFromPython, "a resumed run differs"),
        (DropsWhatItNeeds, "the saved model predicts otherwise"),
        (AlwaysDropsOut, "predictions are random"),
        (Centres, "depends_on_batch"),
    ],
)
def test_a_fault_is_found_and_named(method, cause):
    with pytest.raises(AssertionError, match=f"{method.__name__} on a cnn: .*{cause}"):
        check_method(method, "cnn")
