"""The one file from which an interrupted run goes on."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from afield.errors import AfieldError, first_line
from afield.files import atomic_path
from afield.runtime.memory import is_out_of_memory
from afield.storage.migrations.checkpoint import FORMAT_VERSION, migrate_checkpoint


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with atomic_path(path) as partial, partial.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **state}, file)
        except RuntimeError as error:  # How torch reports a full disk.
            if is_out_of_memory(error):
                raise
            if isinstance(error.__context__, OSError | KeyboardInterrupt | SystemExit):
                raise error.__context__ from None
            raise OSError(first_line(error)) from error


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums.
            if archive.testzip() is not None:
                raise ValueError("a checksum does not match")
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = state["format_version"]
    except Exception as error:  # Damaged bytes can make the unpickler raise anything.
        if is_out_of_memory(error):
            raise
        raise AfieldError(
            f"The checkpoint {path} is damaged ({first_line(error)[:100]}). "
            "Delete it to start this run again."
        ) from error
    migrate_checkpoint(path, version, state)
    return state
