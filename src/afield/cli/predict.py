"""`afield predict`."""

import csv
import json as json_format
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from afield.cli import flags
from afield.cli.output import JsonFlag
from afield.data.images.formats import IMAGE_SUFFIXES
from afield.errors import AfieldError, listing
from afield.files import atomic_path, text_to_replace
from afield.views.spreadsheet import path_cell, text_cell

if TYPE_CHECKING:
    from afield.inference.prediction import Prediction

log = logging.getLogger(__name__)

_IMAGE_NAME = re.compile(rf"\.({'|'.join(IMAGE_SUFFIXES)})\b", re.IGNORECASE)


def predict(
    run: flags.RunFolder,
    images: flags.Images,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write the CSV here, not to stdout.")
    ] = None,
    top: Annotated[
        int | None, typer.Option(metavar="K", min=1, help="Output the top K classes.")
    ] = None,
    novelty: Annotated[
        bool, typer.Option("--novelty", help="Add an out-of-distribution score for each image.")
    ] = False,
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    json: JsonFlag = False,
) -> None:
    """Predict a label and a confidence for each image.

    Unreadable files are reported on stderr and skipped.
    """
    _check_paths(images, output)
    from afield.inference.open import load
    from afield.progress import Progress

    model = load(run, device=device or "auto", method=method)
    skipped = 0

    def skip(error: AfieldError) -> None:
        nonlocal skipped
        skipped += 1
        log.warning("%s It is skipped.", error)

    predictions = model.stream(images, on_unreadable=skip, novelty=novelty)
    if (first := next(predictions, None)) is None:
        raise AfieldError(f"There is no readable image in {listing(images)}.")
    rows: Iterable[dict[str, Any]] = (
        _row(each, top, novelty, model.rule is not None) for each in chain([first], predictions)
    )
    # Rows printed to a terminal need no progress bar.
    progress, count = Progress(bool(output and not json) or not sys.stdout.isatty()), 0
    with ExitStack() as stack:
        if output is not None:
            partial = stack.enter_context(atomic_path(output))
            file = partial.open("w", encoding="utf-8", errors="surrogateescape", newline="")
            rows = _written_as_csv(rows, stack.enter_context(file))
        if json:
            rows = _written_as_json(rows, sys.stdout)
        elif output is None:
            rows = _written_as_csv(rows, sys.stdout)
        advance = stack.enter_context(progress.task("Labelling", None))
        for _ in rows:
            count += 1
            advance(1)
    left_out = f"; {skipped:,} unreadable file(s) skipped" if skipped else ""
    print(f"Labelled {count:,} image(s){left_out}.", file=sys.stderr)


def _row(prediction: "Prediction", top: int | None, novelty: bool, review: bool) -> dict[str, Any]:
    row: dict[str, Any] = {key: getattr(prediction, key) for key in ("path", "label", "confidence")}
    if review:
        row["review"] = prediction.review
    if top:
        row["top"] = [{"label": name, "confidence": share} for name, share in prediction.top(top)]
    return row | ({"novelty": prediction.novelty} if novelty else {})


def _check_paths(images: list[Path], output: Path | None) -> None:
    missing = [path for path in images if not os.path.lexists(path)]
    if len(missing) == len(images):
        raise AfieldError(f"There is no file or folder {listing(missing)}.")
    old = text_to_replace(output) if output else ""
    if _IMAGE_NAME.search(old) and "confidence" not in old.partition("\n")[0]:
        raise AfieldError(
            f"--output {output} lists images and holds no predictions, so it may be a manifest "
            "whose labels would be lost. Name another file."
        )


def _written_as_csv(rows: Iterable[dict[str, Any]], file: TextIO) -> Iterator[dict[str, Any]]:
    writer = csv.writer(file, lineterminator="\n")
    for number, row in enumerate(rows):
        cells = {"path": path_cell(row["path"])}
        others = [each for each in row.get("top", []) if each["label"] != row["label"]]
        for rank, guess in enumerate([row, *others][: len(row.get("top", [row]))], start=1):
            suffix = f"_{rank}" if rank > 1 else ""
            cells[f"label{suffix}"] = text_cell(guess["label"])
            cells[f"confidence{suffix}"] = f"{guess['confidence']:.6f}"
        if "review" in row:
            cells["review"] = str(row["review"]).lower()
        if "novelty" in row:
            cells["novelty"] = "" if row["novelty"] is None else f"{row['novelty']:.4f}"
        if number == 0:
            writer.writerow(cells)
        writer.writerow(cells.values())
        yield row


def _written_as_json(rows: Iterable[dict[str, Any]], file: TextIO) -> Iterator[dict[str, Any]]:
    file.write("[")
    for number, row in enumerate(rows):
        file.write(f"{',' if number else ''}\n  {json_format.dumps(row)}")
        yield row
    file.write("\n]\n")
