"""Methods on hand-made batches, with the trainer's optimizers."""

import numpy as np
import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock, ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from afield.methods.contract import Batch, Task
from afield.methods.registry import find_method
from afield.models.backbone import Backbone
from afield.models.spec import Architecture, BackboneSpec
from afield.training.optimizers import Optimizers
from afield.training.settings import OptimSettings

# The methods whose own layers are far larger than a test's backbone.
NARROW = {name: {"method.mlp_width": 16} for name in ("dadg", "mmdaae", "mmld", "er", "adrmx")}


def backbone_of(network, size=4):
    return Backbone(network, BackboneSpec("test", Architecture("module"), image_size=size))


def tiny_resnet():
    return ResNet(BasicBlock, (1, 1, 1, 1), 0, channels=(4, 6, 8, 10), zero_init_last=False)


def tiny_vit(**options):
    return VisionTransformer(16, 4, num_classes=0, embed_dim=8, depth=4, num_heads=2, **options)


def make(name, network=None, size=4, task=None, **settings):
    torch.manual_seed(0)
    if network is None:
        network = nn.Sequential(nn.Conv2d(3, 6, 3), nn.Tanh(), nn.Flatten(), nn.Linear(24, 6))
    kind = find_method(name)
    task = Task(**{"num_classes": 3, "num_domains": 3, "batch_size": 4} | (task or {}))
    return kind(backbone_of(network, size), task, kind.Settings(**settings)).train()


def batch_of(images=None, labels=None, sizes=(4, 4, 4), step=0, size=4, rng=None, domains=None):
    generator = torch.Generator().manual_seed(step)
    if images is None:
        images = torch.randn(sum(sizes), 3, size, size, generator=generator)
    if labels is None:
        labels = torch.randint(3, (sum(sizes),), generator=generator)
    sources = tuple(domains or range(len(sizes)))
    domains = torch.tensor(sources).repeat_interleave(torch.tensor(sizes))
    rng = rng or np.random.default_rng(step)
    return Batch(images, labels, domains, sizes, step, rng, sources, torch.zeros_like(labels))


def gradient(loss, module):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(module.parameters()))])


def step_gradient(method, batch):
    """The gradient of a step's updates together, for backbone and head."""
    own = nn.ModuleList([method.backbone, method.head])
    return sum(gradient(update.loss, own) for update in method.updates(batch))


def erm_gradient(method, batch):
    loss = F.cross_entropy(method(batch.images), batch.labels)
    return gradient(loss, nn.ModuleList([method.backbone, method.head]))


def first_loss(method, batch):
    return next(method.updates(batch)).loss


def zero(module):
    for parameter in module.parameters():
        nn.init.zeros_(parameter)


def flat(module):
    return torch.cat([torch.zeros(0), *(each.detach().flatten() for each in module.parameters())])


def optimizers_for(method, **settings):
    return Optimizers(method, OptimSettings(**{"name": "adam", "lr": 1e-2} | settings))


def moved_by(method, optimizers, update):
    """Apply an update, and name the method's modules that it changed."""
    before = {name: flat(module) for name, module in method.named_children()}
    optimizers.apply(update)
    return {n for n, module in method.named_children() if not torch.equal(flat(module), before[n])}


class Rigged:
    """A generator whose Beta draws, and permutations if given, are fixed."""

    def __init__(self, beta, permutation=None):
        self.rng, self.fixed_beta, self.fixed_permutation = (
            np.random.default_rng(0),
            beta,
            permutation,
        )

    def beta(self, *_):
        return self.fixed_beta

    def permutation(self, count):
        return (
            self.rng.permutation(count)
            if self.fixed_permutation is None
            else self.fixed_permutation
        )

    def __getattr__(self, name):
        return getattr(self.rng, name)
