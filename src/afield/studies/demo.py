"""The main job on built-in data: train, then take the model to a new site."""

from dataclasses import dataclass
from importlib import import_module
from itertools import chain, count
from pathlib import Path
from typing import Any

from afield.data.digits import HELD_OUT_STYLE, write_digit_styles, write_new_site
from afield.errors import AfieldError, needing_extras
from afield.evaluation.result import Evaluation
from afield.files import PathLike
from afield.runs.result import Run
from afield.runs.train import train
from afield.site.fitting import SiteUpdate
from afield.site.site import Site
from afield.site.store import Version

MAX_ERROR, CRITERION = 0.2, "balanced_accuracy>=0.6"
# They leave a fifth of the site's images for the user to label.
_FITTING_ROUNDS, _CALIBRATION_IMAGES, _TEST_IMAGES = (30, 60), 120, 150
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
    "average.kind": "none",
    "train.balance_classes": False,
    "train.evaluations": 4,
    "train.precision": "float32",  # At this size, casting costs more than it saves.
}


@dataclass(frozen=True)
class Tour:
    """The result of each step. `calibrated` is a version, or why no rule could be chosen."""

    runs: dict[str, Run]
    site: Site
    updates: list[SiteUpdate]
    calibrated: Version | str
    test: Evaluation
    report: Path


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
    with needing_extras("The demo"):
        import_module("torch")  # Before anything is written.
    data = write_digit_styles(out / "data")
    training |= {"backbone": "vit_micro", "batch_size": 16, "device": device, "progress": progress}
    settings = {"none": _FROM_SCRATCH, "atfs": _FROM_SCRATCH | {"style.layers": 2}}
    runs = {
        name: train(data, HELD_OUT_STYLE, out / name, stylize=name, set=own, **training)
        for name, own in settings.items()
    }
    truth = {path.name: digit for path, digit in write_new_site(out / "new-site").items()}
    # An earlier demo's site may hold the user's own labels by now, so it stays.
    names = chain(["site"], (f"site-{number}" for number in count(2)))
    folder = next(out / name for name in names if not (out / name).exists())
    site = Site.create(
        runs["none"], out / "new-site", folder, device=device or "auto", progress=progress
    )

    def label(images: int, purpose: str) -> None:
        site.label({path: truth[Path(path).name] for path in site.query(images, purpose)})

    updates = []
    for images in _FITTING_ROUNDS:
        label(images, "fit")
        updates.append(site.update())
    label(_CALIBRATION_IMAGES, "calibration")
    calibrated: Version | str
    try:
        calibrated = site.calibrate(max_error=MAX_ERROR)
    except AfieldError as error:  # With few --steps, the model is too poor for it.
        calibrated = str(error)
    label(_TEST_IMAGES, "test")
    test = site.test(CRITERION, folder / "test", progress=progress)
    return Tour(runs, site, updates, calibrated, test, folder / "test" / "report.html")
