"""`check_method`: a test of any method against what the trainer relies on."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import torch
from timm.models.resnet import BasicBlock, ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from afield.config.options import Assignments, parse_assignments
from afield.config.sizes import height_width
from afield.errors import listing, unknown_name
from afield.inference.extract import evaluating
from afield.inference.model_file import load_model, save_model
from afield.methods.contract import Method
from afield.methods.milestones import milestones_of
from afield.methods.registry import find_method
from afield.models.backbone import set_precision
from afield.runs.fit import Fitted, Records, fit
from afield.runs.inputs import RunInputs
from afield.runs.prepare import Prepared, prepare, start_runtime
from afield.runs.settings import Settings, resolve_settings
from afield.seeds import stream

_SIZE, _CLASSES = 24, 3
_COMMON = {
    "recipe": "domainbed",
    "data.validation": 0.34,
    "augment.jitter": 0,
    "augment.hue": 0,
    "model.image_size": _SIZE,
    "model.dropout": 0.1,
    "optim.lr": 1e-3,
    "train.steps": 6,
    "train.eval_every": 3,
    "train.eval_first": False,
    "train.select": "last",
    "train.device": "cpu",
    "train.workers": 0,
    "train.precision": "float32",
}
# Between them they use every part of the trainer that a method could trip over.
_BY_BACKBONE: dict[str, dict[str, Any]] = {
    "vit": {
        "style.name": "atfs",
        "style.layers": 1,
        "model.pool": "token+mean",
        "model.tune": "attention",
        "model.drop_patches": 0.25,
        "head.fit": True,
        "average.kind": "uniform",
    },
    "cnn": {"style.name": "mixstyle", "model.freeze_batch_norm": False},
}


def check_method(
    method: str | type[Method],
    backbone: Literal["vit", "cnn"] | None = None,
    *,
    set: Assignments = None,
) -> None:
    """Check that a method trains, resumes exactly, and predicts the same once saved and loaded.

    It takes six steps on generated images, on a CPU. A failure is an AssertionError with the
    likely cause.

    Args:
        method: What `afield.train` takes: a name, "FILE.py:Class" or the class.
        backbone: A tiny ViT or a tiny ResNet. By default each one that the method's `needs` allow.
        set: Settings for the runs, such as the method's own.
    """
    if backbone not in (None, *_BY_BACKBONE):
        raise unknown_name("backbone to check on", backbone, _BY_BACKBONE)
    kind = find_method(method)
    possible = ["vit"] if kind.needs.class_token else list(_BY_BACKBONE)
    for name in [backbone] if backbone else possible:
        with torch.random.fork_rng(devices=[]), TemporaryDirectory() as folder:
            try:
                _check(*_setup(kind, name, parse_assignments(set)), Path(folder))
            except AssertionError as error:
                raise AssertionError(f"{kind.__name__} on a {name}: {error}") from error


def _setup(kind: type[Method], name: str, given: dict[str, Any]) -> tuple[RunInputs, Settings]:
    needs = kind.needs
    values = {k: v for k, v in (_COMMON | _BY_BACKBONE[name]).items() if k not in kind.prefers}
    values |= {f"method.{key}": None for key in milestones_of(kind)}
    values |= {
        "train.batch_size": max(2, needs.batch_size),
        "train.max_domains": max(3, needs.sources),
    }
    settings = resolve_settings({"method": kind, "backbone": f"tiny {name}"}, None, values | given)
    # The ViT's steps lack one of the sources, as steps do where there are many.
    sources = max(3, needs.sources) + (name == "vit")
    data = {f"domain {i}": _images(i) for i in range(min(sources, needs.max_sources or sources))}
    torch.manual_seed(0)
    return RunInputs.open(data, settings.data, _network(name)), settings


def _images(domain: int) -> list[tuple[np.ndarray, int]]:
    """Noise, brighter from class to class, under a tint for the domain."""
    rng = stream("check_method", domain)
    tint, labels = rng.integers(60, size=3), [*range(_CLASSES)] * 2
    noise = rng.integers(90, size=(len(labels), _SIZE, _SIZE, 3))
    return [((x + tint + 50 * y).astype(np.uint8), y) for x, y in zip(noise, labels, strict=True)]


def _network(name: str) -> nn.Module:
    if name == "vit":
        return VisionTransformer(_SIZE, 8, num_classes=0, embed_dim=16, depth=2, num_heads=2)
    block: Any = BasicBlock
    return ResNet(
        block, (1, 1, 1, 1), 0, output_stride=16, channels=(8, 8, 16, 32), zero_init_last=False
    )


def _check(inputs: RunInputs, settings: Settings, folder: Path) -> None:
    with start_runtime(settings.train, progress=False) as runtime:
        prepared = prepare(inputs, settings, runtime)
        before = {name: each.clone() for name, each in prepared.method.named_parameters()}
        unbroken = fit(prepared)
        _check_training(prepared.method, before)
        resumed = None
        while resumed is None:
            resumed = _fit_a_stretch(prepare(inputs, settings, runtime), folder / "checkpoint.pt")
    _check_resuming(unbroken, resumed)
    _check_inference(prepared, inputs.module, folder / "model.safetensors")


class _Interrupted(Exception):
    pass


def _fit_a_stretch(prepared: Prepared, checkpoint: Path) -> Fitted | None:
    """Train up to the next validation; None if the run is not over by then."""
    counts = []

    def interrupt(records: Records) -> None:
        counts.append(len(records))
        if counts[-1] > counts[0] and records[-1]["step"] < prepared.schedule.steps:
            raise _Interrupted

    with suppress(_Interrupted):
        return fit(prepared, checkpoint, interrupt)
    return None


def _check_training(method: Method, before: dict[str, Tensor]) -> None:
    weights = {name: each for name, each in method.named_parameters() if each.requires_grad}
    for part in ["backbone", "head"] if method.ends_in_head() else ["backbone"]:
        own = [name for name in weights if name.startswith(f"{part}.")]
        _require(
            not own or any(not weights[name].equal(before[name]) for name in own),
            f"training did not change the {part}. Look for a detached loss, and at `groups` and "
            "`moves`. If it is meant to stay, freeze it in `setup`.",
        )


def _check_resuming(unbroken: Fitted, resumed: Fitted) -> None:
    first, second = unbroken.method.state_dict(), resumed.method.state_dict()
    differing = [name for name in first if not first[name].equal(second[name])]
    _require(
        not differing and unbroken.records == resumed.records,
        f"a resumed run differs from an unbroken one, in {listing(differing, 3) or 'its metrics'}. "
        "Keep all state in parameters and buffers, and take random numbers only from `batch.rng` "
        "or torch's generator.",
    )


def _check_inference(prepared: Prepared, module: nn.Module | None, path: Path) -> None:
    method, size = prepared.method, prepared.method.backbone.spec.image_size
    set_precision(method, "float32")
    save_model(path, method, prepared.metadata)
    loaded, _ = load_model(path, module, type(method))
    images = torch.randn(4, 3, *height_width(size))
    with evaluating(method), evaluating(loaded):
        logits, again = method(images), method(images)
        reloaded, alone = loaded(images), loaded(images[:1])
    _require(
        logits.shape == (len(images), _CLASSES) and bool(logits.isfinite().all()),
        f"`forward` must give a finite logit for each image and class, not {logits}.",
    )
    _require(logits.equal(again), "its predictions are random, even in evaluation mode.")
    _require(
        logits.equal(reloaded),
        "the saved model predicts otherwise than the trained one. All that inference uses must be "
        "in parameters and buffers, and none of it in `training_only`.",
    )
    _require(
        method.depends_on_batch or alone.allclose(logits[:1], rtol=1e-3, atol=1e-3),
        "an image's prediction depends on the rest of its batch. If it is meant to, set "
        "`depends_on_batch = True`.",
    )


def _require(condition: bool, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)
