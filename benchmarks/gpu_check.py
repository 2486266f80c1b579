"""Does afield work on this GPU, and how fast is it? Under eight minutes, offline.

    make gpu-check              (or: make gpu-check DEVICE=cpu, to try the check itself)

It runs the CUDA tests, kills a run and resumes it, and times training against a plain
PyTorch loop. Each part is a process with a time limit. The exit status is 1 if any fails.
"""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import torch
import training_speed as speed

from afield.errors import AfieldError
from afield.runtime.devices import choose_device, choose_precision

ROOT = Path(__file__).resolve().parents[1]
CHECKING_SECONDS, TIMING_SECONDS = 270, 180


def pytest_command(file, chosen, scratch):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={scratch}"]
    return [sys.executable, "-m", "pytest", ROOT / "tests/training" / file, "-k", chosen, *options]


def resume(device, scratch):
    """A run that is killed without warning must end with the weights of an unbroken one."""
    data = speed.write_photos(scratch / "resume-data", (48, 48), 20)

    def start(out):
        flags = f"--recipe tfs-vit --backbone vit_micro --stylize atfs --device {device} --steps 60"
        flags += (
            " --image-size 32 --batch-size 4 --eval-every 10 --set train.exact=true --holdout a"
        )
        command = [sys.executable, "-m", "afield", "train", data, "--out", out, *flags.split()]
        return subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )

    killed, whole = scratch / "killed", scratch / "whole"
    with start(killed) as process:
        next((line for line in process.stderr if re.match(r"Step \d\d/", line)), None)
        process.kill()
    said = []
    for process in [start(killed), start(whole)]:
        said.append(process.communicate()[1])
        if process.returncode:
            print(said[-1])
            return False
    resumed = [line for line in said[0].splitlines() if line.startswith("Resuming")]
    files = "model.safetensors", "results.jsonl"
    same = all((killed / name).read_bytes() == (whole / name).read_bytes() for name in files)
    print(
        *resumed or ["It did not resume."], f"Weights and records {'equal' if same else 'DIFFER'}."
    )
    return bool(resumed) and same


def speed_ups(device, scratch):
    """The plain loop is handed its batch, while afield decodes, augments and applies ATFS."""
    on_gpu = device == "cuda"
    backbone, count = (speed.DEIT, 96) if on_gpu else ("deit_tiny_patch16_224", 3)
    speed.LAPS, speed.LAP = (4, 20) if on_gpu else (2, 1)
    data = speed.write_photos(scratch / "speed-data", (227, 227), 40)
    mixed = choose_precision("auto", speed.DEVICE, plain_loss=True)
    ways = {
        "afield in float32": {"train.precision": "float32"},
        f"in {mixed} (the default)": {},
        "with camera views": {"augment.camera": True},
        "with TFS": {"stylize": "tfs"},
        "without stylization": {"stylize": "none"},
    }

    def report(title, loop, *arguments):
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds = loop(*arguments)[0]
        memory = f"{torch.cuda.max_memory_allocated() / 2**30:6.1f} GiB" if on_gpu else ""
        times.append(seconds)
        print(f"{title:32}{count / seconds:8.1f} images/s{times[0] / seconds:7.2f}x{memory}")

    print(f"{backbone}, random weights, 224 pixels, {count} images a step")
    times = []
    report("plain float32 loop", speed.plain_loop, count, backbone)
    for title, settings in ways.items():
        report(title, speed.afield_loop, data, settings, backbone, count)
    return True


PARTS = {"resume": resume, "speed": speed_ups}


def attempt(command, environment, limit):
    """Whether `command` succeeds, and what it has printed."""
    began = time.monotonic()
    with TemporaryFile("w+") as log:
        try:
            done = subprocess.run(command, stdout=log, stderr=log, env=environment, timeout=limit)
            outcome = "FAILED" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            outcome = "FAILED: out of time"
        log.seek(0)
        return f"{outcome} after {time.monotonic() - began:.0f} s", log.read()


def main(device):
    try:
        chosen = choose_device(device)
    except AfieldError as error:
        sys.exit(f"{error}\nTo try the check itself without a GPU: make gpu-check DEVICE=cpu")
    name = torch.cuda.get_device_name(chosen) if device == "cuda" else "the CPU, standing in"
    print(f"torch {torch.__version__} on {name}", flush=True)
    outcomes = {}
    with TemporaryDirectory() as scratch:
        environment = {"HF_HUB_OFFLINE": "1", "AFIELD_HOME": scratch, "AFIELD_TEST_DEVICE": device}
        environment |= {} if device == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}
        own, on_gpu = [sys.executable, "-u", __file__, device], device == "cuda"
        # On a CPU, the second file's tests are part of `make test`, so one stands for them.
        paths = "cuda or waits_for_the_gpu" if on_gpu else "small_gradients and cpu"
        checks = {
            "whole runs": pytest_command("test_cuda.py", "", f"{scratch}/runs"),
            "fast paths": pytest_command("test_accelerator_path.py", paths, f"{scratch}/paths"),
            "augmentation": pytest_command("test_augmentation.py", "cuda", f"{scratch}/views"),
            "scoring": pytest_command("../inference/test_features.py", "gpu", f"{scratch}/scores"),
            "kill and resume": [*own, "resume", scratch],
        }
        timing = {"speed": [*own, "speed", scratch]}
        # The checks share the GPU. The timing has it alone.
        for parts, limit in ((checks, CHECKING_SECONDS), (timing, TIMING_SECONDS)):
            run = partial(
                attempt, environment=os.environ | environment, limit=limit if on_gpu else None
            )
            with ThreadPoolExecutor(len(parts)) as pool:
                for part, (outcome, output) in zip(
                    parts, pool.map(run, parts.values()), strict=True
                ):
                    print(f"\n== {part}\n{output}", end="", flush=True)
                    outcomes[part] = outcome
    print("", *(f"{part}: {outcome}" for part, outcome in outcomes.items()), sep="\n")
    return not any("FAILED" in outcome for outcome in outcomes.values())


if __name__ == "__main__":
    match sys.argv[1:]:
        case [device, part, scratch]:
            sys.exit(not PARTS[part](device, Path(scratch)))
        case [] | ["cuda" | "cpu"] as given:
            sys.exit(not main(*given or ["cuda"]))
        case _:
            sys.exit(__doc__)
