import copy
import math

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
    zero,
)
from torch import nn, tensor
from torch.testing import assert_close

import afield
from afield.methods.contract import Batch
from afield.methods.coral import CORAL
from afield.methods.irm import irm_penalty
from afield.methods.mdsdi import entanglement
from afield.methods.mmd import MMD
from afield.methods.sagnet import swap_content, swap_style
from afield.methods.sdvit import distillation
from afield.methods.selfreg import classmates


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("swad", {}),
        ("irm", {"irm_lambda": 0, "irm_penalty_anneal_iters": 0}),
        ("vrex", {"vrex_lambda": 0, "vrex_penalty_anneal_iters": 0}),
        ("groupdro", {"groupdro_eta": 0}),
        ("mixup", {}),
        ("mldg", {"mldg_beta": 0}),
        ("coral", {"mmd_gamma": 0}),
        ("mmd", {"mmd_gamma": 0}),
        ("dann", {"adversary_weight": 0}),
        ("cdann", {"adversary_weight": 0}),
    ],
)
def test_equals_erm_when_switched_off_and_not_otherwise(name, settings):
    method, batch = make(name, **settings), batch_of(rng=Rigged(beta=1.0))
    assert_close(step_gradient(method, batch), erm_gradient(method, batch))
    if name != "swad":
        method, batch = make(name), batch_of(rng=Rigged(beta=0.5))
        assert not torch.allclose(step_gradient(method, batch), erm_gradient(method, batch))


def with_domain_losses(monkeypatch, losses):
    monkeypatch.setattr(Batch, "losses_by_domain", lambda batch, logits: tensor(losses))


def test_erm_with_a_zero_head():
    zero((method := make("erm")).head)
    assert first_loss(method, batch_of()).item() == pytest.approx(math.log(3))


def test_irm_penalty():
    assert irm_penalty(tensor([[1.0, 0.0]] * 4), tensor([0] * 4)) == pytest.approx(
        0.072329, abs=1e-6
    )
    logits, labels = torch.randn(5, 3), tensor([0, 2, 1, 1, 0])
    scale = torch.ones((), requires_grad=True)
    even, odd = (
        torch.autograd.grad(F.cross_entropy(scale * logits[i::2], labels[i::2]), scale)[0]
        for i in (0, 1)
    )
    assert_close(irm_penalty(logits, labels), even * odd)


@pytest.mark.parametrize("name", ["irm", "vrex"])
def test_the_penalty_has_weight_one_until_the_optimizer_restarts(name):
    method = make(name, **{f"{name}_lambda": 50.0, f"{name}_penalty_anneal_iters": 2})
    optimizers = optimizers_for(method)
    for step, weight, adam_steps in [(0, 1, 1), (1, 1, 2), (2, 50, 1), (3, 50, 2)]:
        (update,) = method.updates(batch_of(step=step))
        assert_close(update.loss, update.metrics["risk"] + weight * update.metrics["penalty"])
        optimizers.apply(update)
        assert optimizers.state_dict()["main"][0]["step"] == adam_steps


def test_vrex_penalty(monkeypatch):
    with_domain_losses(monkeypatch, [1.0, 2.0, 3.0])
    assert next(make("vrex").updates(batch_of())).metrics["penalty"] == pytest.approx(2 / 3)


def test_groupdro_weights(monkeypatch):
    with_domain_losses(monkeypatch, [0.0, math.log(3)])
    method = make("groupdro", task={"num_domains": 2}, groupdro_eta=1.0)
    assert first_loss(method, batch_of(sizes=(4, 4))) == pytest.approx(0.823959, abs=1e-6)
    assert method.log_weights.softmax(0).tolist() == pytest.approx([1 / 4, 3 / 4])

    method = make("groupdro", task={"num_domains": 4}, groupdro_eta=1.0)
    loss = first_loss(method, batch_of(sizes=(4, 4), domains=[1, 3]))
    assert loss == pytest.approx(0.823959, abs=1e-6)
    assert method.log_weights.softmax(0).tolist() == pytest.approx([1 / 6, 1 / 6, 1 / 6, 1 / 2])


def ring(batch):
    parts = batch.by_domain(batch.images, batch.labels)
    return [(parts[2], parts[0]), (parts[0], parts[1]), (parts[1], parts[2])]


def test_mixup_follows_the_formula():
    method, batch = make("mixup"), batch_of(rng=Rigged(0.3, [2, 0, 1]))
    expected = 0
    for (x_i, y_i), (x_j, y_j) in ring(batch):
        logits = method(0.3 * x_i + 0.7 * x_j)
        expected += (0.3 * F.cross_entropy(logits, y_i) + 0.7 * F.cross_entropy(logits, y_j)) / 3
    assert_close(first_loss(method, batch), expected)


def meta_gradient(model, part, train, test, beta, task):
    """G_i + β G_j the slow way: a copy, and a real step of a new Adam on its `part`."""
    twin = copy.deepcopy(model)
    adam = torch.optim.Adam(part(twin).parameters(), task.lr, weight_decay=task.weight_decay)
    F.cross_entropy(twin(train[0]), train[1]).backward()
    first = torch.cat([parameter.grad.flatten() for parameter in part(twin).parameters()])
    adam.step()
    return first + beta * gradient(F.cross_entropy(twin(test[0]), test[1]), part(twin))


def test_mldg_matches_copies_moved_by_adam():
    method = make("mldg", task={"lr": 0.05, "weight_decay": 0.1}, mldg_beta=0.7)
    batch = batch_of(rng=Rigged(None, [2, 0, 1]))
    expected = sum(
        meta_gradient(method, lambda m: m, *pair, 0.7, method.task) for pair in ring(batch)
    )
    assert_close(step_gradient(method, batch), expected / 3)
    assert [update.accumulate for update in method.updates(batch)] == [True, True, False]


def test_mldg_without_an_inner_step_scales_the_erm_gradient():
    method, batch = make("mldg", task={"lr": 0.0}, mldg_beta=2.0), batch_of()
    assert_close(step_gradient(method, batch), 3 * erm_gradient(method, batch))


def test_coral_and_mmd_distances():
    assert CORAL.distance(tensor([[0.0, 0], [2, 0]]), tensor([[0.0, 0], [0, 2]])) == 3
    assert MMD.distance(tensor([[0.0, 0]]), tensor([[0.0, 1]])) == pytest.approx(7.476375)


@pytest.mark.parametrize("name", ["coral", "mmd"])
def test_alignment_averages_over_pairs(name):
    method, batch = make(name, mmd_gamma=2.0), batch_of()
    a, b, c = method.features(batch.images).split(4)
    penalty = (method.distance(a, b) + method.distance(a, c) + method.distance(b, c)) / 3
    expected = F.cross_entropy(method(batch.images), batch.labels) + 2 * penalty
    assert_close(first_loss(method, batch), expected)
    assert next(method.updates(batch_of(sizes=(4,)))).metrics["penalty"] == 0


@pytest.mark.parametrize(("turns", "order"), [(1, "gdgd"), (2, "dgddgd")])
@pytest.mark.parametrize("name", ["dann", "cdann"])
def test_adversaries_take_turns_and_the_idle_side_stays(name, turns, order):
    method = make(name, d_steps_per_g_step=turns, grad_penalty=0.1)
    optimizers = optimizers_for(method)
    adversary = {"discriminator"} | ({"class_embedding"} if name == "cdann" else set())
    for step, side in enumerate(order):
        (update,) = method.updates(batch_of(step=step))
        expected = {"backbone", "head"} if side == "g" else adversary
        assert moved_by(method, optimizers, update) == expected
        assert list(update.metrics) == ["gen_loss" if side == "g" else "disc_loss"]


def test_cdann_follows_the_formula():
    method = make("cdann", adversary_weight=0.5, grad_penalty=3.0)
    batch = batch_of(labels=tensor([0, 0, 0, 1] * 3))
    u = method.features(batch.images) + method.class_embedding.weight[batch.labels]
    losses = F.cross_entropy(method.discriminator(u), batch.domains, reduction="none")
    slope = torch.autograd.grad(losses.sum(), u, retain_graph=True)[0]
    adversary = losses @ tensor([1 / 18, 1 / 18, 1 / 18, 1 / 6] * 3) + 3 * slope.square().sum() / 12
    expected = F.cross_entropy(method(batch.images), batch.labels) - 0.5 * adversary
    assert_close(first_loss(method, batch), expected)


def test_mtl_embeds_each_domain():
    method, batch = make("mtl", mtl_ema=0.9), batch_of()
    loss, parts = first_loss(method, batch), method.backbone(batch.images).split(4)
    assert_close(method.embeddings, 0.9 * torch.stack([part.mean(0) for part in parts]))
    logits = method.head(
        torch.cat([torch.cat([f, 0.9 * f.mean(0).expand(4, 6)], 1) for f in parts])
    )
    assert_close(loss, 3 * F.cross_entropy(logits, batch.labels))
    assert torch.equal(method.eval()(batch.images), method(batch.images))
    assert not torch.allclose(method(batch.images[:2])[0], method(batch.images)[0])


def test_sagnet_swaps():
    f, own, turned = torch.randn(3, 8), torch.arange(3), tensor([1, 2, 0])
    assert_close(swap_style(f, own, torch.rand(3, 1)), f)
    assert_close(swap_content(f, own), f)
    restyled = swap_style(f, turned, torch.zeros(3, 1))
    assert_close(torch.var_mean(restyled, 1), torch.var_mean(f[turned], 1), atol=1e-3, rtol=0)
    assert_close(
        swap_content(f, turned)[[2, 0, 1]], swap_style(f, tensor([2, 0, 1]), torch.zeros(3, 1))
    )


def test_sagnet_passes():
    method = make("sagnet", sag_w_adv=0.2)
    optimizers = optimizers_for(method)
    moved = [moved_by(method, optimizers, update) for update in method.updates(batch_of())]
    assert moved == [{"backbone", "head"}, {"style_head"}, {"backbone"}]
    assert optimizers.state_dict()["backbone"][0]["step"] == 2
    zero(method.style_head)
    assert list(method.updates(batch_of()))[2].loss.item() == pytest.approx(0.2 * math.log(3))


def test_arm_trains_its_context_and_keeps_groups_apart():
    method, batch = make("arm"), batch_of()
    stem = method.backbone.network[0].weight
    assert torch.equal(stem[:, 3], stem[:, 0])
    assert "context" in moved_by(method, optimizers_for(method), next(method.updates(batch)))
    changed = batch.images.clone()
    changed[0] += 5
    differs = (method.eval()(changed) != method(batch.images)).any(dim=1)
    assert differs.tolist() == [True] * 4 + [False] * 8


@pytest.mark.parametrize("name", ["t2t_vit_14", "t2t_vit_t_14", "convtran:test_resnet"])
def test_arm_widens_other_stems(name):
    network = afield.create_model(name, 0, pretrained=False, image_size=32)
    assert make("arm", network, size=32).eval()(torch.randn(2, 3, 32, 32)).shape == (2, 3)


def test_rsc_masks():
    method = make("rsc", rsc_b_drop_factor=1.0)
    method.head.weight.data[0] = torch.arange(1.0, 7.0)
    assert method.masks(torch.ones(1, 6), tensor([0])).tolist() == [[True] * 4 + [False] * 2]
    method, batch = make("rsc", rsc_f_drop_factor=0.0, rsc_b_drop_factor=0.0), batch_of()
    assert (~method.masks(method.features(batch.images), batch.labels)).sum() == 1


def test_rsc_follows_the_formula():
    method, batch = make("rsc"), batch_of()
    f, rows = method.features(batch.images), (range(12), batch.labels)
    g = torch.autograd.grad(method.head(f)[rows].sum(), f)[0].numpy()
    masks = tensor(g < np.percentile(g, 200 / 3, axis=1, keepdims=True))
    fall = (method.head(f).softmax(1) - method.head(f * masks).softmax(1))[rows].detach().numpy()
    masks[fall < np.percentile(fall, 200 / 3)] = True
    assert_close(first_loss(method, batch), F.cross_entropy(method.head(f * masks), batch.labels))


def test_selfreg_with_distinct_labels():
    method, batch = make("selfreg"), batch_of(labels=tensor([2, 0, 1]), sizes=(3,))
    f = method.features(batch.images)
    risk = F.cross_entropy(method.head(f), batch.labels)
    expected = risk + 0.3 * min(risk.item(), 1) * F.mse_loss(f, method.projector(f))
    (update,) = method.updates(batch)
    assert_close(update.loss, expected)
    assert "projector" in moved_by(method, optimizers_for(method), update)


def test_selfreg_follows_the_formula():
    method, batch = make("selfreg"), batch_of(rng=Rigged(0.3))
    rng = np.random.default_rng(0)
    pi, sigma = classmates(batch.labels, rng), classmates(batch.labels, rng)
    assert sorted(pi.tolist()) == list(range(12)) != pi.tolist()
    assert torch.equal(batch.labels[pi], batch.labels)
    f = method.features(batch.images)
    o, p = method.head(f), method.projector(f)
    r1 = F.mse_loss(o, o[pi]) + 0.3 * F.mse_loss(f, p[pi])
    r2 = F.mse_loss(o, 0.3 * o[pi] + 0.7 * o[sigma]) + 0.3 * F.mse_loss(
        f, 0.3 * p[pi] + 0.7 * p[sigma]
    )
    assert_close(next(method.updates(batch)).metrics["penalty"], 0.3 * r1 + 0.7 * r2)


def test_mdsdi_entanglement():
    both = tensor([[1.0, 1], [-1, -1]])
    assert entanglement(both, both) == 1
    assert entanglement(tensor([[1.0], [1], [-1], [-1]]), tensor([[1.0], [-1], [1], [-1]])) == 1


def test_mdsdi_reverses_the_adversarys_gradient():
    method, batch = make("mdsdi"), batch_of()
    adversary = next(method.updates(batch)).metrics["adversary"]
    plain = F.cross_entropy(method.discriminator(method.backbone(batch.images)), batch.domains)
    assert_close(gradient(adversary, method.backbone), -gradient(plain, method.backbone))


def test_mdsdi_second_step_is_mldg_on_the_specific_side_alone():
    method, batch = make("mdsdi", task={"lr": 0.05}), batch_of()
    optimizers, updates = optimizers_for(method), method.updates(batch)
    assert moved_by(method, optimizers, next(updates)) == set(dict(method.named_children()))

    def part(model):
        return nn.ModuleList([model.specific, model.head])

    expected = 0
    for domain in range(3):
        test = batch.domains == domain
        train, test = ((batch.images[rows], batch.labels[rows]) for rows in (~test, test))
        expected += meta_gradient(method, part, train, test, 1.0, method.task) / 3
    assert_close(sum(gradient(each.loss, part(method)) for each in updates), expected)

    invariant = flat(method.backbone)
    for update in list(method.updates(batch))[1:]:
        moved = moved_by(method, optimizers, update)
    assert moved == {"specific", "head"}
    assert torch.equal(flat(method.backbone), invariant)


def test_sdvit_distillation():
    teacher = tensor([[3 * math.log(3), 0]])
    assert distillation(teacher, torch.zeros(1, 2), 3.0) == pytest.approx(0.588654, abs=1e-6)


@pytest.mark.parametrize("block", [1, 3])
def test_sdvit_reads_a_blocks_class_token(block):
    vit = afield.create_model("vit_micro", 0, image_size=16)
    method, rng = make("sdvit", vit, size=16), Rigged(None)
    rng.integers = lambda depth: block
    batch = batch_of(size=16, rng=rng)
    (update,) = method.updates(batch)
    tokens = vit.blocks[: block + 1](vit._pos_embed(vit.patch_embed(batch.images)))
    early, final = method.head(vit.norm(tokens)[:, 0]), method(batch.images)
    assert_close(update.metrics["penalty"], distillation(final, early, 3.0))
    assert (update.metrics["penalty"] == 0) == (block == 3)
