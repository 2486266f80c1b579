"""What a run does on CUDA. Each test runs on the CPU too, as far as a CPU can show it."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from studies.plans import write_plan
from support import TINY, interrupted_at, model_bytes, train_tiny, weights_of
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import afield
from afield.data.loading.augment import (
    AugmentSettings,
    augment,
    draw_changes,
    random_box,
    reachable_box,
)
from afield.methods.erm import ERM
from afield.methods.registry import BUILT_IN
from afield.runs import execution, fit, pipeline
from afield.runs.build import build_backbone, build_method
from afield.runs.settings import resolve_settings
from afield.runtime.devices import choose_precision
from afield.styles import tokens
from afield.training import augmenters as pixels
from afield.training import loop
from afield.training.fast import compiling
from afield.training.fast.device_augment import augment_batch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
ON_DEVICE = {"augment.place": "device", "augment.trivial": 0}
SGD = {"optim.name": "sgd", "optim.fresh_lr": 0.02, "train.precision": "float32"}


def environment_of(run):
    return json.loads((run.path / "config.json").read_text())["environment"]


@on_each_device
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((90, 70), {"grayscale": 0.3}),
        ((80, 400), {"hue": 0}),
        ((128, 72), {"jitter": 0, "hue": 0.5}),
    ],
)
def test_a_batch_is_augmented_as_pillow_augments_each_image(device, shape, settings):
    settings, grain = AugmentSettings(**settings), np.random.default_rng(0).integers(256, size=48)
    image = Image.fromarray(grain.astype(np.uint8).reshape(4, 4, 3)).resize(shape)
    part = image.crop(reachable_box(*shape, 0.7))
    squares = torch.tensor(np.asarray(part.resize((92, 92))), device=device).expand(60, -1, -1, -1)
    seeds = range(60)
    changes = [draw_changes(shape, settings, np.random.default_rng(s)) for s in seeds]
    ours = augment_batch(squares, changes, 64, 0.7).permute(0, 2, 3, 1).cpu() * 255
    pillows = np.stack([augment(image, 64, settings, np.random.default_rng(s)) for s in seeds])
    # Pillow rounds to bytes after each change.
    assert np.abs(ours.numpy() - pillows).mean(axis=(1, 2, 3)).max() < 3.5


@given(st.integers(20, 900), st.integers(20, 900), st.floats(0.5, 1), st.integers(0, 99))
def test_a_crop_lies_in_the_kept_part_and_fills_most_of_it(width, height, min_area, seed):
    crop = np.reshape(random_box(width, height, min_area, np.random.default_rng(seed)), (2, 2))
    kept = np.reshape(reachable_box(width, height, min_area), (2, 2))
    assert (kept[0] <= crop[0]).all() and (crop[1] <= kept[1]).all()
    assert (crop[1] - crop[0] + 2 >= min_area * (kept[1] - kept[0])).all()


@on_each_device
def test_the_room_on_the_device_changes_the_decoding_and_not_the_model(device, shapes, tmp_path):
    def train(name, room):
        decode = pixels.DeviceAugmenter.decode
        with (
            patch.object(pixels, "_spare_bytes", lambda _: room),
            patch.object(
                pixels.DeviceAugmenter, "decode", autospec=True, side_effect=decode
            ) as seen,
        ):
            settings = ON_DEVICE | {"train.exact": True, "train.balance_classes": False}
            run = train_tiny(shapes, tmp_path / name, steps=18, device=device, set=settings)
        return model_bytes(run), seen.call_count

    models, decoded = zip(*map(train, "abc", (0, 30_000, 10**8)), strict=True)
    assert len(set(models)) == 1
    assert 18 * 12 == decoded[0] > decoded[1] > decoded[2] >= 72
    assert decoded[2] == 72 + 2 * 12 or device == "cuda"  # There, steps are decoded ahead.


@on_each_device
@pytest.mark.parametrize("settings", [ON_DEVICE, {"train.precision": "float16"}])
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


@pytest.fixture
def graphs(monkeypatch):
    """For each graph that is traced, how often it has run."""
    calls = []

    def counting(graph, inputs):
        number, run = len(calls), torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        calls.append(0)

        def counted(*arguments):
            calls[number] += 1
            return run(*arguments)

        return counted

    torch.compiler.reset()
    monkeypatch.setattr(fit, "compiled_blocks", lambda m: compiling.compiled_blocks(m, counting))
    return calls


def compiled_and_not(shapes, folder, settings=SGD, **options):
    return [
        train_tiny(shapes, folder / way, **options, set=settings | {"train.compile": way})
        for way in ("on", "off")
    ]


@pytest.mark.parametrize(("stylize", "hooked"), [("tfs", 0), ("atfs", 1)])
def test_one_graph_serves_every_block_and_draw(stylize, hooked, graphs, shapes, tmp_path):
    settings = SGD | {"style.layers": 1}
    runs = compiled_and_not(shapes, tmp_path, settings, stylize=stylize, steps=8)
    assert graphs == [8 * (afield.load(runs[0]).module.backbone.depth - hooked)]
    assert_close(*map(weights_of, runs))
    assert [environment_of(run)["compiled"] for run in runs] == [True, False]


@pytest.mark.parametrize(("method", "count"), [("mldg", 2), ("sdvit", 1)])
def test_moved_weights_and_hooks_reach_compiled_blocks(method, count, graphs, shapes, tmp_path):
    settings = SGD | {"model.pool": "native", "optim.lr": 1e-2}
    runs = compiled_and_not(shapes, tmp_path, settings, method=method, stylize="none", steps=2)
    assert len(graphs) == count  # Moved weights are no parameters, and get their own.
    assert_close(*map(weights_of, runs), atol=1e-4, rtol=1e-3)


def test_a_sweeps_many_shapes_do_not_use_up_the_compiler(graphs, shapes, tmp_path):
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in (2, 3):
            options = {"batch_size": size, "stylize": "none", "set": {"train.compile": "on"}}
            train_tiny(shapes, tmp_path / str(size), **options)
    assert graphs == [16, 16]


@pytest.mark.parametrize("part", ["fw_compiler", "bw_compiler"])
def test_training_goes_on_without_a_compiler(part, monkeypatch, caplog, shapes, tmp_path):
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop

    def fail(graph, inputs):
        raise FileNotFoundError("no compiler")

    missing = aot_autograd(**{"fw_compiler": boxed_nop, part: fail})
    monkeypatch.setattr(fit, "compiled_blocks", lambda m: compiling.compiled_blocks(m, missing))
    assert len(set(map(model_bytes, compiled_and_not(shapes, tmp_path)))) == 1
    assert caplog.text.count("torch.compile failed") == 1


@pytest.mark.slow
@on_each_device
def test_the_real_compiler_keeps_the_result(device, caplog, shapes, tmp_path):
    runs = compiled_and_not(shapes, tmp_path, device=device, stylize="tfs")
    if "torch.compile failed" in caplog.text and device == "cpu":
        pytest.skip("needs a C++ compiler")
    assert "torch.compile failed" not in caplog.text
    assert_close(*map(weights_of, runs), atol=1e-4, rtol=1e-3)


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
    """From the end of the second step to the end of the fourth, so with the data's way too."""
    mode, take_step = Waits(), loop.Trainer._step

    def watched_step(trainer, batch):
        take_step(trainer, batch)
        if batch.step == 1:
            mode.__enter__()
        if batch.step == 3:
            mode.__exit__(None, None, None)
            raise KeyboardInterrupt

    monkeypatch.setattr(loop.Trainer, "_step", watched_step)
    monkeypatch.setattr(loop.History, "read", lambda *_: None)  # On a GPU, every 20 steps.
    monkeypatch.setattr(tokens, "take_ticket", iter(range(999)).__next__)  # Always on the CPU.
    settings = ON_DEVICE | {"average.start": 0}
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

    assert waits_in_steps(shapes, tmp_path, monkeypatch, device="cpu", method=Reads) == ["item"] * 2


@needs_gpu
@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_nothing_in_a_step_waits_for_the_gpu(precision, shapes, tmp_path, monkeypatch):
    take_step = loop.Trainer._step

    def strict_step(trainer, batch):
        take_step(trainer, batch)
        torch.cuda.set_sync_debug_mode("error" if 2 <= batch.step < 8 else "default")

    monkeypatch.setattr(loop.Trainer, "_step", strict_step)
    options = {"recipe": "tfs-vit", "stylize": "atfs", "steps": 10, "device": "cuda"}
    try:
        run = train_tiny(shapes, tmp_path, **options, set={"train.precision": precision})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert environment_of(run)["augmentation"] == "device"


@pytest.mark.parametrize(
    ("edition", "chosen"), [(1, ["float32", "host", False]), (2, ["float16", "device", False])]
)
def test_work_of_the_first_edition_goes_on_as_it_began(edition, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    settings = resolve_settings({"recipe": "tfs-vit", "backbone": "vit_micro"}, edition=edition)
    method, cuda = (
        build_method(settings, build_backbone(settings)[0], "ab", "abc"),
        torch.device("cuda"),
    )
    assert chosen == [
        execution.precision_of(settings, method, cuda),
        execution.augmentation_of(settings, cuda),
        execution.compiles(settings, method, cuda),
    ]


@pytest.mark.parametrize("study", ["crossval", "sweep"])
def test_a_study_keeps_its_gpu_sizes_when_it_moves_to_a_cpu(study, shapes, tmp_path):
    options = TINY | {"batch_size": 2, "steps": 2, "set": {"train.gpu_batch_size": 3}}
    plan = write_plan(tmp_path, shapes, 'holdout = ["red", "grey"]', "train.gpu_batch_size = 3")

    def go_on():
        if study == "sweep":
            return afield.sweep(plan, tmp_path / "out", device="cpu")
        return afield.crossval(shapes, tmp_path / "out", holdout="grey", **options)

    with patch.object(pipeline, "was_sized_for_gpu", lambda *_: True), interrupted_at(0):
        go_on()
    go_on()
    summaries = tmp_path.rglob("summary.json")
    assert [json.loads(path.read_text())["batch_size"] for path in summaries] == [3, 3]


def test_a_run_keeps_its_gpu_sizes_when_it_moves_to_a_cpu(shapes, tmp_path):
    sizes = {"train.batch_size": 2, "train.gpu_batch_size": 6, "train.gpu_stretch": 2}
    options = {"steps": None, "batch_size": None, "device": "cpu", "eval_every": 2}
    options["set"] = sizes | {"train.epochs": 0.25}
    with patch.object(pipeline, "was_sized_for_gpu", lambda *_: True), interrupted_at(3):
        train_tiny(shapes, tmp_path / "moved", **options)
    moved, plain = (train_tiny(shapes, tmp_path / name, **options) for name in ("moved", "plain"))
    found = [(run.summary["steps"], run.summary["batch_size"]) for run in (moved, plain)]
    assert found == [(6, 6), (3, 2)]
