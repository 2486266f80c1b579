"""A cross-validation's folder from before outputs were recorded."""

import csv
import json
from collections import Counter
from contextlib import suppress
from pathlib import Path

_COLUMNS = ["path", "domain", "truth", "label", "confidence", "correct", "fold"]


def unrecorded_results(folder: Path) -> list[str]:
    """The result files that afield wrote. A table counts only while it gives the stored scores."""
    found = []
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, csv.Error):
        accuracies = json.loads((folder / "crossval.json").read_bytes())["holdout_accuracy"]
        found += ["crossval.json", "report.html"]
        with (folder / "images.csv").open(encoding="utf-8", newline="") as file:
            header, *rows = csv.reader(file)
        images = Counter(f"fold {fold}" for *_, fold in rows)
        right = Counter(f"fold {fold}" for _, _, truth, label, _, _, fold in rows if truth == label)
        same = (abs(right[fold] - x * images[fold]) < 0.5 for fold, x in accuracies.items())
        if header == _COLUMNS and images.keys() == accuracies.keys() and all(same):
            found.append("images.csv")
    return found
