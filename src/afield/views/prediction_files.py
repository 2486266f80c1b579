"""Writing predictions as they come, in the format that a file's name asks for."""

import io
import json
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from afield.data.images.formats import IMAGE_SUFFIXES
from afield.data.loading.threads import chunks
from afield.errors import AfieldError, missing_extra
from afield.inference.prediction import Prediction, RowFormat
from afield.storage.outputs import OutputFile
from afield.views.spreadsheet import csv_writer, path_cell, text_cell

_PACKAGES = {".xlsx": "openpyxl", ".parquet": "pyarrow", ".pq": "pyarrow"}
# CSV text under one of these names would be a broken file.
_OTHER_FORMATS = {"xls", "xlsm", "xlsb", "ods", "numbers", "feather", "arrow", "pkl", "npy", "npz"}
_OTHER_FORMATS |= {"h5", "db", "sqlite", "gz", "bz2", "xz", "zst", "zip", "pdf", "html", "xml"}
_OTHER_FORMATS |= {"docx", "onnx", "safetensors", *IMAGE_SUFFIXES}
_SHEET_ROWS, _SHEET_COLUMNS, _ROW_GROUP_CELLS = 2**20 - 1, 2**14, 2**18

Predictions = Iterable[Prediction]


def predictions_file(path: Path, inputs: Iterable[Any], overwrite: bool) -> OutputFile:
    """The output, if its format can be written and it replaces nothing of the user's."""
    suffix = path.suffix.lower()
    if suffix[1:] in _OTHER_FORMATS:
        raise AfieldError(f"--output {path} must end in .csv, .tsv, .xlsx, .parquet or .json(l).")
    if (package := _PACKAGES.get(suffix)) and not find_spec(package):
        raise missing_extra(f"Writing {suffix}", package, "tables")
    return OutputFile(path, "predictions", inputs=inputs, overwrite=overwrite)


def write_predictions(output: OutputFile, predictions: Predictions, how: RowFormat) -> None:
    suffix = output.path.suffix.lower()
    with _spooled(output) as file:
        if suffix in _PACKAGES:
            (_write_workbook if suffix == ".xlsx" else _write_parquet)(
                file, map(how.flat, predictions)
            )
            return
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        if suffix == ".jsonl":
            text.writelines(json.dumps(how.nested(each)) + "\n" for each in predictions)
        elif suffix == ".json":
            deque(as_json(text, predictions, how), 0)
        else:
            write_csv(text, predictions, how, "\t" if suffix == ".tsv" else ",")
        text.detach()


def write_csv(
    file: IO[str], predictions: Predictions, how: RowFormat, separator: str = ","
) -> None:
    def cell(name: str, value: Any) -> str:
        if isinstance(value, int):  # Or a bool.
            return str(value).lower()
        if isinstance(value, float):
            return f"{value:.4f}" if name == "novelty" else f"{value:.6f}"
        return "" if value is None else (path_cell if name == "path" else text_cell)(value)

    writer = csv_writer(file, separator)
    for number, row in enumerate(map(how.flat, predictions)):
        if number == 0:
            writer.writerow(map(text_cell, row))
        writer.writerow(cell(*item) for item in row.items())


def as_json(file: IO[str], predictions: Predictions, how: RowFormat) -> Iterator[Prediction]:
    """Write one JSON list, and pass each prediction on."""
    file.write("[")
    for number, each in enumerate(predictions):
        file.write(f"{',' if number else ''}\n  {json.dumps(how.nested(each))}")
        yield each
    file.write("\n]\n")


@contextmanager
def _spooled(output: OutputFile) -> Iterator[Any]:
    """A file without a name until it is whole, so that a killed process leaves nothing behind."""
    with output.writing() as partial:
        if partial == output.path:  # A pipe or a device.
            with partial.open("wb") as file:
                yield file
            return
        with TemporaryFile(dir=partial.parent) as spool:
            yield spool
            spool.seek(0)
            with partial.open("wb") as file:
                shutil.copyfileobj(spool, file)


def _write_workbook(file: IO[bytes], rows: Iterator[dict[str, Any]]) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    def cell(value: Any) -> Any:
        if not isinstance(value, str) or not value:
            return None if value == "" else value
        made = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", _valid(value)))
        made.data_type = "s"  # Otherwise "=…" would be a formula, and "#N/A" an error.
        return made

    book = openpyxl.Workbook(write_only=True)
    for number, row in enumerate(rows):
        if len(row) > _SHEET_COLUMNS:
            raise AfieldError(f"A workbook cannot hold {len(row):,} columns. Write .parquet.")
        if number % _SHEET_ROWS == 0:
            sheet = book.create_sheet("predictions")
            sheet.freeze_panes, sheet.column_dimensions["A"].width = "A2", 50
            sheet.append(list(map(cell, row)))
        sheet.append(list(map(cell, row.values())))
    book.save(zipped := io.BytesIO())  # A ZipFile on a full disk fails again when it is deleted.
    file.write(zipped.getbuffer())


def _write_parquet(file: IO[bytes], rows: Iterator[dict[str, Any]]) -> None:
    import pyarrow
    import pyarrow.parquet

    first = next(rows)
    kinds = {float: pyarrow.float64(), bool: pyarrow.bool_(), int: pyarrow.int64()}
    schema = pyarrow.schema(
        (_valid(name), kinds.get(float if name == "novelty" else type(value), pyarrow.string()))
        for name, value in first.items()
    )
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in chunks(chain([first], rows), _ROW_GROUP_CELLS // len(first) + 1):
            columns = zip(*(map(_valid, row.values()) for row in group), strict=True)
            # A column that the first row leaves empty is text.
            arrays = [pyarrow.array(list(each)) for each in columns]
            writer.write_table(pyarrow.table(arrays, schema.names).cast(schema))


def _valid(value: Any) -> Any:
    """A file's name need not be valid text, but a cell must be."""
    return value.encode("utf-8", "backslashreplace").decode() if isinstance(value, str) else value
