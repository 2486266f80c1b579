"""The main job on built-in data: train, then take the model to a new site."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afield.adaptation.adapt import adapt
from afield.adaptation.assess import Assessment, assess
from afield.adaptation.calibrate import calibrate
from afield.data.digits import HELD_OUT_STYLE, write_digit_styles, write_new_site
from afield.errors import AfieldError
from afield.evaluation.evaluate import evaluate
from afield.evaluation.result import Evaluation
from afield.files import PathLike, write_text
from afield.runs.result import Run
from afield.runs.train import train
from afield.seeds import stream
from afield.views.spreadsheet import as_csv

MAX_ERROR = 0.1
_TEST_IMAGES = _CALIBRATION_IMAGES = 150
_FROM_SCRATCH = {
    "model.pool": "token+mean",
    "model.drop_patches": 0.0,
    "augment.min_area": 1.0,
    "augment.flip": 0.0,  # A mirrored digit is another sign.
    "augment.jitter": 0.0,
    "augment.hue": 0.0,
    "augment.grayscale": 0.0,
    "optim.fresh_lr": 2e-3,
    "optim.clip": 1.0,
    "optim.schedule": "cosine",
    "style.layers": 2,
    "average.kind": "none",
    "train.balance_classes": False,
    "train.evaluations": 4,
    "train.precision": "float32",  # At this size, casting costs more than it saves.
}


@dataclass(frozen=True)
class Tour:
    """The result of each step. `calibrated` is a run, or why no rule could be chosen."""

    runs: dict[str, Run]
    assessment: Assessment
    adapted: Run
    calibrated: Run | str
    before: Evaluation
    after: Evaluation


def demo(
    out: PathLike = "afield-demo",
    *,
    steps: int = 500,
    seed: int = 0,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> dict[str, Run]:
    """Train on scikit-learn's digits in three styles, and take the model to a new site.

    Returns the trained runs by stylization, "none" and "atfs". They show the mechanics, and are no
    evidence for a method.
    """
    options: dict[str, Any] = {"steps": steps, "seed": seed, "device": device}
    return tour(Path(out), overwrite=overwrite, progress=progress, **options).runs


def tour(out: Path, *, progress: bool = True, device: str | None = None, **training: Any) -> Tour:
    """`training` has keywords of `train`. The digits' own labels stand in for a person's."""
    data, site = write_digit_styles(out / "data"), out / "new-site"
    training |= {"backbone": "vit_micro", "batch_size": 16, "set": _FROM_SCRATCH, "device": device}
    runs = {
        name: train(data, HELD_OUT_STYLE, out / name, stylize=name, progress=progress, **training)
        for name in ("none", "atfs")
    }
    truth = write_new_site(site)
    paths = [list(truth)[place] for place in stream("demo").permutation(len(truth))]
    test, rest = paths[:_TEST_IMAGES], paths[_TEST_IMAGES:]
    drawn, brought = rest[:_CALIBRATION_IMAGES], rest[_CALIBRATION_IMAGES:]
    common: dict[str, Any] = {"device": device or "auto", "progress": progress}

    model = runs["none"]
    assessment = assess(model, brought, out / "assessment", **common)
    labels = _write_labels(out / "labels.csv", map(Path, assessment.to_label), truth)
    adapted = model = adapt(
        model, brought, out / "adapted", labels=labels, overwrite=True, **common
    )
    calibrated: Run | str
    labels = _write_labels(out / "random.csv", drawn, truth)
    try:
        calibrated = model = calibrate(
            model, labels, out / "calibrated", max_error=MAX_ERROR, overwrite=True, **common
        )
    except AfieldError as error:  # With few --steps, the model is too poor for it.
        calibrated = str(error)
    labels = _write_labels(out / "test.csv", test, truth)
    before = evaluate(runs["none"], labels, **common)
    after = evaluate(model, labels, out=out / "test", **common)
    return Tour(runs, assessment, adapted, calibrated, before, after)


def _write_labels(file: Path, paths: Iterable[Path], truth: Mapping[Path, str]) -> Path:
    rows = [{"path": f"{path.parent.name}/{path.name}", "label": truth[path]} for path in paths]
    write_text(file, as_csv(rows))
    return file
