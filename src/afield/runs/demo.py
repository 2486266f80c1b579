"""The main job on built-in data: a small ViT with and without ATFS."""

from pathlib import Path

from afield.data.digits import HELD_OUT_STYLE, write_digit_styles
from afield.files import PathLike
from afield.runs.result import Run
from afield.runs.train import train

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


def demo(
    out: PathLike = "afield-demo",
    *,
    steps: int = 500,
    seed: int = 0,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> dict[str, Run]:
    """Render scikit-learn's digits in four styles under `out`, and train twice on three of them.

    Returns the runs by stylization. They show the mechanics, and are no evidence for a method.
    """
    data = write_digit_styles(Path(out) / "data")
    return {
        stylize: train(
            data,
            HELD_OUT_STYLE,
            Path(out) / stylize,
            backbone="vit_micro",
            stylize=stylize,
            steps=steps,
            seed=seed,
            batch_size=16,
            device=device,
            set=_FROM_SCRATCH,
            overwrite=overwrite,
            progress=progress,
        )
        for stylize in ("none", "atfs")
    }
