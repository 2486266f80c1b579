"""What the trainer promises a method: its run's size, identities, phases and milestones."""

import json
from typing import ClassVar

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from methods.bench import make, optimizers_for
from support import records_text, train_tiny, weights_of
from torch import nn
from torch.testing import assert_close

import afield
from afield.methods.erm import ERM
from afield.methods.milestones import preferred_settings, step_of
from afield.methods.registry import find_method
from afield.runs.prepare import check_batches
from afield.runs.settings import resolve_settings
from afield.testing import check_method
from afield.training.schedule import Phases

PLAIN = {"recipe": "tfs-vit", "stylize": "none"}


def test_ids_name_the_images_of_the_pass_over_the_sources(shapes, tmp_path):
    checked = []

    class Watches(ERM):
        def before_step(self, step, images):
            if step == 0:
                ids, self.pixels = images.map(lambda images: images.flatten(1))
                assert ids.tolist() == list(range(self.task.num_images))
                assert images.steps_per_epoch == np.ceil(len(ids) / 8)

        def updates(self, batch):
            assert_close(batch.images.flatten(1), torch.from_numpy(self.pixels)[batch.ids])
            assert list(batch.sources) == batch.present_domains().tolist()
            checked.append(self.task.steps)
            yield from super().updates(batch)

    still = {f"augment.{name}": 0 for name in ("flip", "jitter", "hue", "grayscale")}
    settings = still | {"augment.min_area": 1, "train.max_domains": 2}
    train_tiny(shapes, tmp_path, "green", method=Watches, set=settings, **PLAIN)
    assert checked == [4] * 4


def test_an_update_may_state_its_gradients():
    optimizers = optimizers_for(method := make("erm"), name="sgd", lr=0.5)
    bias, weight = method.head.bias.clone(), method.head.weight.clone()
    update = afield.Update.from_gradients(torch.tensor(7.0), {method.head.bias: torch.ones(3)})
    optimizers.apply(update)
    assert update.loss == 7 and torch.equal(method.head.weight, weight)
    assert_close(method.head.bias, bias - 0.5)


class Clock(ERM):
    """Its head's bias is the number of steps taken, and favours no class."""

    def phases(self):
        return [4]

    def updates(self, batch):
        self.head.bias.data.fill_(batch.step + 1)
        yield afield.Update(0 * self.head.bias.sum())


@pytest.mark.parametrize(("average", "bias"), [("none", 5), ("uniform", 7.5), ("swad", 6.5)])
def test_only_the_last_phase_is_averaged_and_selected(average, bias, shapes, tmp_path):
    settings = {"average.kind": average, "average.start": 0.5, "data.max_validation": 3}
    settings |= {"train.select": "accuracy" if average == "none" else "last"}
    settings |= {"average.optimum_patience": 1}
    options = PLAIN | {"method": Clock, "steps": 8, "eval_every": 1, "set": settings}
    assert weights_of(train_tiny(shapes, tmp_path, **options))["head.bias"].tolist() == [bias] * 3


def test_each_phase_has_the_whole_schedule():
    phases = Phases((0, 2), steps=5)
    assert list(map(phases.position, range(5))) == [(0, 2), (1, 2), (0, 3), (1, 3), (2, 3)]
    assert Phases.of(make("ermplusplus"), steps=100).starts == (0,)


def test_a_method_resumes_within_its_first_phase():
    check_method("metareg", "cnn", set={"method.meta_share": 0.8, "method.meta_lr": 1})


def test_a_milestone_scales_with_the_run_unless_something_fixes_it():
    def start(recipe, **given):
        preferred = preferred_settings(find_method("irm"), recipe)
        values = {key.partition(".")[2]: value for key, value in preferred.items()} | given
        return step_of(make("irm", task={"steps": 150}, **values), "irm_penalty_anneal_iters")

    assert start("default") == 15
    assert start("domainbed") == 500
    given = {"method.irm_penalty_anneal_iters": 40}
    assert resolve_settings({"method": "irm"}, None, given).method.irm_penalty_anneal_iters == 40
    assert resolve_settings({"method": "rdm", "recipe": "domainbed"}).train.batch_size == 88


def test_a_milestone_beyond_the_run_is_warned_of(shapes, tmp_path, caplog):
    run = train_tiny(shapes, tmp_path, method="rdm", recipe="domainbed", steps=1)
    assert "rdm_penalty_anneal_iters is 1,500, so this run of 1 steps never" in caplog.text
    assert "penalty" not in json.loads(records_text(run))["metrics"]


def test_a_method_with_a_network_for_each_source_refuses_many():
    with pytest.raises(afield.AfieldError, match="at most 8, and this run has 9"):
        check_batches(resolve_settings({"method": "epifcr"}), sources=9)


class DeepHead(afield.Method):
    prefers: ClassVar = {"head.fit": True}

    def setup(self):
        sizes = self.feature_width(), 8, self.task.num_classes
        self.head = nn.Sequential(nn.Linear(*sizes[:2]), nn.ReLU(), nn.Linear(*sizes[1:]))

    def updates(self, batch):
        yield afield.Update(F.cross_entropy(self(batch.images), batch.labels))


def test_a_head_may_be_any_module(shapes, tmp_path):
    check_method(DeepHead, "vit")
    model = afield.load(train_tiny(shapes, tmp_path, method=DeepHead), method=DeepHead)
    assert len(model.embed(shapes / "red")) == 30
