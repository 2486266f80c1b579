"""Where afield keeps what it downloads."""

import os
import sys
from pathlib import Path


def cache_folder() -> Path:
    """$AFIELD_HOME, or else `afield` in the user's cache folder. It may not exist yet."""
    if home := os.environ.get("AFIELD_HOME"):
        return Path(home).expanduser()
    if caches := os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME"):
        return Path(caches) / "afield"
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "afield"


def private_cache_folder(name: str) -> Path:
    """Make a folder in the cache that only its user can open."""
    cache_folder().mkdir(0o700, parents=True, exist_ok=True)
    folder = cache_folder() / name
    folder.mkdir(0o700, exist_ok=True)
    folder.chmod(0o700)
    return folder
