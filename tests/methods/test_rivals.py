"""The methods of ConvTran's tables, against known answers and naive transcriptions."""

import copy
import math
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np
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
from torch import nn, tensor
from torch.testing import assert_close

from afield.methods import jigen, mmdaae
from afield.methods.contrastive import semi_hard_triplet
from afield.methods.er import class_balanced_loss
from afield.methods.masf import clipped, confusion_gap
from afield.methods.mmld import renumbered


def in_order(beta=None):
    """Draws the domains as 0, 1, 2."""
    return Rigged(beta, np.arange(3))


def network_of(method):
    return nn.Sequential(method.backbone, method.head)


def stepped(network, loss, rate, change=lambda slope: slope):
    """A copy of the network after a step of plain SGD."""
    moved = copy.deepcopy(network)
    slopes = torch.autograd.grad(loss, list(network.parameters()), retain_graph=True)
    for weight, slope in zip(moved.parameters(), slopes, strict=True):
        weight.data -= rate * change(slope)
    return moved


def test_jigen_is_erm_when_switched_off():
    method = make("jigen", jigsaw_weight=0, intact=1, grey_tiles=0)
    assert_close(step_gradient(method, batch_of()), erm_gradient(method, batch_of()))


def test_jigen_shuffles_tiles_as_its_labels_say(monkeypatch):
    method, batch = make("jigen", nn.Flatten(), 7, intact=0, grey_tiles=0), batch_of(size=7)
    seen, targets, loss = [], [], F.cross_entropy
    method.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    monkeypatch.setattr(
        F, "cross_entropy", lambda x, y, **k: (targets.append(y), loss(x, y, **k))[1]
    )
    first_loss(method, batch)
    expected = batch.images.clone()
    for number, order in enumerate(method.orders[targets[1]].tolist()):
        for place, tile in enumerate(order):
            (y, x), (top, left) = (2 * np.array(divmod(each, 3)) for each in (place, tile))
            piece = batch.images[number, :, top : top + 2, left : left + 2]
            expected[number, :, y : y + 2, x : x + 2] = piece
    assert torch.equal(seen[0], expected) and len(set(targets[1].tolist())) > 5


def test_jigens_orders_are_far_apart_and_its_grey_is_grey():
    orders = jigen.distant_permutations(30)
    assert orders[0].tolist() == list(range(9)) and (np.sort(orders) == np.arange(9)).all()
    assert min((a != b).sum() for a, b in combinations(orders, 2)) >= 7
    method, seen = make("jigen", nn.Flatten(), 6, grey_tiles=1), []
    method.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    first_loss(method, batch_of(size=6))
    spec = method.backbone.spec
    pixels = seen[0].movedim(1, -1) * tensor(spec.std) + tensor(spec.mean)
    assert pixels.std(dim=-1).max() < 1e-6


@pytest.mark.parametrize(("network", "size"), [(tiny_resnet, 32), (tiny_vit, 16)])
def test_dsam_trains_a_domains_own_branch_and_predicts_by_their_mean(network, size):
    method = make("dsam", network(), size).eval()
    batch = batch_of(sizes=(4, 4), size=size, domains=(0, 2))
    first_loss(method, batch).backward()
    trained = [next(branch.parameters()).grad is not None for branch in method.branches]
    assert trained == [True, False, True]

    outputs, classifiers = method.block_outputs(batch.images), method.head.weight.chunk(3, dim=1)
    pairs = zip(method.branches, classifiers, strict=True)
    logits = torch.stack([branch(outputs) @ own.T + method.head.bias for branch, own in pairs])
    assert_close(method(batch.images), logits.mean(dim=0))
    own = torch.cat([logits[0, :4], logits[2, 4:]])
    assert_close(first_loss(method, batch), F.cross_entropy(own, batch.labels))


def test_a_dsam_branch_is_made_of_strided_convolutions():
    method = make("dsam", tiny_resnet(), 64).eval()
    outputs, branch = method.block_outputs(batch_of(size=64).images), method.branches[0]

    def convolve(maps, layer, stride=1):
        return F.conv2d(maps, layer[0].weight[..., None, None], layer[0].bias, stride).relu()

    state, *later = (each.movedim(-1, 1) for each in outputs)
    for reduction, node, maps in zip(branch.reductions, branch.nodes, later, strict=True):
        state = convolve(torch.cat([convolve(state, reduction, stride=2), maps], dim=1), node)
        assert state.shape[1] == 2 * maps.shape[1]
    assert_close(branch(outputs), state.mean(dim=(2, 3)))


def test_metareg_learns_its_penalty_by_the_formula_for_one_inner_step():
    method = make("metareg", task={"steps": 10}, inner_steps=1, inner_lr=0.5, meta_lr=2)
    batch = batch_of(rng=in_order())
    (own, labels), test, _ = batch.by_domain(method.features(batch.images).detach(), batch.labels)
    moved = stepped(method.head, F.cross_entropy(method.head(own), labels), 0.5)
    slope = gradient(F.cross_entropy(moved(test[0]), test[1]), moved)
    expected = (2 * 0.5 * flat(method.head).sign() * slope).clamp(min=0)
    list(method.updates(batch))
    found = torch.cat([method.strengths[:, :-1].flatten(), method.strengths[:, -1]])
    assert_close(found, expected)
    assert found.any()


def test_metareg_starts_again_under_its_penalty():
    method = make("metareg", task={"steps": 5}, meta_lr=1)
    fresh, optimizers = copy.deepcopy(method), optimizers_for(method)
    for step in range(2):
        moved = [moved_by(method, optimizers, each) for each in method.updates(batch_of(step=step))]
        assert moved == [{"backbone", "heads"}]
    (update,) = method.updates(batch := batch_of(step=2))
    assert update.reset_optimizer and torch.equal(flat(network_of(method)), flat(network_of(fresh)))
    sizes = torch.cat([method.head.weight, method.head.bias[:, None]], dim=1).abs()
    assert_close(update.metrics["penalty"], (method.strengths * sizes).sum())
    assert update.metrics["penalty"] > 0
    assert_close(step_gradient(fresh, batch), erm_gradient(fresh, batch))


def test_masf_confusion_gap():
    logits, labels = tensor([[4 * math.log(3), 0], [0, 0], [5, 9]]), tensor([0, 0, 1])
    found = confusion_gap(logits, labels, torch.zeros(1, 2), tensor([0]))
    assert found.item() == pytest.approx(0.068663, abs=1e-6)


def test_semi_hard_triplet_loss():
    torch.manual_seed(0)
    points, labels, terms = torch.randn(9, 2, requires_grad=True), [0, 0, 0, 0, 1, 1, 1, 1, 2], []
    for a, p in ((a, p) for a in range(9) for p in range(9) if a != p and labels[a] == labels[p]):
        distances = (points - points[a]).square().sum(dim=1)
        negatives = [distances[n] for n in range(9) if labels[n] != labels[a]]
        chosen = min((d for d in negatives if d > distances[p]), default=max(negatives))
        terms.append((0.7 + distances[p] - chosen).relu())
    found, expected = semi_hard_triplet(points, tensor(labels), 0.7), sum(terms) / len(terms)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each, points) for each in (found, expected)))
    (alone := semi_hard_triplet(points, torch.zeros(9), 1)).backward()
    assert alone == 0 and not points.grad.any()


def test_masf_takes_its_three_gradients_from_the_same_weights():
    method = make("masf", inner_lr=0.5, metric_weight=300)
    labels = tensor([0, 1, 2, 0] * 3)
    (batch := batch_of(labels=labels, rng=in_order())).rng.integers = lambda _: 2
    network = network_of(method)
    risk = F.cross_entropy(network(batch.images[:8]), labels[:8])
    moved = stepped(network, risk, 0.5, clipped)
    *others, test = batch.by_domain(moved(batch.images), labels)
    rows = [0, 1, 4, 5, 8, 9]
    triplet = semi_hard_triplet(method.metric(moved[0](batch.images[rows])), labels[rows], 10)
    meta = sum(confusion_gap(*other, *test) for other in others) / 2 + 300 * triplet
    slopes = torch.autograd.grad(meta, list(moved.parameters()), retain_graph=True)
    assert max(slope.norm() for slope in slopes) > 2
    expected = [
        (network, gradient(risk, network)),
        (method.metric, gradient(meta, method.metric)),
        (network, torch.cat([(x * min(1, 2 / x.norm())).flatten() for x in slopes])),
    ]
    optimizers = optimizers_for(method)
    for update, (module, slope) in zip(method.updates(batch), expected, strict=True):
        assert_close(gradient(update.loss, module), slope, atol=1e-4, rtol=1e-4)
        moves = {"metric"} if module is method.metric else {"backbone", "head"}
        assert moved_by(method, optimizers, update) == moves


def test_epifcr_loss_and_what_it_moves():
    method, batch = make("epifcr", task={"steps": 6}), batch_of(step=1, rng=in_order())
    optimizers = optimizers_for(method)
    *_, warming_up = method.updates(batch_of(step=0))
    assert_close(
        gradient(warming_up.loss, network_of(method)), 3 * erm_gradient(method, batch_of())
    )
    moved = [moved_by(method, optimizers, update) for update in method.updates(batch)]
    assert moved == [set(), set(), {"specialists"}, {"backbone", "head"}]

    features, (backbone, head) = method.features(batch.images), method.specialists[0]
    expected = (
        3 * F.cross_entropy(method.head(features), batch.labels)
        + 2 * F.cross_entropy(head(features[4:8]), batch.labels[4:8])
        + 0.05 * F.cross_entropy(method.head(backbone(batch.images[4:8])), batch.labels[4:8])
        + 0.3 * F.cross_entropy(method.random_head(features), batch.labels)
    )
    assert_close(list(method.updates(batch))[-1].loss, expected)


def test_cumix_without_mixing_is_a_multiple_of_erm():
    method, batch = make("cumix"), batch_of(rng=Rigged(beta=np.ones(12)))
    assert_close(step_gradient(method, batch), 6.1 * erm_gradient(method, batch))


@pytest.mark.parametrize(
    ("step", "foreign"), [(0, {False}), (10, {False}), (15, {False, True}), (20, {True})]
)
def test_cumix_turns_to_other_domains(step, foreign):
    method = make("cumix", task={"steps": 30})
    batch = batch_of(step=step, rng=Rigged(beta=np.full(12, 0.25)))
    rows = torch.arange(12)
    mixed, targets = method.mix(rows.float(), batch)
    partners = ((mixed - 0.25 * rows) / 0.75).round().long()
    assert set((batch.domains[partners] != batch.domains).tolist()) == foreign
    one_hot = F.one_hot(batch.labels, 3)
    assert_close(targets, 0.25 * one_hot + 0.75 * one_hot[partners])


def test_mmld_ramps_up_from_erm():
    method = make("mmld", task={"steps": 10, "num_images": 12}, mlp_width=8).eval()
    assert_close(step_gradient(method, batch_of()), erm_gradient(method, batch_of()))
    method.cluster_of[:2], method.cluster_weights = 1, tensor([1 / 10, 1 / 2, 1])
    batch = replace(batch_of(step=1), ids=torch.arange(12).flip(0))
    logits = method.head(features := method.features(batch.images))
    losses = F.cross_entropy(
        method.discriminator(features), tensor([0] * 10 + [1] * 2), reduction="none"
    )
    adversary = (losses[:10].mean() + losses[10:].mean()) / 2
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
    expected = F.cross_entropy(logits, batch.labels) + 0.462117 * (entropy - adversary)
    assert_close(step_gradient(method, batch), gradient(expected, network_of(method)))


@pytest.mark.parametrize(("network", "size"), [(tiny_resnet, 32), (tiny_vit, 16)])
def test_mmld_finds_the_domains_without_their_labels(network, size):
    method = make("mmld", network(), size, {"num_images": 12}, mlp_width=8).eval()
    domains = tensor([0] * 6 + [1] * 4 + [2] * 2)
    images = 0.1 * torch.randn(12, 3, size, size) + 3 * torch.eye(3)[domains][..., None, None]
    passes = SimpleNamespace(
        steps_per_epoch=5, map=lambda describe: (np.arange(12), describe(images).detach().numpy())
    )
    method.before_step(1, passes)
    assert not method.cluster_of.any()
    method.before_step(5, passes)
    assert torch.equal(method.cluster_of[:, None] == method.cluster_of, domains[:, None] == domains)
    assert_close(method.cluster_weights[method.cluster_of[[0, 6, 10]]], 1 / tensor([6, 4, 2]))


def test_mmld_keeps_its_clusters_numbers():
    earlier = np.array([0, 0, 1, 1, 2, 2])
    assert renumbered(np.array([2, 0, 1])[earlier], earlier, 3).tolist() == earlier.tolist()


def test_er_scales_only_what_reaches_the_backbone():
    def balanced(logits, labels):
        means = [F.cross_entropy(logits[labels == c], labels[labels == c]) for c in labels.unique()]
        return sum(means) / len(means)

    method, batch = make("er", mlp_width=16, entropy_weight=0.3).eval(), batch_of()
    features, labels = method.features(batch.images), batch.labels
    assert_close(class_balanced_loss(features, labels), balanced(features, labels))
    expected = F.cross_entropy(method.head(features), labels)
    expected = expected - 0.1 * F.cross_entropy(method.discriminator(features), batch.domains)
    for i in range(3):
        own = batch.domains == i
        expected = expected - 0.3 / 3 * balanced(method.adversaries[i](features[own]), labels[own])
        expected = expected + 0.05 / 3 * balanced(method.teachers[i](features[~own]), labels[~own])
    _, update = method.updates(batch)
    assert_close(*(gradient(loss, network_of(method)) for loss in (update.loss, expected)))

    method = make("er", mlp_width=16, domain_weight=0, transfer_weight=0, entropy_weight=0)
    _, update = method.updates(batch)
    assert_close(gradient(update.loss, network_of(method)), erm_gradient(method, batch))
    optimizers = optimizers_for(method)
    moved = [moved_by(method, optimizers, update) for update in method.updates(batch)]
    assert moved == [{"teachers"}, {"backbone", "head", "discriminator", "adversaries"}]


def test_dadg_against_its_three_steps():
    method = make("dadg", mlp_width=8, adversary_lr=0.5, inner_lr=0.3)
    batch, network = batch_of(rng=in_order()), network_of(method)
    said = method.discriminator(method.features(batch.images[:8])).sigmoid()
    confusion = -(said[:4].log() + (1 - said[4:]).log()).mean() / 2
    backbone = stepped(method.backbone, confusion, -0.5)
    discriminator = stepped(method.discriminator, confusion, 0.5)
    updates = method.updates(batch)
    optimizers_for(method).apply(next(updates))
    assert_close(flat(method.backbone), flat(backbone))
    assert_close(flat(method.discriminator), flat(discriminator))

    risk = F.cross_entropy(network(batch.images[:8]), batch.labels[:8])
    moved = stepped(network, risk, 0.3)
    test_loss = F.cross_entropy(moved(batch.images[8:]), batch.labels[8:])
    expected = gradient(risk, network) + gradient(test_loss, moved)
    assert_close(gradient(next(updates).loss, network), expected)


def test_mmdaae_losses_and_what_they_move():
    assert mmdaae.distance(tensor([[0.0]]), tensor([[1.0]])).item() == pytest.approx(
        0.358268, abs=1e-6
    )
    method, batch = make("mmdaae", mlp_width=8, dropout=0), batch_of()
    codes = method.encoder(features := method.backbone(batch.images))
    expected = (
        F.cross_entropy(method(batch.images), batch.labels)
        + 0.1 * (method.decoder(codes) - features.detach()).square().mean()
        + 2 / 3 * sum(mmdaae.distance(*pair) for pair in combinations(codes.split(4), 2))
        + 0.1 * (method.discriminator(codes) - 1).square().mean()
    )
    assert_close(gradient(first_loss(method, batch), method), gradient(expected, method))
    optimizers = optimizers_for(method)
    first, second = (moved_by(method, optimizers, update) for update in method.updates(batch))
    assert first == {"backbone", "head", "encoder", "hidden", "decoder"}
    assert second == {"discriminator"}
    zero(method.discriminator)
    assert list(method.updates(batch))[1].loss == 1
