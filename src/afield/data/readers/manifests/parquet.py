"""Manifests in Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from afield.data.readers.manifests.columns import find_columns
from afield.data.readers.manifests.table import Manifest, Row, cell_text, check_size
from afield.data.settings import DataSettings
from afield.errors import AfieldError, first_line, missing_extra

PARQUET_START = b"PAR1"


@contextmanager
def open_parquet(path: Path, **options: Any) -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile`. Damage found while it is open becomes a clear error."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise missing_extra(f"Reading {path}", "pyarrow", "tables") from None
    try:
        with path.open("rb") as file:
            yield parquet.ParquetFile(file, **options)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise AfieldError(
            f"Cannot read {path} as Parquet: {first_line(error)}. Copy or write it again."
        ) from error


def read_parquet(path: Path, settings: DataSettings) -> Manifest:
    """Read only the columns that are needed; the others may be large."""
    with open_parquet(path) as file:
        check_size(path, rows=file.metadata.num_rows)
        schema = file.schema_arrow
        columns = find_columns(path, Row(0, schema.names), settings)
        if schema.field(columns["path"]).type.num_fields:
            raise AfieldError(
                f"{path}: column '{schema.names[columns['path']]}' holds images, not their paths. "
                "Write the images to files, and list those."
            )
        names = list(dict.fromkeys(schema.names[position] for position in columns.values()))
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        used = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in names]
        check_size(path, size=sum(chunk.total_uncompressed_size for chunk in used))
    plain = [name for name in names if any(chunk.path_in_schema == name for chunk in used)]
    return Manifest(Row(0, names), _rows(path, names, plain))


def _rows(path: Path, names: list[str], plain: list[str]) -> Iterator[Row]:
    number = 0
    with open_parquet(path, read_dictionary=plain) as file:
        for batch in file.iter_batches(columns=names, use_threads=False):
            for cells in zip(*(_texts(batch[name]) for name in names), strict=True):
                number += 1
                yield Row(number, list(cells))


def _texts(column: Any) -> list[str]:
    """Cell texts, each distinct value converted once so that a small file cannot fill memory."""
    if not hasattr(column, "dictionary"):
        return [cell_text(value) for value in column.to_pylist()]
    codes = column.indices.unique()
    texts = dict(zip(codes.to_pylist(), _texts(column.dictionary.take(codes)), strict=True))
    return [texts[code] for code in column.indices.to_pylist()]
