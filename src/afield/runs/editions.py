"""Work goes on under the edition of the recipes that it began with."""

from contextlib import suppress
from pathlib import Path

from afield.errors import AfieldError
from afield.recipes import EDITION
from afield.runs.folder import RunFolder


def edition_of(*folders: Path) -> int:
    """That of the first run among `folders`; with none there, the newest."""
    for folder in folders:
        with suppress(AfieldError):  # No run, or a damaged one, which claiming it will say.
            return RunFolder(folder).read_config().get("edition", 1)
    return EDITION
