import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from afield.data.loading.sampling import Sampler
from afield.heads import logistic_head
from afield.metrics.intervals import binomial_interval
from afield.models.create import create_backbone
from afield.models.settings import ModelSettings
from afield.training.averaging import RunningMean
from afield.training.batch_norm import estimate_batch_norm
from afield.training.head import even_sample
from afield.training.optimizers import default_rate, rate_factor
from afield.training.schedule import Schedule
from afield.training.selection import BestCheckpoint, Validation
from afield.training.settings import AverageSettings, OptimSettings, TrainSettings
from afield.training.swad import Swad


@pytest.mark.parametrize(("size", "rate"), [(0.005, 1e-5), (0.02, 4e-5), (0.25, 1e-4)])
def test_the_default_rate_follows_the_weights_up_to_a_cap(size, rate):
    network = nn.Conv2d(3, 4, 3)
    nn.init.constant_(network.weight, size)
    settings = ModelSettings(image_size=8, mean=(0.5,), std=(0.5,))
    assert default_rate(create_backbone(settings, module=network)) == rate


def test_running_means():
    plain, exponential = RunningMean(), RunningMean(decay=0.5)
    for value in (4.0, 8.0, 0.0):
        for mean in (plain, exponential):
            mean.add({"w": torch.tensor(value), "count": torch.tensor(int(value))})
    assert (plain.mean["w"], exponential.mean["w"], plain.mean["count"]) == (4, 3, 0)


def play(selection, model, figures):
    """One step and one validation for each figure; the weight is the step's number from 0."""
    for k, figure in enumerate(figures):
        nn.init.constant_(model.weight, k)
        selection.after_step(k + 1)
        with selection.candidate():
            selection.observe(k + 1, Validation({"a": figure}, {"a": figure}))
        assert model.weight.item() == k
        if selection.ends_run:
            break
    return selection.result()[0]["weight"].item(), k


@pytest.mark.parametrize(
    ("rule", "kind", "chosen"),
    [("accuracy", "none", 2), ("loss", "none", 0), ("last", "none", 4), ("last", "uniform", 3)],
)
def test_the_best_checkpoint_is_kept_and_ties_go_to_the_earliest(rule, kind, chosen):
    model = nn.Linear(1, 1)
    selection = BestCheckpoint(model, rule, AverageSettings(kind, start=0.4), steps=5)
    assert play(selection, model, [0.1, 0.5, 0.9, 0.9, 0.7])[0] == chosen


@pytest.mark.parametrize(
    ("losses", "segments", "stop", "threshold"),
    [
        ([2, 1.5, 1, 0.5, 0.6, 0.55, 0.8, 0.6] + [0.9] * 20, range(3, 8), 13, 0.715),
        ([2, 0.7, 0.65, 0.6, 0.5, 0.6, 0.55, 0.8, 0.6] + [0.9] * 20, range(4, 9), 14, 0.715),
        ([1, 1, 1, 1], range(4), 3, 1.3),
        ([5, 4, 3, 2], [3], 3, None),
    ],
)
def test_swad_averages_the_valley(losses, segments, stop, threshold):
    model = nn.Linear(1, 1)
    swad = Swad(model, AverageSettings("swad"))
    assert play(swad, model, losses) == (pytest.approx(np.mean(segments)), stop)
    assert swad.threshold == pytest.approx(threshold)


def test_batch_norm_is_estimated_as_the_mean_over_batches():
    class Images:
        def __init__(self, value):
            self.images = torch.full((4, 1), value)

    norm = nn.BatchNorm1d(1)
    norm.running_mean.fill_(100)
    estimate_batch_norm(norm, map(Images, (1.0, 2.0, 6.0)))
    assert (norm.running_mean.item(), norm.momentum) == (pytest.approx(3), 0.1)


def test_schedules():
    def rates(**settings):
        return [rate_factor(OptimSettings(**settings), step, 10) for step in range(10)]

    assert rates(schedule="step") == [1] * 8 + [0.1] * 2
    assert rates(warmup=0.2) == [0.5] + [1] * 9
    assert rates(schedule="cosine")[5] == pytest.approx(0.5)


def test_domainbeds_timetable():
    train = TrainSettings(steps=5001, eval_every=300, eval_first=True)
    schedule = Schedule.of(train, AverageSettings(), Sampler([np.arange(9)], "pooled", 2, 8, 0))
    from_zero = [t for t in range(5001) if schedule.validates_after(t + 1)]
    assert from_zero == [*range(0, 5001, 300), 5000]


@pytest.mark.parametrize("classes", [2, 3])
def test_the_fitted_head_minimises_its_stated_objective(classes):
    rng = np.random.default_rng(0)
    labels = np.r_[np.arange(classes), rng.integers(classes, size=30), np.zeros(20, int)]
    features = 7 * (rng.normal(size=(len(labels), 4)) + np.eye(4)[labels]) + 3
    weight, bias = (
        torch.tensor(each, requires_grad=True)
        for each in vars(logistic_head(features, labels, classes, 0.01)).values()
    )
    balance = torch.tensor(1 / np.bincount(labels))
    loss = F.cross_entropy(torch.tensor(features) @ weight.T + bias, torch.tensor(labels), balance)
    (loss + 0.01 / 2 * features.var(axis=0).sum() * weight.square().sum()).backward()
    assert weight.abs().max() > 0.01
    assert_close(weight.grad, torch.zeros_like(weight), atol=1e-3, rtol=0)


def test_the_heads_sample_is_even_over_classes_and_domains():
    labels = np.array([0] * 90 + [1] * 10 + [0] * 50 + [2] * 2)
    sources = {"a": np.arange(100), "b": np.arange(100, 152)}
    sample = even_sample(sources, labels, 18, np.random.default_rng(0))
    assert np.bincount(labels[sample["a"]]).tolist() == [4, 8]
    assert np.bincount(labels[sample["b"]]).tolist() == [4, 0, 2]


def test_the_interval_is_scipys():
    from scipy.stats import binomtest

    expected = binomtest(170, 210).proportion_ci()
    assert binomial_interval(170 / 210, 210) == pytest.approx(expected, abs=1e-6)
