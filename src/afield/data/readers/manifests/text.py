"""Manifests in text: delimited tables, and lists of `path label`."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from afield.data.images.formats import IMAGE_SUFFIXES, has_image_suffix
from afield.data.names import name_key
from afield.data.readers.manifests.columns import has_known_name, header_score, is_by_position
from afield.data.readers.manifests.exports import cvat_table
from afield.data.readers.manifests.header import HEADER_WITHIN, find_table
from afield.data.readers.manifests.json_records import JSON_START, json_table
from afield.data.readers.manifests.table import MAX_BYTES, Manifest, Row, check_size, row_error
from afield.data.settings import DataSettings
from afield.files import decode, detect_encoding, is_unicode, read_bytes

_DELIMITERS = "\t;,|"
_MAX_LINE_LENGTH = 2**20
_LINE = re.compile(rf"(?=(?s:.))[^\r\n]{{0,{_MAX_LINE_LENGTH + 1}}}+(?:\r\n?|\n)?")
_PATH_END = re.compile(rf"""\.(?:{"|".join(sorted(IMAGE_SUFFIXES))})["']?(?=\s)""", re.IGNORECASE)
_XML_START = re.compile(r"\s*<(\?xml|annotations?>)")
_CODE_FENCE = re.compile(r"^```\w*(?=\r?$)", re.MULTILINE)


def read_text_table(path: Path, settings: DataSettings) -> Manifest:
    """Read a manifest in text, whatever its name says about its format."""
    raw = read_bytes(path, MAX_BYTES)
    encoding = settings.encoding or detect_encoding(raw)
    table = _table_in(path, decode(path, raw, encoding), settings)
    is_guess = not settings.encoding and not is_unicode(encoding)
    return table._replace(guessed_encoding=encoding) if is_guess else table


def _table_in(path: Path, text: str, settings: DataSettings) -> Manifest:
    text = text.replace("\ufeff", "").rstrip("\x1a\0")
    check_size(path, rows=max(text.count("\n"), text.count("\r")) - 1)
    if (position := text.find("\0")) >= 0:
        cause = "there is a NUL byte, so this is not plain text. Save it as CSV, xlsx or Parquet."
        raise row_error(path, text.count("\n", 0, position) + 1, cause)
    text = _CODE_FENCE.sub("", text) if "```" in text else text
    if JSON_START.match(text):
        return json_table(path, text, settings)
    if _XML_START.match(text):
        return cvat_table(path, text.lstrip())
    delimiter = _delimiter(path, text, settings)
    if not delimiter and is_by_position(settings):
        delimiter = " "
    rows = _delimited_rows(path, text, delimiter) if delimiter else _list_rows(path, text)
    return find_table(path, rows, settings)


def _lines(path: Path, text: str) -> Iterator[str]:
    for number, match in enumerate(_LINE.finditer(text), 1):
        if match.end() - match.start() > _MAX_LINE_LENGTH:
            cause = "the line is over the limit of 1 MiB. Check that this file is the manifest."
            raise row_error(path, number, cause)
        yield match.group()


def _delimiter(path: Path, text: str, settings: DataSettings) -> str | None:
    """What separates the cells, or None for a list of `path label`."""
    head = list(islice(filter(str.strip, _lines(path, text)), HEADER_WITHIN))
    samples = {delimiter: _sample(head, delimiter) for delimiter in _DELIMITERS + " "}
    scores = {
        delimiter: max((header_score(cells, settings) for cells in rows), default=0)
        for delimiter, rows in samples.items()
    }
    best = max(_DELIMITERS, key=scores.__getitem__)
    if scores[best]:
        return best
    if scores[" "] > 2:
        return " "
    for delimiter in _DELIMITERS:
        rows = (cells for cells in samples[delimiter] if len(cells) > 1)
        if any(has_image_suffix(cell.strip()) for cells in rows for cell in cells):
            return delimiter
    if any(_PATH_END.search(line.strip()) for line in head):
        return None
    best = max(_DELIMITERS, key=lambda delimiter: sum(map(len, samples[delimiter])))
    return best if any(len(cells) > 1 for cells in samples[best]) else None


def _sample(lines: list[str], delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    for line in lines:
        with suppress(csv.Error):
            rows += csv.reader([line.strip("\r\n")], delimiter=delimiter, skipinitialspace=True)
    return rows


def _delimited_rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    record: list[str] = []

    def recorded_lines() -> Iterator[str]:
        for line in _lines(path, text):
            record.append(line)
            yield line.lstrip(" ") if len(record) == 1 else line

    number = 1
    try:
        for cells in csv.reader(recorded_lines(), delimiter=delimiter, skipinitialspace=True):
            if len(record) > 1:
                # A stray quote swallows the rows after it; only a strict reader notices.
                list(csv.reader(record, delimiter=delimiter, skipinitialspace=True, strict=True))
            if len(cells) > 1 or not record[0].lstrip().startswith("#"):
                yield Row(number, cells)
            number += len(record)
            record.clear()
    except csv.Error as error:
        cause = f"a quote is not closed, or a cell is too long ({error}). Fix that row."
        raise row_error(path, number, cause) from error


def _list_rows(path: Path, text: str) -> Iterator[Row]:
    """Lines of `path label`. Both may hold spaces: the image's extension ends the path."""
    rows = []
    for number, line in enumerate(map(str.strip, _lines(path, text)), 1):
        end = _PATH_END.search(line)
        if not line or (line.startswith("#") and (not end or line[1].isspace())):
            continue
        cells = [line[: end.end()], line[end.end() :]] if end else line.rsplit(maxsplit=1)
        if not end and has_image_suffix(line.strip("\"'")):
            cells = [line]
        rows.append(Row(number, [cell.strip().strip("\"'") for cell in cells]))
    del rows[: next((i for i, row in enumerate(rows) if _is_path(row.cells[0])), 0)]  # Titles.
    if not rows:
        return
    if all(len(row.cells) == 1 for row in rows):
        yield from rows if has_known_name(rows[0].cells) else [Row(rows[0].number, ["path"]), *rows]
        return
    has_domains = all(len("".join(row.cells[1:]).split()) > 1 for row in rows) and _ends_in_domain(
        path, rows[0]
    )
    yield Row(rows[0].number, ["path", "label", "domain"] if has_domains else ["path", "label"])
    for number, cells in rows:
        yield Row(number, [cells[0], *cells[-1].split(maxsplit=1)] if has_domains else cells)


def _is_path(cell: str) -> bool:
    return has_image_suffix(cell) or bool(re.fullmatch(r"\S*[/\\]\S*", cell))


def _ends_in_domain(path: Path, row: Row) -> bool:
    """Whether the words after a path are a label and a domain, as against one long label."""
    folders = set(map(name_key, re.split(r"[/\\]", row.cells[0])[:-1]))
    words = row.cells[-1]
    if name_key(words) in folders:
        return False
    if name_key(words.split(maxsplit=1)[1]) in folders:
        return True
    cause = (
        f"'{words:.60}' may be one label, or a label and a domain. "
        "Separate the columns with commas or tabs, and name them in a first row."
    )
    raise row_error(path, row.number, cause)
