"""Small plans, and faults to put in their way."""

import json

SETTINGS = """
[settings]
backbone = "vit_micro"
image_size = 16
steps = 3
batch_size = 2
eval_every = 2
train.threads = 1
optim.fresh_lr = 0.01
"""

# `fault` is a file beside the method: while it holds "raise" or "die", the third step does that.
FAULTY = """
import os, pathlib, signal
from afield.methods.erm import ERM

class Faulty(ERM):
    def updates(self, batch):
        fault = pathlib.Path(__file__).with_name("fault")
        if batch.step == 2 and fault.exists():
            if fault.read_text() == "raise":
                raise MemoryError("out of memory")
            fault.replace(fault.with_name("killed"))
            os.kill(os.getpid(), signal.SIGKILL)
        yield from super().updates(batch)
"""


def write_plan(folder, data, top='holdout = "grey"', more=""):
    path = folder / "plan.toml"
    path.write_text(f"data = {json.dumps(str(data))}\n{top}\n{SETTINGS}{more}\n")
    return path


def write_faulty_method(folder, fault=None):
    (folder / "faulty.py").write_text(FAULTY)
    if fault:
        (folder / "fault").write_text(fault)
    return "faulty.py:Faulty"


def models_in(sweep):
    return {path.parent.name: path.read_bytes() for path in sweep.glob("runs/*/model.safetensors")}
