"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def argument(metavar: str, help: str, default: Any = ...) -> Any:
    """The default of a parameter, which makes it a positional argument."""
    return typer.Argument(default, metavar=metavar, help=help)


def option(metavar: str, help: str, default: Any = None) -> Any:
    """The default of a parameter, which makes it a flag that takes a value."""
    return typer.Option(default, metavar=metavar, help=help)


def switch(name: str, help: str) -> Any:
    """The default of a parameter, which makes it a flag that is off unless given."""
    return typer.Option(False, name, help=help)


def _flag(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


Data = Annotated[
    str, typer.Argument(metavar="DATA", help="A folder domain/class/image, manifest or benchmark.")
]
Model = Annotated[Path, typer.Argument(metavar="RUN", help="A run, its model, or an ONNX file.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder or model file.")]
Images = Annotated[
    list[Path], typer.Argument(metavar="IMAGES...", help="Files, folders or manifests.")
]
Pictures = Annotated[Path, typer.Option(metavar="DIR", help="Output folder for the pictures.")]
Source = Annotated[list[str] | None, _flag("--source", "DOMAIN", "Training domain. Repeatable.")]
Recipe = Annotated[str | None, _flag("--recipe", "NAME", "Preset: see `afield list recipes`.")]
Backbone = Annotated[str | None, _flag("--backbone", "NAME", "See `afield list backbones`.")]
Weights = Annotated[str | None, _flag("--weights", "FILE", "Initial weights: a file or run.")]
Method = Annotated[
    str | None, _flag("--method", "NAME", "See `afield list methods`, or FILE.py:Class.")
]
OwnMethod = Annotated[
    str | None, _flag("--method", "FILE.py:CLASS", "Custom method, if it overrides inference.")
]
Stylize = Annotated[
    str | None, _flag("--stylize", "NAME", "none, tfs, atfs, low, all, regions or mixstyle.")
]
Steps = Annotated[int | None, _flag("--steps", "N", "Number of training steps.")]
Seed = Annotated[int | None, _flag("--seed", "N", "Random seed, also of the data split.")]
ImageSize = Annotated[str | None, _flag("--image-size", "PIXELS", "Input side, or WIDTHxHEIGHT.")]
Tile = Annotated[int | None, _flag("--tile", "N", "Score large images in tiles of N pixels.")]
BatchSize = Annotated[
    int | None,
    _flag("--batch-size", "N", "Images per source domain (per step, if sampling is pooled)."),
]
EvalEvery = Annotated[int | None, _flag("--eval-every", "N", "Steps between validations.")]
Device = Annotated[str | None, _flag("--device", "NAME", "auto, cpu, cuda, cuda:N or mps.")]
Config = Annotated[Path | None, _flag("--config", "FILE.toml", "Read settings from a TOML file.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Set = Annotated[list[str] | None, _flag("--set", "SECTION.KEY=VALUE", "Any other setting.")]


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments as keywords for its Python function, which has the defaults."""
    return {name: x for name, x in arguments.items() if name != "json" and x is not None}
