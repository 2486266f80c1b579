"""DomainBed's later methods and MIRO, against known answers and naive transcriptions."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from methods.bench import (
    Rigged,
    batch_of,
    erm_gradient,
    first_loss,
    flat,
    gradient,
    make,
    moved_by,
    optimizers_for,
    step_gradient,
    tiny_resnet,
    tiny_vit,
    zero,
)
from scipy import optimize, stats
from torch import nn, tensor
from torch.testing import assert_close

import afield
from afield.methods.contrastive import supervised_contrastive
from afield.methods.coral import CORAL
from afield.methods.eqrm import smoothed_quantile
from afield.methods.fishr import gradient_variance
from afield.methods.layers import as_matrix
from afield.methods.mmd import MMD
from afield.methods.trm import neumann_series


def metrics_of(method, batch):
    return next(method.updates(batch)).metrics


def with_features(name, rows, labels, sizes, step=0, **settings):
    """A method whose features are `rows`, and their batch."""
    images = F.pad(tensor(rows), (0, 3 - len(rows[0])))[..., None, None]
    method = make(name, nn.Flatten(), size=1, **settings)
    return method, batch_of(images, tensor(labels), sizes, step)


def take_step(method, optimizers, batch):
    for update in method.updates(batch):
        optimizers.apply(update)


@pytest.mark.parametrize(
    ("name", "off", "on"),
    [
        ("sd", {"sd_reg": 0}, {}),
        ("ib_erm", {}, {"ib_penalty_anneal_iters": 0}),
        ("ib_irm", {"irm_lambda": 0, "irm_penalty_anneal_iters": 0}, {}),
        ("causirl_coral", {"mmd_gamma": 0}, {}),
        ("causirl_mmd", {"mmd_gamma": 0}, {}),
        ("cad", {"lmbda": 0}, {}),
        ("condcad", {"lmbda": 0}, {}),
        ("rdm", {}, {"rdm_penalty_anneal_iters": 0}),
        ("eqrm", {}, {"eqrm_burnin_iters": 0}),
        ("andmask", {"tau": 0}, {}),
        ("iga", {"penalty": 0}, {}),
        ("fishr", {}, {"penalty_anneal_iters": 0}),
        ("trm", {}, {"iters": 0}),
    ],
)
def test_equals_erm_when_switched_off_and_not_otherwise(name, off, on):
    method = make(name, **off)
    assert_close(step_gradient(method, batch_of()), erm_gradient(method, batch_of()))
    method = make(name, **on)
    assert not torch.allclose(step_gradient(method, batch_of()), erm_gradient(method, batch_of()))


def test_sd_penalty():
    zero((method := make("sd")).head)
    method.head.bias.data = tensor([1.0, -1.0, 1.0])
    found = metrics_of(method, batch_of())
    assert found["penalty"] == 1 and found["loss"].item() == pytest.approx(
        found["risk"].item() + 0.1
    )


def test_the_bottleneck_is_the_unbiased_variance_within_domains():
    rows = [[0.0, 0, 0], [2, 1, 1], [50, 50, 50], [52, 51, 51]]
    method, batch = with_features("ib_erm", rows, [0] * 4, (2, 2), ib_penalty_anneal_iters=0)
    found = metrics_of(method, batch)
    assert found["variance"] == 1
    assert_close(found["loss"], found["risk"] + 100)


def test_ib_irm_restarts_the_optimizer_at_both_of_its_steps():
    method = make("ib_irm", irm_penalty_anneal_iters=1, ib_penalty_anneal_iters=3, ib_lambda=7)
    updates = [next(method.updates(batch_of(step=step))) for step in range(5)]
    assert [update.reset_optimizer for update in updates] == [False, True, False, True, False]
    last = updates[-1].metrics
    assert_close(last["loss"], last["risk"] + 100 * last["penalty"] + 7 * last["variance"])


@pytest.mark.parametrize(("name", "kind"), [("causirl_coral", CORAL), ("causirl_mmd", MMD)])
def test_causirl_compares_the_fronts_with_the_backs(name, kind):
    def penalty(cuts):
        rng = Rigged(beta=None)
        rng.integers = lambda _, cuts=iter(cuts): next(cuts)  # noqa: B008
        return metrics_of(method, batch_of(rng=rng))["penalty"]

    features = (method := make(name)).features(batch_of().images)
    fronts, backs = features[[0, 8, 9, 10]], features[[1, 2, 3, 4, 5, 6, 7, 11]]
    assert_close(penalty([1, 0, 3]), kind.distance(fronts, backs))
    assert penalty([0, 1, 0]) == 0


@pytest.mark.parametrize("name", ["cad", "condcad"])
def test_cad_penalty(name):
    method, batch = with_features(name, [[1.0]] * 4, [0] * 4, (2, 2))
    assert metrics_of(method, batch)["penalty"].item() == pytest.approx(0.579236, abs=1e-5)

    labels = [0, 0, 1, 2, 0, 1, 1, 1, 0, 0, 1, 1]  # Image 3 has no class mate.
    method, batch, terms = make(name), batch_of(labels=tensor(labels)), []
    features = method.features(batch.images)
    for a in range(12):
        others = [b for b in range(12) if b != a and (name == "cad" or labels[a] == labels[b])]
        shares = (features[others] @ features[a] / 0.1).softmax(dim=0)
        if foreign := [share for share, b in zip(shares, others, strict=True) if b // 4 != a // 4]:
            terms.append(-0.1 / 0.07 * sum(foreign).log())
    penalty, expected = metrics_of(method, batch)["penalty"], sum(terms) / len(terms)
    assert_close(penalty, expected)
    assert_close(gradient(penalty, method.backbone), gradient(expected, method.backbone))


def test_rdm_matches_the_worst_domain_to_all(monkeypatch):
    monkeypatch.setattr(F, "cross_entropy", lambda *_, **__: tensor([0.0, 0, 1, 1]))
    (update,) = make("rdm", rdm_penalty_anneal_iters=0).updates(batch_of(sizes=(2, 2)))
    assert update.metrics["penalty"].item() == pytest.approx(1.869144)
    assert update.loss.item() == pytest.approx(0.5 + 5 * 1.869144 + 0.004 / 3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("rdm", {"rdm_penalty_anneal_iters": 1, "rdm_lr": 1e-3}),
        ("eqrm", {"eqrm_burnin_iters": 1, "eqrm_lr": 1e-3}),
    ],
)
def test_a_new_adam_takes_over_at_its_own_rate(name, settings):
    optimizers = optimizers_for(method := make(name, **settings))
    for step, rate in enumerate([1e-2, 1e-3]):
        before = flat(method)
        take_step(method, optimizers, batch_of(step=step))
        assert (flat(method) - before).abs().median().item() == pytest.approx(rate, rel=1e-2)


def test_eqrm_quantile_and_its_gradient():
    losses = tensor([1.0, 2, 3], requires_grad=True)
    (quantile := smoothed_quantile(losses, 0.75)).backward()
    assert quantile.item() == pytest.approx(2.842074)
    assert_close(losses.grad, tensor([-0.102, 0.362, 0.740]), atol=1e-3, rtol=0)

    values = [0.3, 0.31, 0.5, 4.0]
    bandwidth = 1.06 * stats.tstd(values) * 4**-0.2
    root = optimize.brentq(lambda q: stats.norm.cdf(q, values, bandwidth).mean() - 0.99, 0, 20)
    assert smoothed_quantile(tensor(values), 0.99).item() == pytest.approx(root, rel=1e-5)

    equal = tensor([2.0, 2, 2], requires_grad=True)
    smoothed_quantile(equal, 0.75).backward()
    assert_close(equal.grad, torch.full((3,), 1 / 3))


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_fish_keeps_a_share_of_its_inner_steps(share):
    optimizers = optimizers_for(method := make("fish", meta_lr=share))
    inner = copy.deepcopy(method)
    adam = torch.optim.Adam(inner.parameters(), 1e-2)
    for step in range(2):
        batch, start = batch_of(step=step), flat(inner)
        for images, labels in batch.by_domain(batch.images, batch.labels):
            adam.zero_grad()
            F.cross_entropy(inner(images), labels).backward()
            adam.step()
        nn.utils.vector_to_parameters(start + share * (flat(inner) - start), inner.parameters())
        take_step(method, optimizers, batch)
        assert_close(flat(method), flat(inner))


def test_the_masks():
    gradients = tensor([[1.0, 1], [3, -1]])
    assert_close(make("andmask").masked(gradients), tensor([4.0, 0]))
    sand = make("sandmask", k=1)
    assert_close(sand.mask(tensor([1.0, 0]), gradients), tensor([0.244919, 0]))
    assert_close(sand.mask(tensor([1.0, 0.5, 0]), torch.ones(2, 3)), tensor([1.0, 0, 0]))


@pytest.mark.parametrize("name", ["andmask", "sandmask"])
def test_a_mask_moves_just_the_weights_on_which_the_domains_agree(name):
    method, batch = make(name), batch_of()
    parts = batch.by_domain(batch.images, batch.labels)
    signs = sum(gradient(F.cross_entropy(method(x), y), method).sign() for x, y in parts)
    before = flat(method)
    take_step(method, optimizers_for(method), batch)
    assert torch.equal(flat(method) != before, signs.abs() == 3)


def test_iga_penalty_and_its_gradient():
    method, batch = make("iga", penalty=3), batch_of()
    losses = batch.losses_by_domain(method(batch.images))
    slopes = [torch.autograd.grad(x, list(method.parameters()), create_graph=True) for x in losses]
    slopes = torch.stack([torch.cat([each.flatten() for each in own]) for own in slopes])
    expected = losses.mean() + 3 * (slopes - slopes.mean(dim=0)).square().sum()
    assert_close(first_loss(method, batch), expected)
    assert_close(step_gradient(method, batch), gradient(expected, method))
    same = batch_of(batch.images[:4].repeat(3, 1, 1, 1), batch.labels[:4].repeat(3))
    assert metrics_of(method, same)["penalty"] < 1e-12


def test_fishr_against_a_loop_over_images():
    def variance(images, labels):
        rows = []
        for image, label in zip(images, labels, strict=True):
            loss = F.cross_entropy(method(image[None]), label[None])
            weight, bias = torch.autograd.grad(loss, list(method.head.parameters()))
            rows.append(torch.cat([weight, bias[:, None]], dim=1))
        return torch.stack(rows).var(dim=0, correction=0)

    method, mean = make("fishr", ema=0.9), 0
    for batch in (batch_of(step=0), batch_of(step=1)):
        newest = torch.stack([variance(*x) for x in batch.by_domain(batch.images, batch.labels)])
        features = method.features(batch.images[:4])
        assert_close(
            gradient_variance(features, method.head(features), batch.labels[:4]), newest[0]
        )
        mean = 0.9 * mean + 0.1 * newest
        expected = ((mean - mean.mean(dim=0)) / 0.1).square().mean()
        assert_close(metrics_of(method, batch)["penalty"], expected, rtol=1e-4, atol=0)


def test_trm_against_autograd():
    method, batch = make("trm", iters=0, cos_lambda=0.5, groupdro_eta=0.3), batch_of()
    method.log_weights.normal_()
    first_weights = method.log_weights.clone()
    features = method.features(batch.images)
    parts, expected = batch.by_domain(features, batch.labels), 0
    for i, (own, labels) in enumerate(parts):
        weight, bias = (x.clone().requires_grad_() for x in method.heads[i].split([6, 1], dim=1))

        def loss(w, inputs=own, labels=labels, bias=bias):
            return F.cross_entropy(inputs @ w.T + bias.T, labels)

        sgd = torch.optim.SGD([weight, bias], 0.1)
        for _ in range(30):
            sgd.zero_grad()
            loss(weight, own.detach()).backward()
            sgd.step()
        others = [j for j in range(3) if j != i]
        terms = first_weights[i, others].softmax(0) * torch.stack(
            [loss(weight, *parts[j]) for j in others]
        )
        (slope,) = torch.autograd.grad(terms.sum(), weight, retain_graph=True)
        step = torch.eye(18) - torch.autograd.functional.hessian(loss, weight).reshape(18, 18)
        direction = sum(step.matrix_power(k) for k in range(11)) @ slope.flatten()
        (own_slope,) = torch.autograd.grad(loss(weight), weight, create_graph=True)
        expected += (terms.sum() - 0.5 * direction @ own_slope.flatten()) / 3
    expected += F.cross_entropy(method.head(features), batch.labels)
    found = first_loss(method, batch)
    assert_close(found, expected)
    assert_close(gradient(found, method), gradient(expected, method))
    assert_close(method.log_weights[2, :2], first_weights[2, :2] + 0.3 * terms)


def test_trm_cuts_a_diverging_series_short():
    even = torch.full((1, 1, 2), 0.5)
    slopes = tensor([[[1.0], [-1.0]]])
    # Here H multiplies by half the squared feature: by 1, and then by 8.
    assert_close(neumann_series(slopes, tensor([[[2**0.5]]]), even), slopes)
    assert_close(neumann_series(slopes, tensor([[[4.0]]]), even), (1 - 7 + 49) * slopes)


def test_transfer_moves_what_it_should_and_its_adversary_widens_the_gap():
    method, batch = make("transfer", lr_d=0.5, delta=0.2), batch_of()
    losses, optimizers = batch.losses_by_domain(method(batch.images)), optimizers_for(method)
    assert_close(list(method.updates(batch))[1].loss, losses.max() - losses.min())
    moved = [moved_by(method, optimizers, update) for update in method.updates(batch)]
    assert moved == [{"backbone", "head"}, {"backbone"}]
    features, head = method.features(batch.images), as_matrix(method.head)
    assert 0.1 < (method.adversary - head).norm() <= 0.2 + 1e-6
    assert method.gap(features, method.adversary, batch) > method.gap(features, head, batch)


def test_urm_losses():
    method, batch = make("urm"), batch_of()
    assert_close(method.features(batch.images), method.backbone(batch.images).tanh())
    zero(method.discriminator)
    assert list(method.updates(batch))[1].loss.item() == pytest.approx(1.1 * math.log(2))
    method.discriminator[-1].bias.data.fill_(math.log(3))  # It says "noise" three times in four.
    network, discriminator = method.updates(batch)
    assert_close(network.loss, network.metrics["risk"] - 0.1 * math.log(0.75))
    assert discriminator.loss.item() == pytest.approx(-math.log(0.75) - 0.1 * math.log(0.25))
    optimizers = optimizers_for(method := make("urm"))
    moved = [moved_by(method, optimizers, update) for update in method.updates(batch)]
    assert moved == [{"backbone", "head"}, {"discriminator"}]


def test_supervised_contrastive_loss():
    features, labels, terms = torch.randn(6, 4), [0, 0, 0, 1, 1, 2], []
    similar = (F.normalize(features) @ F.normalize(features).T / 0.07).exp()
    for a in range(5):
        total = sum(similar[a, b] for b in range(6) if b != a)
        mates = [b for b in range(6) if b != a and labels[b] == labels[a]]
        terms.append(-sum((similar[a, b] / total).log() for b in mates) / len(mates))
    assert_close(supervised_contrastive(features, tensor(labels), 0.07), sum(terms) / 5)


def test_adrmx_remixes_within_a_class_and_alternates():
    method, labels = make("adrmx", mlp_depth=2), tensor([2, 0, 1, 0, 2])
    seen = []
    with method.hidden.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        loss = method.remix_loss(torch.eye(5, 6), 10 * torch.eye(5, 6), labels)
    for label, rows in ((0, [1, 3]), (2, [0, 4])):
        assert sorted(seen[0][label, rows].tolist()) == [1, 10]
    logits = method.head(method.hidden(seen[0][[0, 2]]))
    assert_close(loss, F.cross_entropy(logits, tensor([0, 2]), reduction="sum") / 3)

    optimizers = optimizers_for(method)
    moved = [moved_by(method, optimizers, *method.updates(batch_of(step=t))) for t in range(3)]
    assert moved[0] == moved[2] == {"discriminator"}
    assert {"head", "invariant_head", "domain_head", "domain_backbone"} <= moved[1]
    assert "discriminator" not in moved[1]


def test_ermplusplus_trains_the_head_first():
    optimizers = optimizers_for(method := make("ermplusplus", linear_steps=2))
    moved = [moved_by(method, optimizers, *method.updates(batch_of(step=t))) for t in range(3)]
    assert moved == [{"head"}, {"head"}, {"head", "backbone"}]


def test_miro_starts_at_its_known_value_and_then_measures_the_drift():
    method, batch = make("miro", tiny_resnet(), 32), batch_of(size=32)
    method.backbone.eval()
    assert metrics_of(method, batch)["penalty"].item() == pytest.approx(-5.756463)
    method.backbone.network.layer4[0].bn2.bias.data += 1
    now, then = (
        x.network.forward_features(batch.images) for x in (method.backbone, method.start.module)
    )
    expected = -5.756463 + F.mse_loss(now, then).item() / 0.1 / 2
    assert metrics_of(method, batch)["penalty"].item() == pytest.approx(expected, abs=1e-4)
    assert moved_by(method, optimizers_for(method), *method.updates(batch)) == {
        "backbone",
        "head",
        "spreads",
    }


def test_miros_copy_sees_the_same_patches_and_no_stylization():
    method = make("miro", tiny_vit(patch_drop_rate=0.5), 16)
    assert metrics_of(method, batch_of(size=16))["penalty"].item() == pytest.approx(-5.756463)
    afield.stylize(network := tiny_vit(), layers=1, select="all")
    method, images = make("miro", network, 16), batch_of(size=16).images
    targets = method.targets(images)[-1]
    assert_close(network.norm(targets), network.eval().forward_features(images))
