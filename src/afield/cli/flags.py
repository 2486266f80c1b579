"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _flag(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


Data = Annotated[
    str,
    typer.Argument(
        metavar="DATA", help="A folder domain/class/image, a manifest, or a benchmark's name."
    ),
]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder or model file.")]
Images = Annotated[
    list[Path], typer.Argument(metavar="IMAGES...", help="Files, or folders to search.")
]
Pictures = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the pictures.")]
Source = Annotated[
    list[str] | None, _flag("--source", "DOMAIN", "Train on this domain only. May be repeated.")
]
Recipe = Annotated[
    str | None, _flag("--recipe", "NAME", "A set of settings: see `afield list recipes`.")
]
Backbone = Annotated[
    str | None, _flag("--backbone", "NAME", "The network: see `afield list backbones`.")
]
Weights = Annotated[str | None, _flag("--weights", "FILE", "Start from this file or run.")]
Method = Annotated[
    str | None, _flag("--method", "NAME", "See `afield list methods`; or FILE.py:Class.")
]
OwnMethod = Annotated[
    str | None, _flag("--method", "FILE.py:CLASS", "Your own method, if it predicts its own way.")
]
Stylize = Annotated[
    str | None, _flag("--stylize", "NAME", "none, tfs, atfs, low, all, regions or mixstyle.")
]
Steps = Annotated[int | None, _flag("--steps", "N", "Length of the run.")]
Seed = Annotated[int | None, _flag("--seed", "N", "Decides the split and every draw.")]
ImageSize = Annotated[int | None, _flag("--image-size", "PIXELS", "Side of the model's input.")]
BatchSize = Annotated[
    int | None, _flag("--batch-size", "N", "Images per source (per step, if the recipe pools).")
]
EvalEvery = Annotated[int | None, _flag("--eval-every", "N", "Steps between validations.")]
Device = Annotated[str | None, _flag("--device", "NAME", "auto, cpu, cuda, cuda:N or mps.")]
Config = Annotated[Path | None, _flag("--config", "FILE.toml", "Settings from a file.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is in --out.")]


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments as keywords for its Python twin, which they mirror."""
    return {name: value for name, value in arguments.items() if name != "json"}
