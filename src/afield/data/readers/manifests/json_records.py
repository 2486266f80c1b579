"""Manifests in JSON: JSON Lines, one array of objects, or a labelling tool's export."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from afield.data.readers.manifests.columns import header_score, likeliest_labels
from afield.data.readers.manifests.exports import (
    EXPORTS,
    Export,
    Number,
    Record,
    is_flat_label_studio,
    with_plain_labels,
)
from afield.data.readers.manifests.table import Manifest, Row, cell_text, check_size, row_error
from afield.data.settings import DataSettings
from afield.errors import AfieldError, first_line

_MAX_KEYS = 1000
_LISTS_PER_ROW = 4
_JSON = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None)
_COMMENT = r"(?:#|//)[^\r\n]*+"
JSON_START = re.compile(rf"""(?:[\s\[]|{_COMMENT})*+\{{\s*["'}}]""")
_BETWEEN_RECORDS = re.compile(rf"(?:[\s,\[\]]|{_COMMENT})*+")


def json_table(path: Path, text: str, settings: DataSettings) -> Manifest:
    """A table with a column for each key of the records."""
    check_size(path, rows=max(text.count("{"), text.count("[") // _LISTS_PER_ROW))
    objects = _objects(path, text)
    _, first = next(objects)
    is_row = header_score([key for key, value in first.items() if isinstance(value, str)], settings)
    export = next((each for each in EXPORTS if each.fits(first)), None)
    if export and (not is_row or is_flat_label_studio(first)):
        records = list(_exported(path, export, first, objects))
        keys = _keys(path, enumerate(records, 1))
        fields = likeliest_labels(with_plain_labels(records))
        rows = _rows(enumerate(records, 1), keys)
        return Manifest(Row(1, keys), rows, export.name, skips_blanks=True, annotations=fields)
    keys = _keys(path, _objects(path, text))
    return Manifest(Row(1, keys), _rows(_objects(path, text), keys))


def _exported(
    path: Path, export: Export, first: Record, rest: Iterable[tuple[int, Record]]
) -> Iterator[Record]:
    try:
        yield from export.records(first)
        for _, record in rest:
            yield from export.records(record)
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        cause = f"nothing is named {error}" if isinstance(error, KeyError) else first_line(error)
        raise AfieldError(
            f"{path} looks like {export.name}, but is incomplete: {cause}. Export it again."
        ) from error


def _keys(path: Path, records: Iterable[tuple[int, Record]]) -> list[str]:
    keys: dict[str, None] = {}
    for number, record in records:
        keys.update(dict.fromkeys(record))
        if len(keys) > _MAX_KEYS:
            cause = f"over {_MAX_KEYS} different keys. Write one object per image."
            raise row_error(path, number, cause)
    return list(keys)


def _rows(records: Iterable[tuple[int, Record]], keys: list[str]) -> Iterator[Row]:
    for number, record in records:
        yield Row(number, [cell_text(record.get(key)) for key in keys])


def _objects(path: Path, text: str) -> Iterator[tuple[int, Record]]:
    """The objects of JSON Lines, or of one JSON array, with the line that each starts on."""
    number, counted_to, position = 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, position)) and gap.end() < len(text):
        number += text.count("\n", counted_to, gap.end())
        counted_to = gap.end()
        try:
            record, position = _JSON.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            cause = f"this is not valid JSON ({getattr(error, 'msg', 'nested too deeply')})."
            raise row_error(path, number, f"{cause} Write one object per line.") from error
        if not isinstance(record, dict):
            raise row_error(path, number, "this is no JSON object. Write one object per line.")
        yield number, record
