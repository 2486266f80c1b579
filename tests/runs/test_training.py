import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    interrupted_at,
    model_bytes,
    records_text,
    train_tiny,
    weights_of,
    write_shapes,
)
from torch.utils.data import TensorDataset

import afield
from afield.methods.erm import ERM


def test_a_run_learns_and_leaves_the_designed_folder(trained):
    assert trained.validation_accuracy > 0.9 and trained.holdout_accuracy["grey"] > 0.8
    assert (trained.classes, trained.sources) == (["bar", "box", "dot"], ["blue", "green", "red"])
    names = {"config.json", "results.jsonl", "summary.json", "model.safetensors", "report.html"}
    assert {path.name for path in trained.path.glob("[!.]*")} == names | {"findings.json"}
    records = [json.loads(line) for line in records_text(trained).splitlines()]
    best = max(records, key=lambda record: record["validation_accuracy"])
    assert [record["step"] for record in records] == [20, 40, 60]
    assert trained.summary["selected_step"] == best["step"]
    assert trained.validation_accuracy == best["validation_accuracy"]


def test_the_seed_decides_the_weights_and_nothing_else_does(shapes, tmp_path):
    first = train_tiny(shapes, tmp_path / "a")
    torch.manual_seed(123)
    state = torch.get_rng_state()
    again = train_tiny(
        shutil.copytree(shapes, tmp_path / "moved"), tmp_path / "b", set=["train.workers=0"]
    )
    assert torch.equal(torch.get_rng_state(), state), "the host's generator was disturbed"
    assert model_bytes(again) == model_bytes(first)
    assert model_bytes(train_tiny(shapes, tmp_path / "c", seed=1)) != model_bytes(first)


@pytest.mark.parametrize("recipe", ["default", "tfs-vit", "convtran"])
def test_nothing_in_the_held_out_domain_changes_a_weight(recipe, trained, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    options = {"recipe": recipe, "weights": trained, "eval_every": 1}
    before = train_tiny(data, tmp_path / "before", **options)

    shutil.rmtree(data / "grey/bar")
    (data / "grey/box").rename(data / "grey/BOX")
    (data / "grey/dot").rename(data / "grey/a new class")
    shutil.copytree(data / "red/bar", data / "grey/dot")
    (data / "grey/dot/broken.png").write_bytes(b"not an image")
    after = train_tiny(data, tmp_path / "after", **options, set={"train.track_holdout": True})
    assert model_bytes(after) == model_bytes(before)
    assert after.holdout_accuracy != before.holdout_accuracy


def test_validation_images_are_not_augmented(shapes, tmp_path):
    given = {"head.views": 0, "augment.check": False}

    def loss(name, **augment):
        run = train_tiny(shapes, tmp_path / name, steps=0, set=given | {"augment": augment})
        return json.loads(records_text(run))["validation_loss"]

    assert loss("a") == loss("b", min_area=0.1, jitter=1) != loss("c", validation=True)


def test_the_loop_is_a_plain_torch_loop(shapes, tmp_path):
    """Every source image in every step, unaugmented, so that sampling cannot matter."""
    settings = {"data.validation": 0, "optim.lr": 0.05, "optim.weight_decay": 0.01}
    settings |= {
        "augment": dict.fromkeys(["flip", "jitter", "hue", "grayscale"], 0) | {"min_area": 1}
    }
    settings |= {"train.precision": "float32"}
    options = {"recipe": "convtran", "stylize": None, "batch_size": 90, "set": settings}
    model = afield.load(train_tiny(shapes, tmp_path / "start", steps=0, **options)).module
    trained = train_tiny(shapes, tmp_path / "end", steps=5, **options)

    files = sorted(file for file in shapes.rglob("*.png") if "grey" not in file.parts)
    pixels = torch.tensor(np.stack([Image.open(file) for file in files])) / 255
    images = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    labels = torch.tensor([trained.classes.index(file.parent.name) for file in files])
    sgd = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
    for rate in [0.05] * 4 + [0.005]:
        sgd.param_groups[0]["lr"] = rate
        sgd.zero_grad()
        torch.nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2)), labels).backward()
        sgd.step()
    torch.testing.assert_close(weights_of(trained), model.state_dict(), atol=1e-4, rtol=1e-4)


def test_one_source_smaller_than_a_batch_and_no_holdout(shapes, tmp_path):
    run = train_tiny(shapes, tmp_path, None, source="red", batch_size=50)
    assert (run.sources, run.holdout_accuracy) == (["red"], {})


def test_a_hundred_tiny_sources_and_two_held_out(tmp_path):
    colours = {f"site{number:03}": (255, number, 0) for number in range(102)}
    data = write_shapes(tmp_path / "data", colours, per_class=1)
    run = train_tiny(data, tmp_path / "run", ["site000", "SITE001"])
    assert len(run.sources) == 100 and list(run.holdout_accuracy) == ["site000", "site001"]


def test_a_dict_of_data_sets(tmp_path):
    def dataset():
        labels = torch.arange(24) % 2
        return TensorDataset(torch.rand(24, 3, 8, 8) / 2 + labels.view(-1, 1, 1, 1) / 2, labels)

    data = {name: dataset() for name in ("a", "b", "new")}
    run = train_tiny(data, tmp_path, "new", steps=0)
    assert (run.classes, run.holdout_accuracy) == (["0", "1"], {"new": 1.0})
    assert afield.evaluate(run, data, progress=False).accuracy["new"] == 1.0
    assert [each.label for each in afield.load(run).predict(data["new"].tensors[0][:2])] == [
        "0",
        "1",
    ]


def test_an_image_that_fails_only_when_decoded_is_replaced_and_named(shapes, tmp_path, monkeypatch):
    from afield.data.images.preprocess import Preprocessing
    from afield.data.images.read import UnreadableImageError

    bad, read = {str(shapes / "red/bar/3.png")}, Preprocessing.read

    def read_or_fail(preprocessing, source, name=None):
        if name in bad:
            raise UnreadableImageError(f"Cannot read {name}.")
        return read(preprocessing, source, name)

    monkeypatch.setattr(Preprocessing, "read", read_or_fail)
    assert train_tiny(shapes, tmp_path / "a", batch_size=8).summary["unreadable"] == list(bad)
    bad |= set(map(str, (shapes / "red/box").iterdir()))
    with pytest.raises(afield.AfieldError, match="max_unreadable"):
        train_tiny(shapes, tmp_path / "b", batch_size=8)


@pytest.mark.parametrize("average", ["none", "uniform", "ema", "swad"])
@pytest.mark.parametrize("seconds", [0, 300])
def test_resuming_between_validations_is_exact(average, seconds, shapes, tmp_path):
    settings = {"average.kind": average, "train.checkpoint_seconds": seconds}
    options = {"steps": 12, "eval_every": 2, "set": settings | {"optim.schedule": "cosine"}}
    unbroken = train_tiny(shapes, tmp_path / "a", **options)
    for step in (0, 5, 9):
        with interrupted_at(step):
            train_tiny(shapes, tmp_path / "b", **options)
    resumed = train_tiny(shapes, tmp_path / "b", **options)
    assert model_bytes(resumed) == model_bytes(unbroken)
    assert records_text(resumed) == records_text(unbroken)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_weights(shapes, tmp_path):
    class Explodes(ERM):
        def updates(self, batch):
            for update in super().updates(batch):
                yield afield.Update(update.loss / (batch.step != 2))

    with pytest.raises(afield.AfieldError, match=r"became inf at step 3.*of step 2, are kept"):
        train_tiny(shapes, tmp_path, method=Explodes, eval_every=2)
    assert (tmp_path / "checkpoint.pt").exists() and not (tmp_path / "summary.json").exists()
    assert 0 < afield.load(tmp_path).predict(shapes / "red/bar/0.png")[0].confidence < 1


def test_tensorboard_gets_the_records(shapes, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train_tiny(shapes, tmp_path, set={"train.tensorboard": True})
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    records = [json.loads(line) for line in records_text(run).splitlines()]
    means = [(record["step"], record["metrics"]["loss"]) for record in records]
    curve = [point for record in records for point in record["loss_curves"]["loss"]]
    assert len(curve) > len(means)
    for tag, points in (("metrics/loss", means), ("loss_curves/loss", curve)):
        expected = [(step, pytest.approx(loss)) for step, loss in points]
        assert [(event.step, event.value) for event in board.Scalars(tag)] == expected


def test_names_stay_text_in_the_report(tmp_path):
    name = "<img src=x onerror=alert(1)>$_^"
    data = write_shapes(tmp_path / "data", {name: (255, 0, 0), "plain": (0, 255, 0)})
    page = (train_tiny(data, tmp_path / "run", name).path / "report.html").read_text()
    assert "&lt;img src=x onerror" in page and name not in page


@pytest.mark.parametrize(
    ("device", "present"),
    [("cuda", torch.cuda.is_available()), ("mps", torch.backends.mps.is_available())],
)
def test_an_accelerator_trains_and_resumes_or_is_refused(device, present, shapes, tmp_path):
    options = {"device": device, "eval_every": 1, "set": {"train.exact": True}}
    if not present:
        with pytest.raises(afield.AfieldError, match=f"no device '{device}'"):
            train_tiny(shapes, tmp_path, **options)
        return
    with interrupted_at(2):
        train_tiny(shapes, tmp_path / "a", **options)
    resumed, unbroken = (train_tiny(shapes, tmp_path / name, **options) for name in "ab")
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken))
