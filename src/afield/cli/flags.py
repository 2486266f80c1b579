"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _flag(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


Data = Annotated[
    str,
    typer.Argument(
        metavar="DATA",
        help="A folder domain/class/image, manifests (a.csv,b.csv), or a benchmark's name.",
    ),
]
Model = Annotated[Path, typer.Argument(metavar="RUN", help="A run, its model, or an ONNX file.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder or model file.")]
Images = Annotated[
    list[Path], typer.Argument(metavar="IMAGES...", help="Image files, or folders of images.")
]
Pictures = Annotated[Path, typer.Option(metavar="DIR", help="Output folder for the pictures.")]
Source = Annotated[
    list[str] | None, _flag("--source", "DOMAIN", "Train on this domain only. May be repeated.")
]
Recipe = Annotated[
    str | None, _flag("--recipe", "NAME", "Preset of hyperparameters: see `afield list recipes`.")
]
Backbone = Annotated[
    str | None, _flag("--backbone", "NAME", "Backbone network: see `afield list backbones`.")
]
Weights = Annotated[str | None, _flag("--weights", "FILE", "Initial weights: a file or run.")]
Method = Annotated[
    str | None, _flag("--method", "NAME", "See `afield list methods`; or FILE.py:Class.")
]
OwnMethod = Annotated[
    str | None, _flag("--method", "FILE.py:CLASS", "Custom method, if it overrides inference.")
]
Stylize = Annotated[
    str | None, _flag("--stylize", "NAME", "none, tfs, atfs, low, all, regions or mixstyle.")
]
Steps = Annotated[int | None, _flag("--steps", "N", "Number of training steps.")]
Seed = Annotated[int | None, _flag("--seed", "N", "Random seed, also of the data split.")]
ImageSize = Annotated[int | None, _flag("--image-size", "PIXELS", "Input height and width.")]
BatchSize = Annotated[
    int | None,
    _flag("--batch-size", "N", "Batch size per source domain (in total, with pooled sampling)."),
]
EvalEvery = Annotated[int | None, _flag("--eval-every", "N", "Steps between validations.")]
Device = Annotated[str | None, _flag("--device", "NAME", "auto, cpu, cuda, cuda:N or mps.")]
Config = Annotated[Path | None, _flag("--config", "FILE.toml", "Read settings from a TOML file.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output.")]


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments as keywords for the matching Python function."""
    return {name: value for name, value in arguments.items() if name != "json"}
