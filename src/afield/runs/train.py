"""`afield.train` and `afield.pretrain`."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afield.config.options import Assignments
from afield.config.sizes import ImageSize
from afield.data.open import DataSource
from afield.errors import AfieldError, needing_extras
from afield.files import PathLike
from afield.runs.inputs import RunInputs, choose_domains
from afield.runs.result import Run
from afield.runs.resume import first_config, with_stored
from afield.runs.settings import FLAGS, resolve_settings
from afield.storage.outputs import OutputFolder
from afield.storage.replacement import pending_folder, stored_runs, train_in
from afield.storage.run_folder import RunFolder
from afield.views.warnings import chance_warnings

if TYPE_CHECKING:
    from torch import nn

    from afield.methods.contract import Method

log = logging.getLogger(__name__)


@needing_extras("Training")
def train(
    data: DataSource,
    holdout: str | Sequence[str] | None = None,
    out: PathLike | None = None,
    *,
    source: str | Sequence[str] | None = None,
    recipe: str | None = None,
    backbone: "PathLike | nn.Module | None" = None,
    weights: PathLike | None = None,
    method: "str | type[Method] | None" = None,
    stylize: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    image_size: ImageSize | None = None,
    tile: int | None = None,
    batch_size: int | None = None,
    eval_every: int | None = None,
    device: str | None = None,
    config: PathLike | None = None,
    set: Assignments = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Run:
    """Train on the source domains and score the held-out ones. Keywords mirror the flags.

    The same call resumes an interrupted run, and only reads a finished one.

    Args:
        data: A folder, one or more manifests, or a benchmark's name; a DataFrame, a Hugging Face
            data set, or (images, labels); or a dict of PyTorch data sets, one per domain.
        holdout: Domains that are only scored.
        out: The run's folder; by default runs/ and the held-out domain's name.
        backbone: A name, a folder, or your own module from images to features, which is copied.
        method: A name, "FILE.py:Class", or a subclass of `afield.Method`.
        tile: Score images in tiles of this many of their own pixels, and learn which decide.
        set: Any other settings, as {"optim.lr": 1e-4} or ["optim.lr=1e-4"].
        overwrite: Replace the run in `out`, once the new one has finished.
        progress: Show progress on stderr.
    """
    flags = {name: x for name, x in locals().copy().items() if name in (*FLAGS, "recipe")}
    flags["backbone"], module = split_backbone(backbone)
    flags["device"] = None if device is None else str(device)
    stored = None if overwrite or out is None else first_config(stored_runs(out))
    settings = with_stored(resolve_settings(flags, config, set, resuming=bool(stored)), stored)
    inputs = RunInputs.open(data, settings.data, module)
    holdout = choose_domains(inputs.catalogue, settings.domains)[1]
    folder = RunFolder(Path("runs", folder_name(holdout) or "all") if out is None else out)
    if out is None and not overwrite:  # A run in the default folder may read its data otherwise.
        begun = with_stored(settings, first_config(stored_runs(folder.path)))
        if begun.data != settings.data:
            settings, inputs = begun, RunInputs.open(data, begun.data, module)
    resumes = folder.config.exists() or pending_folder(folder.path).exists()
    read = [data, config, settings.model.weights]
    output = OutputFolder.for_run(folder.path, inputs=read, overwrite=overwrite or resumes)
    from afield.runs.pipeline import run_pipeline  # The checks above need not wait for torch.

    def work(path: Path, afresh: bool) -> Run:
        return run_pipeline(inputs, settings, RunFolder(path), overwrite=afresh, progress=progress)

    run = replace(train_in(output, work, overwrite), path=folder.path)
    for warning in chance_warnings(run.summary).values():
        log.warning("%s", warning)
    return run


def pretrain(data: DataSource, out: PathLike, **options: Any) -> Run:
    """Train from scratch, or from `weights`, on a folder with train/class/image and val/.

    It is `train` under the recipe "pretrain", and takes the same `options`. The run's folder is
    what `weights` takes.
    """
    options["recipe"] = options.get("recipe") or "pretrain"
    return train(data, out=out, **options)


def folder_name(names: Sequence[str]) -> str:
    """Users' names as one harmless file name."""
    return re.sub(r"[^\w+=.-]+", "_", "+".join(names)).strip(".")[:60]


def split_backbone(backbone: Any) -> "tuple[PathLike | None, nn.Module | None]":
    """The name that the settings record, and the module if one was given."""
    if backbone is None or isinstance(backbone, str | os.PathLike):
        return backbone, None
    from torch import nn

    if not isinstance(backbone, nn.Module):
        raise AfieldError(f"A backbone is a name or a torch module, not {type(backbone).__name__}.")
    return f"module:{type(backbone).__name__}", backbone
