"""Manifests in Parquet files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from afield.data.readers.manifests.columns import find_columns, find_path_column
from afield.data.readers.manifests.table import Manifest, Row, cell_text, check_size
from afield.data.settings import DataSettings
from afield.errors import AfieldError, first_line, import_extra

PARQUET_START = b"PAR1"


@contextmanager
def open_parquet(path: Path, **options: Any) -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile`. Damage found while it is open becomes a clear error."""
    parquet = import_extra("pyarrow.parquet", f"Reading {path}", "tables")
    from pyarrow import ArrowException

    try:
        with path.open("rb") as file:
            yield parquet.ParquetFile(file, **options)
    except (ArrowException, OSError, ValueError) as error:
        raise AfieldError(
            f"Cannot read {path} as Parquet: {first_line(error)}. Copy or write it again."
        ) from error


def read_parquet(path: Path, settings: DataSettings, every_column: bool) -> Manifest:
    """Read only the columns that may be needed; the others may be large."""
    with open_parquet(path) as file:
        check_size(path, rows=file.metadata.num_rows)
        schema, header = file.schema_arrow, Row(0, file.schema_arrow.names)
        columns = (find_path_column if every_column else find_columns)(path, header, settings)
        if "path" in columns and schema.field(columns["path"]).type.num_fields:
            raise AfieldError(
                f"{path}: column '{schema.names[columns['path']]}' holds images, not their paths. "
                "Write the images to files and list those, or give afield.train what "
                "datasets.load_dataset makes of it."
            )
        positions = set(columns.values())
        if every_column or not {"path", "label"} <= set(columns) or _may_hold_ids(header, columns):
            positions |= {i for i, field in enumerate(schema) if _is_small(field.type)}
        names = list(dict.fromkeys(schema.names[position] for position in positions))
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        used = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in names]
        check_size(path, size=sum(chunk.total_uncompressed_size for chunk in used))
    plain = [name for name in names if any(chunk.path_in_schema == name for chunk in used)]
    classes = class_names(schema)
    rows = _rows(path, header.cells, names, plain, classes)
    return Manifest(header, rows, skips_blanks=bool(classes))


def class_names(schema: Any) -> dict[str, dict[Any, str]]:
    """By column, the names that Hugging Face's numbers stand for. -1 stands for no label."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {
            k: v[0] if isinstance(v, list) else v.get("feature", v) for k, v in features.items()
        }
        return {
            k: {-1: "", **dict(enumerate(v["names"]))} for k, v in inner.items() if "names" in v
        }
    except (TypeError, KeyError, IndexError, AttributeError, ValueError):
        return {}


def _may_hold_ids(header: Row, columns: dict[str, int]) -> bool:
    return "id" in header.cells[columns["path"]].lower()


def _is_small(kind: Any) -> bool:
    return not kind.num_fields and "binary" not in str(kind)


def _rows(
    path: Path,
    header: list[str],
    names: list[str],
    plain: list[str],
    classes: dict[str, dict[Any, str]],
) -> Iterator[Row]:
    number = 0
    with open_parquet(path, read_dictionary=plain) as file:
        for batch in file.iter_batches(columns=names, use_threads=False):
            unread = [""] * len(batch)
            columns = (
                _texts(batch[name], classes.get(name)) if name in names else unread
                for name in header
            )
            for cells in zip(*columns, strict=True):
                number += 1
                yield Row(number, list(cells))


def _texts(column: Any, classes: dict[Any, str] | None) -> list[str]:
    """Cell texts, each distinct value converted once so that a small file cannot fill memory."""
    if not hasattr(column, "dictionary"):
        values = column.to_pylist()
        return [cell_text(_named(value, classes) if classes else value) for value in values]
    codes = column.indices.unique()
    texts = dict(
        zip(codes.to_pylist(), _texts(column.dictionary.take(codes), classes), strict=True)
    )
    return [texts[code] for code in column.indices.to_pylist()]


def _named(value: Any, classes: dict[Any, str]) -> Any:
    return (
        [_named(v, classes) for v in value]
        if isinstance(value, list)
        else classes.get(value, value)
    )
