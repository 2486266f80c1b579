"""`afield cache`."""

from typing import Annotated

import typer

from afield.cli.output import JsonFlag, print_json, printable


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the cached features.")] = False,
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
