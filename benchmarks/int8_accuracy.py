"""What `export --int8` says of each run, beside the held-out scores of the file that it makes.

python benchmarks/int8_accuracy.py RUN...

The runs' data must be folders domain/class/image, still where it was. A file that `export` would
refuse is scored too.
"""

import json
import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.metrics import recall_score

import afield
from afield.exporters.int8_checks import judge


def recalls(model, folder):
    answers = model.predict(folder)
    truth = [Path(each.path).parent.name for each in answers]
    labels = [each.label for each in answers]
    return 100 * recall_score(truth, labels, labels=sorted(set(truth)), average=None)


def main(runs):
    print("| Run | float32 | int8 | Largest fall of a recall | Speed | Labels |")
    print("|---|--:|--:|--:|--:|---|")
    scores = []
    for run in map(Path, runs):
        data = json.loads((run / "config.json").read_text())["data"]
        with TemporaryDirectory() as folder:
            (export,) = afield.export(run, Path(folder, "model.onnx"), int8=True, force=True)
            models = afield.load(run), afield.load(export.path)
        folders = [Path(data["absolute_location"], domain) for domain in data["holdout"]]
        before, after = ([recalls(model, each) for each in folders] for model in models)
        scores.append([fmean(map(fmean, each)) for each in (before, after)])
        fall = (np.concatenate(before) - np.concatenate(after)).max()
        cells = [f"{each:.1f}" for each in (*scores[-1], fall, export.speedup)]
        verdict = "refused" if judge(export.by_class) else "passed"
        print("|", " | ".join([run.name, *cells, verdict]), "|", flush=True)
    print("| mean |", *(f"{fmean(column):.1f} |" for column in zip(*scores, strict=True)), "| | |")


if __name__ == "__main__":
    main(sys.argv[1:])
