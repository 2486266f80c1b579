"""`afield cache`."""

import shutil

from afield.cli import flags
from afield.cli.flags import switch
from afield.cli.output import print_json
from afield.views.tables import printable


def cache(
    clear: bool = switch("--clear", "Delete the cached features, overviews and unpacked archives."),
    json: flags.Json = False,
) -> None:
    """Show the size of the cache, or clear it."""
    from afield.data.images.overview import overviews_folder
    from afield.data.readers.unpacking import unpacked_folder
    from afield.inference.cache import LIMIT_VARIABLE, cache_file, cache_limit, clear_cache

    if clear:
        clear_cache()
        shutil.rmtree(unpacked_folder(), ignore_errors=True)
        shutil.rmtree(overviews_folder(), ignore_errors=True)
    path, limit = cache_file(), cache_limit()
    size = path.stat().st_size if path.is_file() else 0
    unpacked = sum(each.stat().st_size for each in unpacked_folder().rglob("*") if each.is_file())
    overviews = sum(each.stat().st_size for each in overviews_folder().glob("*.png"))
    if json:
        print_json(
            {
                "path": str(path),
                "bytes": size,
                "limit_bytes": limit,
                "unpacked_bytes": unpacked,
                "overview_bytes": overviews,
            }
        )
    else:
        print(printable(f"{path}: {size / 1e6:,.1f} of {limit / 1e6:,.0f} MB ({LIMIT_VARIABLE})."))
        if unpacked:
            print(printable(f"{unpacked_folder()}: {unpacked / 1e6:,.1f} MB of unpacked archives."))
        if overviews:
            print(printable(f"{overviews_folder()}: {overviews / 1e6:,.1f} MB of overviews."))
