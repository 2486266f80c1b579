"""Where afield keeps what it downloads and what it caches."""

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


def private_cache_folder(name: str = "") -> Path:
    """Make the cache folder, or one in it, so that only its user can open it."""
    root = cache_folder()
    for folder in (root, root / name):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder != root or not os.environ.get("AFIELD_HOME"):  # That one may have other uses.
            folder.chmod(0o700)
    return root / name
