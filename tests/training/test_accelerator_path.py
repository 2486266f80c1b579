"""What a run does on CUDA. Each test runs on the CPU too, as far as a CPU can show it."""

from unittest.mock import patch

import pytest
import torch
from support import interrupted_at, model_bytes, train_tiny, weights_of
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import afield
from afield.data.loading.reader import CatalogueReader
from afield.methods.erm import ERM
from afield.methods.registry import BUILT_IN
from afield.runtime.devices import choose_precision
from afield.styles import tokens
from afield.training import image_store, loop

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
UNCHECKED = {"augment.check": False, "augment.flip": 0.5, "augment.turn": True}
SGD = {"optim.name": "sgd", "optim.fresh_lr": 0.02, "train.precision": "float32"}


@on_each_device
def test_the_room_on_the_device_changes_the_decoding_and_not_the_model(device, shapes, tmp_path):
    def train(name, room):
        resized = CatalogueReader.resized
        with (
            patch.object(image_store, "_spare_bytes", lambda _: room),
            patch.object(CatalogueReader, "resized", autospec=True, side_effect=resized) as seen,
        ):
            settings = UNCHECKED | {"train.exact": True, "train.balance_classes": False}
            run = train_tiny(shapes, tmp_path / name, steps=18, device=device, set=settings)
        return model_bytes(run), seen.call_count

    models, decoded = zip(*map(train, "abc", (0, 30_000, 10**8)), strict=True)
    assert len(set(models)) == 1
    assert 18 * 12 == decoded[0] > decoded[1] > decoded[2] >= 72
    assert decoded[2] == 72 + 2 * 12 or device == "cuda"  # There, steps are decoded ahead.


@on_each_device
@pytest.mark.parametrize("settings", [UNCHECKED, {"train.precision": "float16"}])
def test_resuming_is_exact(device, settings, shapes, tmp_path):
    options = {"device": device, "eval_every": 1, "set": settings | {"train.exact": True}}
    with interrupted_at(2):
        train_tiny(shapes, tmp_path / "a", **options)
    resumed, unbroken = (train_tiny(shapes, tmp_path / name, **options) for name in "ab")
    assert model_bytes(resumed) == model_bytes(unbroken)


class Faint(ERM):
    """Its gradients are below what float16 can hold."""

    def updates(self, batch):
        for update in super().updates(batch):
            yield afield.Update(update.loss * 1e-6)


@on_each_device
def test_float16_keeps_small_gradients(device, shapes, tmp_path):
    def weights(name, steps=3, **settings):
        settings = SGD | {"optim.fresh_lr": 2e4, "optim.clip": 1, "head.images": 1} | settings
        options = {"method": Faint, "stylize": "none", "device": device, "set": settings}
        run = train_tiny(shapes, tmp_path / name, steps=steps, eval_every=3, **options)
        return weights_of(run)["backbone.network.patch_embed.proj.weight"]

    start = weights("start", 0)
    exact, half = weights("a") - start, weights("b", **{"train.precision": "float16"}) - start
    assert 0 < (half - exact).norm() < 0.1 * exact.norm()


def test_a_step_that_overflows_float16_is_skipped_and_lowers_the_scale(shapes, tmp_path):
    class Loud(ERM):
        def updates(self, batch):
            for update in super().updates(batch):
                yield afield.Update(update.loss * 1e12)

    options = {"method": Loud, "eval_every": 1, "set": {"train.precision": "float16"}}
    for stop in (1, 2):
        with interrupted_at(stop):
            train_tiny(shapes, tmp_path / "a", **options)
    assert torch.load(tmp_path / "a/checkpoint.pt")["loss_scale"]["scale"] == 2**10
    runs = [train_tiny(shapes, tmp_path / n, steps=s, **options) for n, s in (("a", 4), ("b", 1))]
    assert_close(*map(weights_of, runs), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("capability", "plain_loss", "chosen"),
    [(9, False, "bfloat16"), (7, True, "float16"), (7, False, "float32"), (6, True, "float32")],
)
def test_the_precision_suits_the_gpu(capability, plain_loss, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: capability >= 8)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    assert choose_precision("auto", torch.device("cuda"), plain_loss) == chosen


class Waits(TorchFunctionMode):
    """Notes the calls that would make the CPU wait if the tensors were on a GPU."""

    NAMES = frozenset({"item", "tolist", "cpu", "numpy", "nonzero", "unique", "new_tensor"})
    NAMES |= {"__bool__", "__int__", "__float__", "__index__", "bincount", "masked_select"}

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        sent = name == "to" and any(isinstance(each, torch.device) for each in args)
        built = name in ("tensor", "as_tensor") and "device" in kwargs
        masked = name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        if name in self.NAMES or sent or built or masked:
            self.seen.append(name)
        return function(*args, **kwargs)


def waits_in_steps(shapes, folder, monkeypatch, **options):
    """From the end of the first step to the end of the second, so the loading of batches too."""
    mode, take_step = Waits(), loop.Trainer._step

    def watched_step(trainer, batch):
        take_step(trainer, batch)
        if batch.step == 0:
            mode.__enter__()
        if batch.step == 1:
            mode.__exit__(None, None, None)
            raise KeyboardInterrupt

    monkeypatch.setattr(loop.Trainer, "_step", watched_step)
    monkeypatch.setattr(loop.History, "read", lambda *_: None)  # On a GPU, every 20 steps.
    monkeypatch.setattr(tokens, "take_ticket", iter(range(999)).__next__)  # Always on the CPU.
    settings = UNCHECKED | {"average.start": 0}
    with pytest.raises(KeyboardInterrupt):
        train_tiny(shapes, folder, steps=9, eval_every=9, set=settings, **options)
    return mode.seen


@pytest.mark.parametrize(
    "options",
    [{"stylize": name} for name in ("tfs", "regions")]
    + [{"method": name, "stylize": "atfs"} for name in BUILT_IN],
    ids=str,
)
def test_nothing_in_a_step_would_wait_for_the_gpu(options, shapes, tmp_path, monkeypatch):
    assert waits_in_steps(shapes, tmp_path, monkeypatch, device="cpu", **options) == []


def test_such_a_wait_is_noticed(shapes, tmp_path, monkeypatch):
    class Reads(ERM):
        def updates(self, batch):
            for update in super().updates(batch):
                yield afield.Update(update.loss, {"loss": update.loss.item()})

    assert waits_in_steps(shapes, tmp_path, monkeypatch, device="cpu", method=Reads) == ["item"]


@needs_gpu
@pytest.mark.parametrize("settings", [{}, {"train.precision": "float16"}, {"augment.camera": True}])
def test_nothing_in_a_step_waits_for_the_gpu(settings, shapes, tmp_path, monkeypatch):
    take_step = loop.Trainer._step

    def strict_step(trainer, batch):
        take_step(trainer, batch)
        torch.cuda.set_sync_debug_mode("error" if 2 <= batch.step < 8 else "default")

    monkeypatch.setattr(loop.Trainer, "_step", strict_step)
    options = {"recipe": "tfs-vit", "stylize": "atfs", "steps": 10, "device": "cuda"}
    try:
        run = train_tiny(shapes, tmp_path, **options, set=settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.summary["steps"] == 10
