"""The folders that `assess` and `evaluate` write their reports to."""

from collections.abc import Sequence
from pathlib import Path

from afield.errors import AfieldError, listing, require_known_format
from afield.files import PathLike, read_json_object
from afield.storage.run_folder import folder_kind

FORMAT_VERSION = 1


def require_free(out: PathLike, names: Sequence[str]) -> Path:
    """The folder, if writing these files there replaces only an earlier report of the same kind.

    The first is a JSON file, which is written first and so marks the folder.
    """
    folder = Path(out).expanduser()
    if folder.exists() and not folder.is_dir():
        raise AfieldError(f"--out {folder} is a file. Name a folder.")
    if kind := folder_kind(folder):
        raise AfieldError(f"{folder} holds a {kind}. Choose another --out, such as a folder in it.")
    mark = folder / names[0]
    if mark.is_file() and isinstance(version := read_json_object(mark).get("format_version"), int):
        require_known_format(mark, version, FORMAT_VERSION)
    elif taken := [name for name in names if (folder / name).exists()]:
        raise AfieldError(f"{listing(taken)} in {folder} would be replaced. Choose another --out.")
    return folder
