"""`afield cache`."""

from afield.cli.flags import switch
from afield.cli.output import JsonFlag, print_json, printable


def cache(
    clear: bool = switch("--clear", "Delete the cached features."),
    json: JsonFlag = False,
) -> None:
    """Show the size of the feature cache, or clear it."""
    from afield.inference.cache import LIMIT_VARIABLE, cache_file, cache_limit, clear_cache

    if clear:
        clear_cache()
    path, limit = cache_file(), cache_limit()
    size = path.stat().st_size if path.is_file() else 0
    if json:
        print_json({"path": str(path), "bytes": size, "limit_bytes": limit})
    else:
        print(printable(f"{path}: {size / 1e6:,.1f} of {limit / 1e6:,.0f} MB ({LIMIT_VARIABLE})."))
