"""On made-up problems, the methods do what they are for."""

import pytest
import torch
from methods.bench import batch_of, make, optimizers_for
from sklearn.linear_model import LogisticRegression
from torch import nn


def as_images(*channels):
    return torch.stack(channels, dim=1)[..., None, None]


def fit(name, draw, domains, steps, network=None, size=256, lr=1e-2, **settings):
    """`draw(domain, count)` gives one-pixel images and labels."""
    task = {"num_classes": 2, "num_domains": len(domains)}
    method = make(name, network or nn.Flatten(), size=1, task=task, **settings)
    optimizers = optimizers_for(method, lr=lr)
    for step in range(steps):
        images, labels = map(torch.cat, zip(*(draw(each, size) for each in domains), strict=True))
        for update in method.updates(batch_of(images, labels, (size,) * len(domains), step)):
            optimizers.apply(update)
    return method.eval()


def accuracy(method, draw, domain):
    images, labels = draw(domain, 4000)
    return (method(images).argmax(dim=1) == labels).float().mean().item()


def signs(labels, agreement):
    return (2 * labels - 1) * torch.where(torch.rand(len(labels)) < agreement, 1.0, -1.0)


def coloured(agreement, count):
    """Brightness tells the class three times in four everywhere. Colour does so as `agreement`."""
    labels = torch.randint(2, (count,))
    brightness, colour = signs(labels, 0.75), signs(labels, agreement)
    return as_images(brightness + colour, brightness - colour, brightness), labels


@pytest.mark.parametrize("name", ["irm", "vrex"])
def test_invariance_beats_erm_where_the_colour_cue_turns(name):
    settings = {f"{name}_lambda": 100, f"{name}_penalty_anneal_iters": 100}
    erm = fit("erm", coloured, [0.95, 0.8], 150)
    invariant = fit(name, coloured, [0.95, 0.8], 400, size=4096, **settings)
    assert accuracy(erm, coloured, 0.1) < 0.2
    assert accuracy(invariant, coloured, 0.1) > 0.6


def test_groupdro_raises_the_worst_source():
    sources = [0.98, 0.98, 0.98, 0.5]
    erm, robust = (
        fit("erm", coloured, sources, 200),
        fit("groupdro", coloured, sources, 200, groupdro_eta=0.1),
    )
    worst = [min(accuracy(method, coloured, each) for each in sources) for method in (erm, robust)]
    assert worst[0] < 0.55 and worst[1] > 0.7


def tinted(domain, count):
    labels = torch.randint(2, (count,))
    noise = 0.5 * torch.randn(3, count)
    return as_images(2 * labels - 1 + noise[0], 2 * domain - 1 + noise[1], noise[2]), labels


def test_dann_hides_the_domain_from_a_probe():
    def probe(name, **settings):
        network = nn.Sequential(nn.Flatten(), nn.Linear(3, 2, bias=False))
        nn.init.eye_(network[1].weight)  # One feature starts as the class, the other as the domain.
        method = fit(name, tinted, [0, 1], 500, network, size=128, lr=5e-3, **settings)
        features = torch.cat([method.features(tinted(d, 1000)[0]) for d in (0, 1)]).detach()
        domains = [0] * 1000 + [1] * 1000
        guess = LogisticRegression().fit(features[::2], domains[::2])
        return guess.score(features[1::2], domains[1::2]), accuracy(method, tinted, 0)

    (erm_leak, _), (dann_leak, dann_accuracy) = probe("erm"), probe("dann", mlp_width=32)
    assert erm_leak > 0.85 and dann_leak < erm_leak - 0.15
    assert dann_accuracy > 0.9
