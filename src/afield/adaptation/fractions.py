"""Reading CLASS=FRACTION, as --mix, --recall and their like take it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from afield.data.names import name_key
from afield.errors import AfieldError, unknown_name

Fractions = str | Iterable[str] | Mapping[str, float]


def parse_fractions(given: Fractions, classes: Sequence[str], flag: str) -> dict[str, float]:
    """By class, the numbers of a mapping or of texts such as "cat=0.9" and "cat=90%"."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(given, Mapping):
        pairs += given.items()
    else:
        for text in [given] if isinstance(given, str) else given:
            for item in re.split(r"(?<=[\d%]),", text) if text.count("=") > 1 else [text]:
                name, _, value = item.rpartition("=")
                pairs.append((name.strip(), value) if name else (item, ""))
    places = {name_key(name): place for place, name in enumerate(classes)}
    fractions = {}
    for name, value in pairs:
        fraction, text = math.nan, str(value).strip()
        with suppress(ValueError):
            fraction = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if not 0 <= fraction < math.inf:
            typed = f"{name}={value}" if value != "" else name
            raise AfieldError(
                f"{flag} takes CLASS=FRACTION, such as {classes[0]}=0.9, not '{typed}'."
            )
        place = classes.index(name) if name in classes else places.get(name_key(str(name)))
        if place is None:
            raise unknown_name("class", name, classes)
        if classes[place] in fractions:
            raise AfieldError(f"{flag} names the class '{name}' twice.")
        fractions[classes[place]] = fraction
    return fractions
