"""Work goes on as it began: under the same edition of the recipes, and at the same sizes."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from afield.errors import AfieldError
from afield.recipes import EDITION
from afield.run_folder import RunFolder


def edition_of(*folders: Path) -> int:
    """That of the first run among `folders`; with none there, the newest."""
    config = _first_config(folders)
    return config.get("edition", 1) if config else EDITION


def was_sized_for_gpu(folders: Iterable[Path]) -> bool | None:
    """Whether the first run among `folders` was; None if there is none."""
    config = _first_config(folders)
    return config.get("derived", {}).get("sized_for_gpu", False) if config else None


def _first_config(folders: Iterable[Path]) -> dict[str, Any] | None:
    for folder in folders:
        with suppress(AfieldError):  # No run, or a damaged one, which claiming it will say.
            return RunFolder(folder).read_config()
    return None
