"""A run that went wrong, or whose settings did nothing, says so."""

import shutil

import pytest
from support import train_tiny

import afield
from afield.training.history import CollapsedError, require_no_collapse


@pytest.mark.parametrize(
    ("before", "after", "images", "stops"),
    [
        (0.698, 0.143, 126, True),
        (0.95, 0.80, 5000, False),
        (1.0, 0.5, 8, False),
        (0.15, 0.14, 99, False),
    ],
)
def test_only_a_large_and_certain_fall_is_a_collapse(before, after, images, stops):
    try:
        require_no_collapse(before, after, images, classes=7)
    except CollapsedError:
        assert stops
    else:
        assert not stops


def test_a_collapse_stops_the_run_and_its_cure_works(trained, shapes, tmp_path):
    # No refit: whether a new head can still read the wrecked features differs between CPUs.
    settings = {"data.validation": 0.4, "model.tune": "all", "head.fit": True, "head.whiten": 0}
    options = {"weights": trained, "set": settings | {"optim.lr": 30}}
    with pytest.raises(
        afield.AfieldError, match=r"diverged: validation .* fell .* below 30 .*optim\.lr"
    ):
        train_tiny(shapes, tmp_path, **options)
    assert (
        not (tmp_path / "summary.json").exists() and not (tmp_path / "model.safetensors").exists()
    )
    run = train_tiny(shapes, tmp_path, **options | {"set": settings}, overwrite=True)
    assert run.validation_accuracy > 0.9 and not run.summary["training_warnings"]


def test_a_finite_divergence_from_scratch_is_recorded_with_its_rate(shapes, tmp_path):
    settings = {"optim.fresh_lr": 100, "train.precision": "float32"}  # bfloat16 can reach NaN.
    run = train_tiny(shapes, tmp_path, set=settings)
    diverged, collapsed = run.summary["training_warnings"]
    assert "diverged" in diverged and "optim.fresh_lr" in diverged and "optim.lr" not in diverged
    assert "calls all" in collapsed


def test_a_rate_that_moves_nothing_is_named(trained, shapes, tmp_path, caplog):
    train_tiny(shapes, tmp_path / "a", steps=1)
    assert "No effect" not in caplog.text
    run = train_tiny(shapes, tmp_path / "b", steps=1, set={"optim.lr": 0.5})
    assert "optim.lr=0.5 (layers that start at random train at optim.fresh_lr=" in caplog.text
    assert "optim.lr" in run.summary["ignored_settings"]
    train_tiny(shapes, tmp_path / "c", steps=1, weights=trained, set={"optim.fresh_lr": 0.5})
    assert "optim.fresh_lr=0.5 (no layer" in caplog.text


def test_going_on_with_fewer_classes_warns(trained, shapes, tmp_path, caplog):
    data = shutil.copytree(shapes, tmp_path / "data", ignore=shutil.ignore_patterns("dot"))
    train_tiny(shapes, tmp_path / "a", weights=trained, steps=0)
    assert "never predict" not in caplog.text
    train_tiny(data, tmp_path / "b", weights=trained, steps=0)
    assert "knows 3 classes" in caplog.text and "never predict dot." in caplog.text
