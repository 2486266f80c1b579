"""Training again in a folder, which keeps its finished run until the new one has finished too."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from afield.files import PathLike
from afield.storage.outputs import RECORD_NAME, OutputFolder
from afield.storage.run_folder import (
    LOCK_NAME,
    OtherRunError,
    RunFolder,
    folder_kind,
    locked,
    require_unlocked,
    runs_in,
)

PENDING_NAME = ".replacement"

Result = TypeVar("Result")


def pending_folder(out: Path) -> Path:
    return out / PENDING_NAME / out.resolve().name


def stored_runs(out: PathLike) -> list[Path]:
    """The runs that a call may resume: those of an interrupted replacement come first."""
    out = Path(out).expanduser()
    return [*runs_in(pending_folder(out)), *runs_in(out)]


def destination(path: Path) -> Path:
    """Where `path` will be once its replacement has moved in."""
    pending = next((x for x in (path, *path.parents) if x.parent.name == PENDING_NAME), None)
    return path if pending is None else pending.parent.parent / path.relative_to(pending)


def train_in(output: OutputFolder, work: Callable[[Path, bool], Result], overwrite: bool) -> Result:
    """Call `work(folder, overwrite)`, in a hidden folder if it is to replace a model.

    An interrupted replacement is resumed like any other run, by the same call without `overwrite`.
    """
    out, pending = output.path, pending_folder(output.path)
    is_main = "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"
    if overwrite and is_main:
        for run in stored_runs(out):
            require_unlocked(run)
        shutil.rmtree(pending.parent, ignore_errors=True)
    is_in_place = not runs_in(out) or (output.kind == "run" and not RunFolder(out).model.exists())
    if is_in_place if overwrite else not folder_kind(pending):
        return work(out, overwrite)
    try:
        result = work(pending, overwrite)
    except OtherRunError:
        return work(out, False)
    if is_main:
        _move_in(pending, output)
    return result


def _move_in(pending: Path, output: OutputFolder) -> None:
    if output.kind != "run":
        with locked(output.path):
            output.clear()
        for run in runs_in(output.path):
            with locked(run):
                OutputFolder.for_run(run, overwrite=True).clear()
            with suppress(OSError):  # The user's own files stay.
                (run / LOCK_NAME).unlink(missing_ok=True)
                run.rmdir()
        for run in runs_in(pending):
            _copy(run, OutputFolder.for_run(output.path / run.relative_to(pending), overwrite=True))
    _copy(pending, output)
    shutil.rmtree(pending.parent)


def _copy(source: Path, output: OutputFolder) -> None:
    """The source stays whole until the end, so a kill loses neither."""
    with output.writing() as staging:
        for file in (*source.iterdir(), *RunFolder(source).tensorboard.glob("*")):
            if file.is_file() and file.name not in (LOCK_NAME, RECORD_NAME):
                (target := staging / file.relative_to(source)).parent.mkdir(exist_ok=True)
                try:
                    target.hardlink_to(file)
                except OSError:
                    shutil.copy(file, target)
