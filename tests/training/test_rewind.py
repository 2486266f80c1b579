import json

import pytest
import torch
from support import interrupted_at, model_bytes, records_text, train_tiny, weights_of

import afield
from afield.runs.settings import resolve_settings
from afield.training.rewind import kept_share
from afield.training.settings import RewindSettings

FAST = {"optim.lr": 1e-3, "train.precision": "float32", "rewind.few_images": 0}
NO_REFIT = {"head.whiten": 0, "head.views": 0}


@pytest.mark.parametrize(
    ("before", "after", "images", "share"),
    [(0.9, 0.8, 900, 0.25), (0.9, 0.95, 900, 0.6), (0.9, 0.9, 25, 0.6), (0.5, 0.9, 900, 1)],
)
def test_more_is_kept_as_the_gain_is_larger_or_less_sure(before, after, images, share):
    assert kept_share(RewindSettings(0.25, 0.1), before, after, images) == pytest.approx(share)


@pytest.mark.parametrize(("images", "share"), [(10, 1), (20, 1), (40, 0.5), (450, 0.25)])
def test_the_default_rewinds_only_as_far_as_enough_images_bear_out(images, share):
    assert kept_share(resolve_settings({}).rewind, 1, 1, images) == share


def test_the_model_lies_on_the_line_from_the_fitted_start(trained, shapes, tmp_path):
    def train(name, steps=4, **rewind):
        settings = FAST | NO_REFIT | {"rewind": rewind, "train.track_holdout": True}
        return train_tiny(shapes, tmp_path / name, weights=trained, steps=steps, set=settings)

    start, end, between = train("a", 0), train("b", least_kept=1), train("c", least_kept=0.4)
    assert [run.summary["kept_share"] for run in (start, end, between)] == [None, None, 0.4]
    first, last = weights_of(start), weights_of(end)
    expected = {name: 0.6 * first[name] + 0.4 * last[name] for name in first}
    torch.testing.assert_close(weights_of(between), expected)
    assert (first["head.weight"] - last["head.weight"]).abs().max() > 1e-3
    assert "40% of their change kept" in (between.path / "report.html").read_text()

    # No rule of a report may take the figure of weights that were not kept.
    record = json.loads(records_text(between)) | {"holdout_accuracy": {"grey": 0.123}}
    (between.path / "results.jsonl").write_text(json.dumps(record) + "\n")
    cells = afield.report(between.path).to_json()
    assert {cell["selection"] for cell in cells} == {"validation", "oracle"}
    assert {cell["mean"] for cell in cells} == {between.holdout_accuracy["grey"]}


def test_a_resumed_run_remembers_its_start(trained, shapes, tmp_path):
    options = {"weights": trained, "eval_every": 1, "set": FAST}
    with interrupted_at(2):
        train_tiny(shapes, tmp_path / "a", **options)
    resumed, unbroken = (train_tiny(shapes, tmp_path / name, **options) for name in "ab")
    assert model_bytes(resumed) == model_bytes(unbroken) and resumed.summary["kept_share"] < 1


def test_a_random_start_and_a_run_without_validation_are_not_rewound(trained, shapes, tmp_path):
    blind = train_tiny(shapes, tmp_path, weights=trained, set={"data.validation": 0})
    assert trained.summary["kept_share"] is blind.summary["kept_share"] is None
