"""Held-out balanced accuracy of each run's int8 export, beside what the run itself scored.

python benchmarks/int8_accuracy.py RUN...

The runs' data must be folders domain/class/image, still where it was.
"""

import json
import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from sklearn.metrics import balanced_accuracy_score

import afield


def balanced_accuracy(model, folder):
    answers = model.predict(folder)
    truth = [Path(each.path).parent.name for each in answers]
    return balanced_accuracy_score(truth, [each.label for each in answers])


def main(runs):
    print("| Data | Pixels | float32 | int8 | Same label in the export's check |")
    print("|---|--:|--:|--:|--:|")
    scores = []
    for run in map(Path, runs):
        summary = json.loads((run / "summary.json").read_text())
        data = Path(json.loads((run / "config.json").read_text())["data"]["absolute_location"])
        with TemporaryDirectory() as folder:
            try:
                (export,) = afield.export(run, Path(folder, "model.onnx"), int8=True)
            except afield.AfieldError as error:
                print(f"| {data.name} | {summary['image_size']} | | refused | {error} |")
                continue
            model = afield.load(export.path)
        before = summary["holdout_balanced_accuracy"]
        after = [balanced_accuracy(model, data / domain) for domain in before]
        scores.append((100 * fmean(before.values()), 100 * fmean(after)))
        cells = [data.name, summary["image_size"], *(f"{each:.1f}" for each in scores[-1])]
        print("|", " | ".join(map(str, cells)), f"| {export.same_label:.0%} |", flush=True)
    print("| mean | |", *(f"{fmean(column):.1f} |" for column in zip(*scores, strict=True)), "|")


if __name__ == "__main__":
    main(sys.argv[1:])
