"""Score `afield zero-shot` on a random sample of each held-out domain of the field suite.

    python benchmarks/zero_shot.py FOLDER --images 60 --precision bfloat16

FOLDER holds set/domain/class/image. Each set is scored with its folders' names in the default
prompt, and in a prompt that says what kind of image it is. The prompts were written beforehand.
"""

import argparse
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import afield
from afield.metrics.classification import balanced_accuracy
from afield.models.backbone import set_precision
from afield.runs.zero_shot import PROMPT
from afield.views.outcomes import with_interval

PROMPTS = {
    "aerial": "a satellite photo of a {} area",
    "blood_cells": "a microscope image of a {} in a blood smear",
    "breast_ultrasound": "a breast ultrasound image of a {} tumour",
    "chest_xray": "a chest x-ray, {}",
    "cracks": "a close-up of a wall or road surface, {}",
    "digits": "a photo of the digit {}",
    "rice_leaf": "a photo of a rice leaf with {} disease",
    "waste": "a photo of {} waste",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=60, help="of each domain, even by class")
    parser.add_argument("--precision", default="float32")
    options = parser.parse_args()
    plan = tomllib.loads(Path(__file__).with_name("field.toml").read_text())
    classes = {
        name: sorted(each.name for each in (options.folder / name / domains[0]).glob("*/"))
        for name, domains in plan.items()
    }
    # A class's logit does not depend on the other classes, so one model serves every set.
    texts = {
        f"{name}/{label}/{kind}": prompt.format(label.replace("_", " "))
        for name, labels in classes.items()
        for kind, prompt in enumerate((PROMPT, PROMPTS[name]))
        for label in labels
    }
    with TemporaryDirectory() as scratch:
        model = afield.zero_shot(texts, Path(scratch, "run"), prompt="{}").load()
    set_precision(model.module, options.precision)

    print("| set | domain | images | chance | names alone | with a prompt |")
    for name, domain in ((key, each) for key in plan for each in plan[key]):
        rng, labels = np.random.default_rng(0), classes[name]
        folders = (sorted((options.folder / name / domain / each).iterdir()) for each in labels)
        drawn = [rng.permutation(each)[: -(-options.images // len(labels))] for each in folders]
        truth = np.repeat(range(len(labels)), list(map(len, drawn)))
        outputs = model.outputs(list(np.concatenate(drawn)), cached=True)
        logits, cells = np.array([each.logits for each in outputs]), []
        for kind in range(2):
            columns = [model.classes.index(f"{name}/{each}/{kind}") for each in labels]
            right = logits[:, columns].argmax(axis=1) == truth
            score = balanced_accuracy(right, truth, np.arange(len(truth)))
            cells.append(with_interval(score.value, score.interval()))
        row = name, domain, str(len(truth)), f"{1 / len(labels):.0%}", *cells
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
