"""Reading CLASS=SHARE, as --mix and --recall take it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from afield.data.names import name_key
from afield.errors import AfieldError, unknown_name

Shares = str | Iterable[str] | Mapping[str, float]


def parse_shares(given: Shares, classes: Sequence[str], flag: str) -> dict[int, float]:
    """By class index, the numbers of a mapping or of texts such as "cat=0.9" and "cat=90%"."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(given, Mapping):
        pairs += given.items()
    else:
        for text in [given] if isinstance(given, str) else given:
            for item in re.split(r"(?<=[\d%]),", text) if text.count("=") > 1 else [text]:
                name, _, value = item.rpartition("=")
                pairs.append((name.strip(), value) if name else (item, ""))
    places = {name_key(name): place for place, name in enumerate(classes)}
    shares = {}
    for name, value in pairs:
        share, text = math.nan, str(value).strip()
        with suppress(ValueError):
            share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if not 0 <= share < math.inf:
            typed = f"{name}={value}" if value != "" else name
            raise AfieldError(f"{flag} takes CLASS=SHARE, such as {classes[0]}=0.9, not '{typed}'.")
        place = classes.index(name) if name in classes else places.get(name_key(str(name)))
        if place is None:
            raise unknown_name("class", name, classes)
        if place in shares:
            raise AfieldError(f"{flag} names the class '{name}' twice.")
        shares[place] = share
    return shares
