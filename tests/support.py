"""Small made-up data and runs, for all the tests."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

COLOURS = {"red": (220, 60, 60), "green": (60, 220, 60), "blue": (80, 80, 240), "grey": (170,) * 3}
SHAPES = {"bar": np.s_[6:10, :], "box": np.s_[3:13, 3:13], "dot": np.s_[:4, :4]}
# Stylized, so that tests of resuming and of sameness cover its random draws too.
TINY = {"backbone": "vit_micro", "image_size": 16, "steps": 4, "batch_size": 4, "stylize": "auto"}
TINY_CNN = {"backbone": "test_resnet", "image_size": 32, "set": {"model.pretrained": False}}
TINY_FLAGS = ["--backbone", "vit_micro", "--image-size", "16", "--steps", "4", "--batch-size", "4"]
TINY_FLAGS += ["--stylize", "auto"]


def write_shapes(root, colours=COLOURS, per_class=10, seed=0):
    rng = np.random.default_rng(seed)
    for domain, colour in colours.items():
        for name, area in SHAPES.items():
            (root / domain / name).mkdir(parents=True)
            for number in range(per_class):
                pixels = rng.integers(0, 50, (16, 16, 3))
                pixels[area] = colour
                Image.fromarray(pixels.astype(np.uint8)).save(
                    root / domain / name / f"{number}.png"
                )
    return root


def train_tiny(data, out, holdout="grey", **options):
    import afield

    return afield.train(data, holdout, out, **TINY | {"progress": False, "device": "cpu"} | options)


def model_bytes(run):
    return (run.path / "model.safetensors").read_bytes()


def records_text(run):
    return (run.path / "results.jsonl").read_text()


def weights_of(run):
    from safetensors.torch import load_file

    tensors = load_file(Path(run) / "model.safetensors")
    return {name: each for name, each in tensors.items() if not name.startswith("_reference.")}


@contextlib.contextmanager
def interrupted_at(step):
    """The block's training is interrupted just after this step's update, counted from 0."""
    from afield.training.loop import Trainer

    take_step = Trainer._step

    def step_then_stop(trainer, batch):
        take_step(trainer, batch)
        if batch.step == step:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_step", step_then_stop)
        yield


def start_afield(*arguments):
    command = [sys.executable, "-m", "afield", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
