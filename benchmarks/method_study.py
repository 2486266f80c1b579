"""Every method on one small task: its accuracy, and the time of its steps as a multiple of ERM's.

    python benchmarks/method_study.py ../shared/data/field/digits utility_meters study.jsonl

A run is `METHOD` or `METHOD,KEY=VALUE,...`; by default the probe, ERM with five seeds and each
other method with one. Runs that the file already holds are not repeated.

The backbone is ResNet-18 (resnet18.a1_in1k) up to its third stage. At 32 pixels the fourth would
give a single position, and take two thirds of the time.
"""

import argparse
import copy
import json
import time
from dataclasses import fields
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import timm
import torch

from afield.errors import AfieldError
from afield.methods.built_in import BUILT_IN
from afield.methods.milestones import milestones_of
from afield.methods.registry import find_method
from afield.runs.fit import fit, track
from afield.runs.inputs import RunInputs
from afield.runs.prepare import prepare, start_runtime
from afield.runs.settings import resolve_settings
from afield.training.loop import Trainer

FASTER = 10  # Than DomainBed's learning rates, for so short a run. ERM validates worse at 3.
SETTINGS = {
    "recipe": "domainbed",
    "model.image_size": 32,
    "augment.flip": 0,
    "head.fit": True,
    "head.images": 270,
    "optim.lr": FASTER * 5e-5,
    "optim.warmup": 0.1,
    "optim.schedule": "cosine",
    "train.steps": 60,
    "train.batch_size": 8,
    "train.sampling": "balanced",
    "train.slice_size": None,
    "train.evaluations": 1,
    "train.eval_first": False,
    "train.precision": "float32",
    "train.workers": 0,
}
OWN_RATES = ("lr", "rdm_lr", "eqrm_lr", "linear_lr", "urm_discriminator_lr")


def backbone():
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    network.layer4, network.feature_info = torch.nn.Identity(), network.feature_info[:-1]
    return network.to(memory_format=torch.channels_last)


def settings_of(run, holdout):
    name, *changes = run.split(",")
    method = find_method(name)
    values = {key: value for key, value in SETTINGS.items() if key not in method.prefers}
    values |= {"train.batch_size": SETTINGS["train.batch_size"]}
    values |= {f"method.{key}": None for key in milestones_of(method)}
    for field in fields(method.Settings):
        if field.name in OWN_RATES:
            values[f"method.{field.name}"] = FASTER * field.default
    if name == "swad":
        values["train.eval_every"] = SETTINGS["train.steps"] // 10
    values |= dict(change.split("=") for change in changes)
    return resolve_settings({"method": name, "holdout": holdout}, None, values)


def cpu_seconds(action):
    began = time.process_time()
    action()
    return time.process_time() - began


def measure(inputs, settings):
    steps, passes, step = [], [], Trainer._step
    plain = copy.deepcopy(inputs.module).eval()

    def timed_step(trainer, batch):
        steps.append(cpu_seconds(lambda: step(trainer, batch)))
        if batch.step % 12 == 6:  # A machine's speed drifts, so a plain pass is the unit of time.
            passes.append(cpu_seconds(lambda: plain(batch.images).sum().backward()))

    with start_runtime(settings.train, progress=False) as runtime:
        prepared = prepare(inputs, settings, runtime)
        with patch.object(Trainer, "_step", timed_step):
            fitted = fit(prepared)
        (accuracy,) = track(prepared, fitted.method, prepared.split.test).values()
    return {
        "validation": fitted.validation.accuracy,
        "holdout": accuracy,
        "passes_per_step": fmean(steps) / fmean(passes) if passes else 0,
        "metrics": fitted.records[-1]["metrics"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("holdout")
    parser.add_argument("results", type=Path)
    parser.add_argument("runs", nargs="*")
    arguments = parser.parse_args()
    baselines = ["erm,steps=0", *(f"erm,seed={seed}" for seed in range(1, 5))]
    arguments.results.touch()
    done = {x["run"]: x for x in map(json.loads, arguments.results.read_text().splitlines())}
    data_settings = settings_of("erm", arguments.holdout).data
    inputs = RunInputs.open(arguments.data, data_settings, backbone())
    for run in arguments.runs or [*BUILT_IN, *baselines]:
        if run not in done:
            try:
                done[run] = {"run": run} | measure(inputs, settings_of(run, arguments.holdout))
            except AfieldError as error:
                print(f"{run}: {error}", flush=True)
                continue
            with arguments.results.open("a") as file:
                print(json.dumps(done[run]), file=file)
    plain = [x["passes_per_step"] for run, x in done.items() if run.split(",seed")[0] == "erm"]
    for run, x in done.items():
        cost = x["passes_per_step"] / fmean(plain or [1])
        print(f"{run:50} {x['validation']:6.1%} {x['holdout']:6.1%} {cost:5.1f}")


if __name__ == "__main__":
    main()
