"""`afield predict`."""

import logging
import os
import sys
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from afield.cli import flags
from afield.cli.flags import option, switch
from afield.errors import AfieldError, listing

if TYPE_CHECKING:
    from afield.inference.prediction import Prediction

log = logging.getLogger(__name__)


def predict(
    run: flags.Model,
    images: flags.Images,
    output: Path | None = option("FILE", "A .csv, .tsv, .xlsx, .parquet or .json(l) file."),
    top: Annotated[
        int | None, typer.Option(metavar="K", min=1, help="Output the top K classes.")
    ] = None,
    probabilities: bool = switch("--probabilities", "Add the probability of each class."),
    novelty: bool = switch("--novelty", "Add an out-of-distribution score."),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: flags.Set = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Predict a label and a confidence for each image.

    A manifest's columns are carried through. Unreadable files are reported on stderr and skipped.
    """
    from afield.data.readers.unlabelled import list_images
    from afield.inference.open import carried_columns, load_with_images
    from afield.inference.prediction import RowFormat
    from afield.views import prediction_files as files

    if not any(map(os.path.lexists, images)):
        raise AfieldError(f"There is no file or folder {listing(images)}.")
    target = files.predictions_file(output, [run, images], overwrite) if output else None
    model, sources = load_with_images(run, images, set, device=device or "auto", method=method)
    novelty = novelty or model.metadata.is_detector
    has_rule, model_id = model.rule is not None, model.model_id if output or json else None
    how = RowFormat(top, novelty, probabilities, has_rule, carried_columns(sources), model_id)
    # Rows printed to a terminal need no progress bar.
    shown = bool(output and not json) or not sys.stdout.isatty()
    predicted = skipped = 0

    def skip(error: AfieldError) -> None:
        nonlocal skipped
        skipped += 1
        log.warning("%s It is skipped.", error)

    def counted(predictions: Iterator["Prediction"]) -> Iterator["Prediction"]:
        nonlocal predicted
        for each in predictions:
            predicted += 1
            advance(1)
            yield each

    listed = (each.image for each in list_images(sources))
    with model.progress("Predicting", listed, None, shown) as (advance, counting):
        # Tiles take long enough to be worth resuming.
        cached = model.metadata.pooling is not None
        predictions = model.stream(sources, skip, novelty=novelty, cached=cached, **counting)
        if (first := next(predictions, None)) is None:
            raise AfieldError(f"There is no readable image in {listing(images)}.")
        predictions = counted(chain([first], predictions))
        if json:
            predictions = files.as_json(sys.stdout, predictions, how)
        if target is not None:
            files.write_predictions(target, predictions, how)
        elif json:
            deque(predictions, 0)
        else:
            files.write_csv(sys.stdout, predictions, how)
    left_out = f"; {skipped:,} unreadable file(s) skipped" if skipped else ""
    print(f"Model {model.model_id}: {predicted:,} prediction(s){left_out}.", file=sys.stderr)
